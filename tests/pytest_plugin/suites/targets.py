"""A sound target in $FOLDER, an absent one, and the broken one $BROKEN."""

import os

import pytest

import safeload


@pytest.mark.safeload("widget", search=os.environ["FOLDER"])
def test_loaded_first():
    assert os.environ["EARLY"] == "True"
    assert safeload.load("widget").reused


@pytest.mark.safeload("nosuchthing")
def test_absent():
    pass


@pytest.mark.safeload(os.environ["BROKEN"])
def test_broken():
    pass
