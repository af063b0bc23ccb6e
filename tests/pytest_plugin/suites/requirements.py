"""The target $LIBRARY, with requirements that it meets and that it does not."""

import os

import pytest

LIBRARY = os.environ["LIBRARY"]


@pytest.mark.safeload(LIBRARY, symbols=["answer"], check=lambda library: library.answer() == 42)
def test_met():
    pass


@pytest.mark.safeload(LIBRARY, symbols="no_such_symbol")
def test_symbols():
    pass


@pytest.mark.safeload(LIBRARY, check=lambda library: False)
def test_check():
    pass


@pytest.mark.safeload(LIBRARY, version=">=999")
def test_version():
    pass
