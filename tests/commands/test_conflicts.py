"""Conflicts that any process can have, whoever made its libraries."""

import pytest

import safeload
from support import build, conflicts_of, kinds, preload

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


def test_a_healthy_process_has_no_conflict():
    assert safeload.conflicts() == conflicts_of() == []


@pytest.mark.quick
def test_two_files_with_one_soname_are_a_duplicate(copies):
    assert kinds(conflicts_of(copies.build(), copies.second)) == [("duplicate", "warning")]


@linux
def test_a_deleted_file_is_reported_and_a_name_that_looks_so_is_not(tmp_path):
    odd = build(tmp_path / "libwidget.so").rename(tmp_path / "new\nline \\012.so (deleted)")
    preload(odd)
    assert safeload.Module(str(odd), "libwidget.so", False) in safeload.loaded()
    path = build(tmp_path / "libother.so")
    assert kinds(conflicts_of(path, then="os.unlink(sys.argv[1])")) == [("replaced", "warning")]
