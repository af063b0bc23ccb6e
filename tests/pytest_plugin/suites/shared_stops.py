"""Tests that share a process, in a run that stops as $STOP says."""

import os

import pytest

shared = pytest.mark.safeload(per="module")
STOP = os.environ["STOP"]


@shared
def test_stops():
    assert STOP != "fail"
    if STOP == "exit":
        pytest.exit("enough")
    if STOP == "interrupt":
        raise KeyboardInterrupt


def test_stops_the_host():
    raise KeyboardInterrupt


@shared
def test_never():
    pass
