"""A module whose import depends on a variable that only the markers set."""

import os

import pytest

if os.environ.get("BACKEND") == "skip":
    pytest.skip("not with this backend", allow_module_level=True)
if os.environ.get("BACKEND") == "fail":
    raise ImportError("no backend")


@pytest.mark.safeload(env={"BACKEND": "skip"})
def test_skipped():
    pass


@pytest.mark.safeload(env={"BACKEND": "fail"})
def test_failed():
    pass
