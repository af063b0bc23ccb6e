"""Tests that share a process, of which one crashes and two hang, one inside $LIBRARY."""

import ctypes
import faulthandler
import os
import time

import pytest

pytestmark = pytest.mark.safeload(per="module")


def test_first():
    print("earlier" + " words")


def test_crashes():
    print("last" + " words")
    faulthandler._sigsegv()


def test_second():
    pass


@pytest.mark.timeout(1)
def test_sleeps():
    time.sleep(999)


def test_third():
    pass


@pytest.mark.timeout(1)
def test_holds_the_gil():
    ctypes.PyDLL(os.environ["LIBRARY"]).hang()


@pytest.mark.timeout(1)
def test_with_a_limit():
    pass


def test_outlasts_that_limit():
    time.sleep(3.5)
