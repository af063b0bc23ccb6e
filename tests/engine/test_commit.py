"""The host loads only what passed, even if things change between the probe and the load."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import safeload
from support import (
    HANG,
    PART,
    SEGFAULT,
    USES_PART,
    build,
    c_string,
    is_loaded,
    leave_mark,
    marks,
    on_load,
    preload,
    runpath,
    statuses,
    takes_lock,
    wait_until,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


def pauses(tmp_path):
    """C that says it has begun, and then waits for the test's word."""
    return leave_mark(tmp_path / "runs") + f"while (access({c_string(tmp_path / 'go')}, 0)) nap(5);"


def during_the_probe(tmp_path, load, action):
    with ThreadPoolExecutor() as pool:
        future = pool.submit(load)
        wait_until(lambda: marks(tmp_path / "runs"))
        action()
        (tmp_path / "go").touch()
        return future.result()


@pytest.mark.quick
@linux
@pytest.mark.parametrize("swapped", ["widget", "part"])
def test_file_swapped_after_its_probe_is_probed_again(copies, tmp_path, swapped):
    part = copies.other("first", "part")
    copies.build(on_load(pauses(tmp_path)), part, flags=runpath("$ORIGIN"))
    bad = copies.other("new", swapped, on_load(SEGFAULT))
    library = during_the_probe(
        tmp_path, copies.load, lambda: bad.replace(copies.first.with_name(bad.name))
    )
    assert statuses(library) == ["crashed", "ok"]


@linux
def test_global_library_gained_meanwhile_is_probed_with(copies, tmp_path):
    copies.build(
        "static int x; int *slot(void) { return &x; }" + on_load(pauses(tmp_path) + "*slot() = 1;")
    )
    other = copies.other("host", "other", "int *slot(void) { return 0; }")
    library = during_the_probe(tmp_path, copies.load, lambda: preload(other, "global"))
    assert statuses(library) == ["crashed", "ok"]


def test_namesake_of_a_dependency_gained_meanwhile_is_probed_with(copies, tmp_path):
    part = copies.other("first", "part", PART)
    copies.build("int part(void);" + on_load(pauses(tmp_path) + "part();"), part)
    old = copies.other("host", "part", f"int part(void) {{ {SEGFAULT} }}")
    library = during_the_probe(tmp_path, copies.load, lambda: preload(old))
    assert statuses(library) == ["crashed", "ok"]


@linux
def test_a_file_that_always_changes_gets_no_verdict(copies):
    copies.build(on_load(leave_mark(copies.first)))
    with pytest.raises(safeload.ProbeUnavailableError, match="changed during each of"):
        copies.load()
    assert not is_loaded(copies.first)


@pytest.mark.quick
@linux
def test_a_file_that_only_the_host_refuses_is_passed_over(copies):
    part = copies.other("host", "part")
    preload(part)
    os.replace(build(copies.root / "new" / part.name, PART), part)
    copies.build(USES_PART, part)
    copies.falls_through("undefined-symbol")


@linux
def test_library_that_takes_a_lock_is_free_for_the_host(copies):
    copies.build(takes_lock(copies, "abort();"))
    with safeload.Loader(search=copies.search) as loader:
        assert loader.load("widget").path == str(copies.first)


@linux
def test_a_set_that_the_host_refuses_half_way_unloads_no_running_code(copies):
    part = copies.other("host", "part")
    preload(part)
    os.replace(build(copies.root / "new" / part.name, PART), part)  # only a child gets this one
    spins = f"static void spin(void) {{ {HANG} }}" + on_load(
        "long t; pthread_create(&t, 0, spin, 0);"
    )
    running = copies.other("first", "running", spins)
    with pytest.raises(safeload.LoadError):
        safeload.load_all([running, copies.build(USES_PART, part)])
    assert (is_loaded(running), is_loaded(copies.first)) == (True, False)


def test_the_handle_is_wrapped_without_opening_the_path_again(copies):
    """Some releases of CPython ignore `CDLL(handle=)`. An audit event shows each open by name."""
    opened = []
    sys.addaudithook(lambda event, arguments: event == "ctypes.dlopen" and opened.append(arguments))
    library = safeload.load(copies.second)
    assert (library.cdll.answer(), library.cdll._handle) == (42, library.handle)
    assert (library.cdll._name, str(copies.second) in map(str, sum(opened, ()))) == (
        library.path,
        False,
    )
