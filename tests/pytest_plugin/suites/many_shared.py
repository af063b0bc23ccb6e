"""Twelve tests in two classes, which may share a process."""

import pytest

pytestmark = [pytest.mark.safeload(per="module"), pytest.mark.parametrize("n", range(6))]


class TestFirst:
    def test_it(self, n):
        pass


class TestSecond:
    def test_it(self, n):
        pass
