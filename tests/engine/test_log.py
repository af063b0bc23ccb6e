"""Every verdict gives one log record, with its facts in the attribute `safeload`."""

import logging

import pytest

import safeload
from support import SEGFAULT, failure, forbid_children, on_load, records

pytestmark = pytest.mark.safeload


@pytest.fixture
def logged(caplog):
    """A function that returns the level, target, path and status of the records so far."""
    caplog.set_level(logging.INFO, "safeload")

    def so_far():
        for _, facts in records(caplog):
            assert list(facts) == ["target", "path", "status", "hazards", "seconds"]
            assert (facts["hazards"], facts["seconds"] >= 0) == ((), True)
        return [(level, f["target"], f["path"], f["status"]) for level, f in records(caplog)]

    return so_far


@pytest.mark.quick
def test_each_candidate_of_a_load_has_a_record(copies, logged):
    copies.build(on_load(SEGFAULT))
    copies.load()
    assert logged() == [
        ("WARNING", "widget", str(copies.first), "crashed"),
        ("INFO", "widget", str(copies.second), "ok"),
    ]


@pytest.mark.portable
def test_a_failed_load_logs_the_file_and_the_fix(copies, logged, caplog):
    failure(copies.build(on_load(SEGFAULT)))
    assert logged() == [("INFO", copies.first.name, str(copies.first), "crashed")]
    assert "cannot load" in caplog.text


@pytest.mark.portable
def test_an_absent_library_and_a_missing_verdict_are_logged(copies, logged, monkeypatch):
    failure("nosuchthing")
    forbid_children(monkeypatch)
    with pytest.raises(safeload.ProbeUnavailableError):
        copies.load()
    assert logged() == [
        ("INFO", "nosuchthing", None, "not-found"),
        ("INFO", "widget", None, "no-verdict"),
    ]


@pytest.mark.portable
def test_a_probe_logs_no_warning(copies, logged):
    safeload.probe(copies.build(on_load(SEGFAULT)))
    assert logged() == [("INFO", copies.first.name, str(copies.first), "crashed")]


@pytest.mark.portable
def test_each_member_of_a_set_has_a_record(copies, logged):
    files = [copies.other("first", name) for name in "ab"]
    safeload.load_all(files)
    assert logged() == [("INFO", file.name, str(file), "ok") for file in files]


@pytest.mark.portable
def test_a_failed_import_has_a_record(site, logged):
    (site / "doomed.py").write_text("import os; os._exit(3)")
    with pytest.raises(safeload.UnsafeImportError):
        safeload.import_module("doomed")
    assert logged() == [("WARNING", "doomed", str(site / "doomed.py"), "exited")]
