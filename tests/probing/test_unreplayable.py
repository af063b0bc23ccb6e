"""Some of the host's libraries cannot be loaded in a second process."""

import os
import shutil

import pytest

import safeload
from support import (
    HANG,
    NULL_SLOT,
    PART,
    USES_PART,
    USES_SLOT,
    leave_mark,
    marks,
    on_load,
    preload,
    runpath,
    takes_lock,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@linux
@pytest.mark.parametrize("otherwise", ["abort();", HANG, "raise(SIGKILL);"])
def test_host_library_that_loads_once_is_left_out_visibly(copies, caplog, otherwise):
    count = copies.root / "runs"
    single = copies.other("host", "single", takes_lock(copies, leave_mark(count) + otherwise))
    preload(single)
    copies.build()
    assert safeload.probe(copies.first, timeout=1).ok
    assert str(single) in caplog.text
    deaths = marks(count)
    copies.takes_first(timeout=1)
    assert marks(count) == deaths > 0


@linux
@pytest.mark.parametrize("fate", ["loads-once", "deleted"])
def test_no_verdict_without_a_library_that_cannot_be_replayed(copies, fate):
    part = copies.other(
        "host", "part", PART + (takes_lock(copies, "abort();") * (fate != "deleted"))
    )
    preload(part)
    copies.build(USES_PART, part, flags=runpath(part.parent))
    if fate == "deleted":
        part.unlink()
    for call in (safeload.load, safeload.probe):
        with pytest.raises(safeload.ProbeUnavailableError, match=part.name):
            call(copies.first)
    copies.falls_through("conflict")


@linux
def test_no_verdict_without_a_global_symbol_that_cannot_be_replayed(copies):
    preload(api := copies.other("host", "api", PART), "global")
    api.unlink()
    with pytest.raises(safeload.ProbeUnavailableError, match="needs part"):
        safeload.load(copies.build(USES_PART))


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
