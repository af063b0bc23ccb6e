"""Tests that log in each phase, in processes as $PER says."""

import logging
import os

import pytest

log = logging.getLogger("app")
log.warning("imported")
marked = pytest.mark.safeload(per=os.environ["PER"])


class Odd:
    def __str__(self):
        return "<odd>"

    def __reduce__(self):
        raise TypeError("this cannot be pickled")


class Mute:
    def __str__(self):
        raise ValueError


@pytest.fixture
def resource():
    log.warning("setting up")
    yield
    log.warning("tearing down")


def test_in_the_host():
    log.warning("from the host")


@marked
def test_logs(resource, caplog):
    log.debug("detail %s %s", Odd(), "é", extra={"odd": Odd(), "mute": Mute()})
    try:
        log.info(1 / 0)
    except ZeroDivisionError:
        log.exception("caught")
    assert "caught" in caplog.messages


@marked
def test_crashes():
    log.warning("last words")
    os._exit(1)
