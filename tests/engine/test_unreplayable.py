"""Some of the host's libraries cannot be loaded in a second process."""

import os
import shutil

import pytest

import safeload
from safeload import already_loaded
from support import (
    CLAIMS,
    HANG,
    NULL_SLOT,
    PART,
    USES_PART,
    USES_SLOT,
    c_string,
    forbid_call,
    leave_mark,
    on_exit,
    on_load,
    preload,
    runpath,
    spawns,
    statuses,
    takes_lock,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


def forbid_forks(copies):
    forbid_call(copies.root, "clone", "CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID | SIGCHLD")


@linux
@pytest.mark.parametrize(
    ("otherwise", "level"), [("abort();", "INFO"), (HANG, "WARNING"), ("raise(SIGKILL);", "INFO")]
)
def test_host_library_that_loads_once_is_left_out_visibly(
    copies, caplog, monkeypatch, otherwise, level
):
    caplog.set_level("INFO")
    single = copies.other("host", "single", takes_lock(copies, otherwise))
    preload(single)
    copies.build()
    assert safeload.probe(copies.first, timeout=1).ok
    assert [each.levelname for each in caplog.records if str(single) in each.message] == [level]
    started = spawns(monkeypatch)
    copies.takes_first(timeout=1)
    assert len(started) == 1


@pytest.fixture(params=["loads-once", "deleted"])
def lacking(copies, request):
    """A library of the host's that no child can have. `copies.first` needs it."""
    is_deleted = request.param == "deleted"
    part = copies.other("host", "part", PART + takes_lock(copies, "abort();") * (not is_deleted))
    preload(part)
    copies.build(USES_PART, part, flags=runpath(part.parent))
    crashing = copies.other("first", "crashing", on_load("abort();"), part)
    if is_deleted:
        part.unlink()
    return part, crashing


@pytest.mark.quick
@linux
def test_a_fork_judges_what_needs_a_library_that_cannot_be_replayed(copies, lacking, caplog):
    assert statuses(safeload.probe(lacking[1])) == ["crashed"]
    with safeload.guard(strict=True), pytest.raises(safeload.LoadError, match="SIGABRT"):
        preload(lacking[1])
    caplog.clear()
    copies.takes_first()
    assert caplog.text == ""


@linux
def test_with_no_fork_there_is_no_verdict_on_that(copies, lacking):
    forbid_forks(copies)
    for call in (safeload.load, safeload.probe):
        with pytest.raises(safeload.ProbeUnavailableError, match=lacking[0].name):
            call(copies.first)
    copies.falls_through("conflict")


@linux
def test_a_fork_judges_what_needs_a_global_symbol_that_cannot_be_replayed(copies):
    preload(api := copies.other("host", "api", PART), "global")
    api.unlink()
    assert safeload.probe(copies.build(USES_PART)).ok
    forbid_forks(copies)
    with pytest.raises(safeload.ProbeUnavailableError, match="needs part"):
        safeload.load(copies.first)


@linux
@pytest.mark.parametrize("through", ["dependency", "symbol"])
def test_a_clash_with_a_left_out_library_is_still_caught(copies, through):
    insists = f"if (creat({c_string(copies.root / 'log')}, 0600) < 0) abort();"
    if through == "dependency":
        shared = copies.other("host", "shared", "int n; void claim(void) { if (n++) abort(); }")
        (
            preload(shared),
            preload(copies.other("host", "rival", on_load(insists + "claim();"), shared)),
        )
        copies.build(CLAIMS, shared)
    else:
        preload(copies.other("host", "rival", NULL_SLOT + on_load(insists)), "global")
        copies.build(USES_SLOT)
    copies.falls_through("crashed")


@linux
def test_a_left_out_library_hides_no_fault_of_an_unrelated_one(copies, runs):
    preload(copies.other("host", "single", takes_lock(copies, "abort();")))
    writes = leave_mark(runs)
    hanging = copies.other("first", "hanging", on_load(writes + HANG))
    assert statuses(safeload.probe(hanging, timeout=0.5)) == ["timeout"]
    copies.build(on_load(writes) + on_exit("abort();"))
    assert safeload.probe(copies.first).attempts[0].hazards == ("fails-at-exit",)


@linux
def test_deleted_libraries_cost_later_loads_nothing(copies, caplog, monkeypatch):
    """Listing the host's libraries is what grows with their number."""
    listings, libraries = [], already_loaded.libraries
    monkeypatch.setattr(already_loaded, "libraries", lambda: listings.append(1) or libraries())
    preload(gone := copies.other("host", "gone"))
    gone.unlink()
    paths = [copies.other("first", f"passing{number}") for number in range(8)]
    with safeload.guard(strict=True):
        preload(copies.second)
        listings.clear()
        started = spawns(monkeypatch)
        for path in paths:
            preload(path), path.unlink()
        assert (listings, started) == ([], [])
    assert (safeload.probe(copies.build()).ok, caplog.text) == (True, "")


@pytest.mark.quick
@linux
def test_upgraded_host_library_warns_and_goes_on(copies, caplog):
    part = copies.other("host", "part", PART)
    preload(part)
    os.replace(shutil.copy(part, copies.root / "new"), part)
    copies.build(USES_PART, part)
    copies.takes_first()
    assert f"{part} has changed on disk" in caplog.text


@linux
def test_a_slow_host_library_is_left_out_only_under_a_short_timeout(copies):
    preload(copies.other("host", "slow", NULL_SLOT + on_load("nap(2500);")), "global")
    assert safeload.probe(copies.second, timeout=1).ok
    copies.build(USES_SLOT)
    copies.falls_through("crashed")
