"""A copy that is already loaded is reused, or else is a conflict."""

import os
import shutil

import pytest

import safeload
from support import WINDOWS, failure, forbid_children, is_loaded, preload, statuses

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@pytest.mark.quick
@pytest.mark.portable
def test_second_load_starts_no_child(copies, monkeypatch):
    first = copies.load()
    forbid_children(monkeypatch)
    for target in ("widget", copies.second.name, copies.second):
        again = safeload.load(target, symbols=["answer"])
        assert (again.reused, again.found_via, again.handle) == (True, "loaded", first.handle)


def test_a_library_is_reused_whoever_loaded_it(copies, monkeypatch):
    copies.build()
    handle = preload(str(copies.second).upper() if WINDOWS else copies.second)._handle
    forbid_children(monkeypatch)
    assert copies.load().handle == handle


@linux
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_library_is_reused_through_any_link(copies, tmp_path, monkeypatch, link):
    link(copies.second, tmp_path / "plugin.bin")
    link(copies.second, tmp_path / "libalias.so")
    handle = preload(tmp_path / "plugin.bin")._handle
    forbid_children(monkeypatch)
    for target in ("widget", copies.second, "alias"):
        assert safeload.load(target, search=tmp_path).handle == handle


@linux
def test_reuse_of_a_deleted_file_goes_by_its_soname(copies, tmp_path):
    preload(gone := shutil.copy(copies.second, tmp_path / "unpacked.tmp"))
    os.unlink(gone)
    assert copies.load(symbols="answer").reused
    assert safeload.Module(str(gone), copies.second.name, True) in safeload.loaded()


def test_a_path_means_that_very_file(copies):
    preload(copies.second)
    assert not safeload.load(copies.build()).reused


@pytest.mark.quick
@pytest.mark.portable
def test_a_loaded_copy_that_falls_short_is_a_conflict(copies):
    copies.build("int extra;")
    preload(copies.second)
    for requirement in ({"symbols": "extra"}, {"version": ">=1"}, {"check": lambda lib: False}):
        (attempt,) = failure("widget", search=copies.search, **requirement).attempts
        assert (attempt.status, attempt.culprit) == ("conflict", str(copies.second))
    assert not is_loaded(copies.first)


@linux
def test_a_replaced_library_is_judged_as_it_was_loaded(copies):
    preload(copies.build("int old;"))
    copies.other("new", "widget", "int new;").replace(copies.first)
    assert copies.load(symbols="old").reused
    assert statuses(failure("widget", symbols="new")) == ["conflict"]
    with pytest.raises(safeload.ProbeUnavailableError):
        copies.load(check=lambda lib: lib.new)
