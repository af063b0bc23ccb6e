"""A fixture that stays up for a test that is then skipped, and ends as $ENDING says."""

import faulthandler
import os

import pytest

shared = pytest.mark.safeload(per="module")


@pytest.fixture(scope="module")
def resource():
    yield
    if os.environ["ENDING"] == "crashes":
        faulthandler._sigsegv()
    raise RuntimeError("too late")


@shared
def test_uses_it(resource):
    pass


@shared
@pytest.mark.skip
def test_skipped(resource):
    pass


def test_unmarked():
    pass
