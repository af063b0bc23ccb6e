"""Tests that share a process, with others in between."""

import pytest

shared = pytest.mark.safeload(per="module")


@shared
def test_a():
    pass


@pytest.mark.safeload(per="module", env={"OTHER": "1"})
def test_other_marker():
    pass


@shared
def test_fails():
    raise AssertionError


@pytest.mark.safeload
def test_alone():
    pass


@shared
@pytest.mark.usefixtures("for_the_class")
class TestClass:
    def test_b(self):
        pass

    def test_c(self):
        pass


def test_unmarked():
    pass


@pytest.mark.safeload(per="module")
def test_d():
    pass
