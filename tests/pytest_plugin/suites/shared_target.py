"""Three tests that share the target $LIBRARY."""

import os

import pytest

pytestmark = pytest.mark.safeload(os.environ["LIBRARY"], per="module")


def test_0():
    pass


def test_1():
    pass


def test_2():
    pass
