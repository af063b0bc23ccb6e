"""A test that leaves an exit handler, and a hook that fails at the end of the session."""

import atexit
from pathlib import Path

import pytest


class Faulty:
    def pytest_sessionfinish(self):
        raise RuntimeError


@pytest.mark.safeload
def test_it(request):
    request.config.pluginmanager.register(Faulty())
    atexit.register(Path("cleaned").touch)
