"""Marked tests that together cover `subject.py`, which the host never imports."""

import importlib
import os

import pytest

shared = pytest.mark.safeload(per="module")


def name(number):
    return importlib.import_module("subject").name(number)


@pytest.mark.safeload
def test_alone():
    assert name(1) == "one"


@shared
def test_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert name(2) == "two"


@shared
def test_second():
    assert name(3) == "three"


@shared
@pytest.mark.xfail
def test_crashes():
    os._exit(1)


@shared
def test_after():
    assert name(4) == "many"


@pytest.mark.safeload
@pytest.mark.no_cover
def test_unmeasured():
    assert name(2) == "two"
