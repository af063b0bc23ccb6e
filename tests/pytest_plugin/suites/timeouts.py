"""Two marked tests that hang, one of them inside $LIBRARY, and one that does not."""

import ctypes
import os
import time

import pytest

pytestmark = pytest.mark.safeload


@pytest.mark.timeout(1)
def test_sleeps():
    time.sleep(999)


@pytest.mark.timeout(1)
def test_holds_the_gil():
    ctypes.PyDLL(os.environ["LIBRARY"]).hang()


def test_after():
    pass
