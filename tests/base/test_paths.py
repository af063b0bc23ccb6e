"""Paths keep their meaning, however they are spelled."""

import pytest

from safeload.base import paths
from safeload.system import loader

pytestmark = pytest.mark.linux


def test_two_leading_slashes_are_one():
    assert paths.absolute("//usr/lib") == "/usr/lib"
    assert not loader.may_be_cached_as_absent("//usr/lib")


def test_a_link_is_resolved_only_for_a_real_parent_step(tmp_path):
    (tmp_path / "real/below").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/below")
    assert paths.absolute(f"{tmp_path}/link/lib..a.so") == f"{tmp_path}/link/lib..a.so"
    assert paths.absolute(f"{tmp_path}/link/../liba.so") == f"{tmp_path}/real/liba.so"
