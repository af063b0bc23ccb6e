"""A test that fails at first, and then ends its process."""

import os

import pytest

tries = []


@pytest.mark.safeload
def test_it():
    tries.append(1)
    assert len(tries) > 1
    os._exit(1)
