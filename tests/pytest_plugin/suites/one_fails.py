"""A plain test that leaves a file, and two marked ones of which one fails."""

import pytest


def test_keeps(tmp_path):
    (tmp_path / "kept").touch()


@pytest.mark.safeload
@pytest.mark.parametrize("good", [0, 1])
def test_it(good, tmp_path):
    assert good
