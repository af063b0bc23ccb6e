"""$LIBRARY, by its bare name, with and without its folder in LD_LIBRARY_PATH."""

import ctypes
import os

import pytest

FOLDER, NAME = os.path.split(os.environ["LIBRARY"])


@pytest.mark.safeload(env={"LD_LIBRARY_PATH": FOLDER})
def test_found():
    assert ctypes.CDLL(NAME).answer() == 42


@pytest.mark.safeload
def test_not_found():
    with pytest.raises(OSError):
        ctypes.CDLL(NAME)
