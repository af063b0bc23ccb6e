"""A test during which the host gets Ctrl-C."""

import os
import signal
import time
from pathlib import Path

import pytest

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal


@pytest.fixture(scope="module")
def resource():
    yield
    Path("cleaned").touch()


@pytest.mark.safeload
def test_it(resource):
    time.sleep(0.2)  # until the host has read the report on the setup
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(999)
