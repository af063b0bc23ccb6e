"""The target $LIBRARY with a check from this module, and a test that ends its process."""

import os

import pytest

import safeload

EARLY = any("widget" in module.path for module in safeload.loaded())


def healthy(library):
    return library.answer() == 42


@pytest.mark.safeload({os.environ["LIBRARY"]: {"check": healthy}})
def test_checked():
    assert EARLY


@pytest.mark.safeload
def test_dies(tmp_path):
    os._exit(1)
