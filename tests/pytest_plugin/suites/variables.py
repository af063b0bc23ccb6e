"""Markers with `env`. The host has $UNWANTED, and a folder `extra` that is not on its path."""

import os
import sys
from pathlib import Path

import pytest


@pytest.mark.safeload(env={"LEVEL": "class", "FOLDER": Path("x"), "PYTHONHASHSEED": "0"})
class TestStacked:
    @pytest.mark.safeload(env={"LEVEL": "function", "UNWANTED": None})
    def test_the_closest_wins(self):
        assert (os.environ["LEVEL"], os.environ["FOLDER"]) == ("function", "x")
        assert "UNWANTED" not in os.environ

    def test_python_started_with_it(self):
        assert not sys.flags.hash_randomization


@pytest.mark.safeload(env={"PYTHONPATH": "extra"})
def test_the_module_path():
    import only_there  # noqa: F401


def test_the_host():
    assert "LEVEL" not in os.environ
    assert os.environ["UNWANTED"] == "1"
    assert not [folder for folder in sys.path if folder.endswith("extra")]
