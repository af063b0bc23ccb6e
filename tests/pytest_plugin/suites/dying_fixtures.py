"""Fixtures that end the process, and a test whose id differs in each process."""

import os

import pytest

pytestmark = pytest.mark.safeload


@pytest.fixture
def before():
    os._exit(1)


@pytest.fixture
def after():
    yield
    os._exit(1)


def test_before(before):
    pass


def test_after(after):
    pass


@pytest.mark.parametrize("n", [os.getpid()])
def test_unstable_id(n):
    pass
