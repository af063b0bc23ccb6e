"""The guard under threads, forks and greenlets."""

import ctypes
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import safeload
from support import (
    CLAIMS,
    HANG,
    children,
    cli,
    is_loaded,
    leave_mark,
    marks,
    native_package,
    on_load,
    preload,
    script,
    spawns,
    wait_until,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


def succeeds(load, path):
    try:
        return bool(load(str(path)))
    except safeload.LoadError:
        return False


@pytest.mark.portable
@pytest.mark.parametrize("other_load", [ctypes.CDLL, safeload.load])
@pytest.mark.parametrize("milliseconds", [200, 2500])
def test_only_one_of_two_rivals_loads(copies, other_load, milliseconds):
    source = f"static int n; void claim(void) {{ nap({milliseconds}); if (n++) abort(); }}"
    preload(registry := copies.other("host", "registry", source))
    rivals = [copies.other("host", name, CLAIMS, registry) for name in ("one", "two")]
    with safeload.guard(timeout=8), ThreadPoolExecutor(2) as pool:
        results = list(pool.map(succeeds, [ctypes.CDLL, other_load], rivals))
    assert results == list(map(is_loaded, rivals))
    assert sorted(results) == [False, True]


@pytest.mark.quick
def test_an_init_function_may_wait_for_another_threads_load(copies, site):
    (site / "helper.py").write_text(
        "import ctypes, concurrent.futures as futures\n"
        f"library = futures.ThreadPoolExecutor().submit(ctypes.CDLL, {str(copies.second)!r}).result()"
    )
    source = "void *PyImport_ImportModule(char *);"
    native_package(
        site, "waiting", source, on_init='if (!PyImport_ImportModule("helper")) return 0'
    )
    with safeload.guard(strict=True):
        __import__("waiting")
    assert sys.modules["helper"].library.answer() == 42


@pytest.mark.parametrize("milliseconds", [20, 2500])
def test_threads_take_turns_at_one_child(copies, monkeypatch, milliseconds):
    slow = copies.other("host", "slow", on_load(f"nap({milliseconds});"))
    libraries = [slow] * 4 + [copies.other("host", f"quick{n}") for n in range(8)]
    started = spawns(monkeypatch)
    with safeload.guard(strict=True), ThreadPoolExecutor(len(libraries)) as pool:
        assert {each.answer() for each in pool.map(preload, libraries)} == {42}
    assert len(started) == 1


@pytest.mark.portable
def test_a_thread_does_not_wait_for_ever_for_one_that_waits_for_it(copies):
    """The holder of the guard's child may need a lock that the waiting thread has."""

    class LoadsOnAnotherThread(logging.Handler):
        def emit(self, record):
            if "hung" in record.getMessage():
                results.append(pool.submit(succeeds, ctypes.CDLL, copies.second).result())

    results = []
    source = on_load(f"if (getpid() != {os.getpid()}) {HANG}")
    preload(copies.other("host", "jealous", source))
    logging.getLogger("safeload").addHandler(LoadsOnAnotherThread())
    with safeload.guard(timeout=2), ThreadPoolExecutor(1) as pool:
        preload(copies.build())
    assert results == [True]


@linux
def test_a_constructors_own_import_is_guarded(site):
    native_package(site, "crashing", on_load("abort();"))
    (site / "helper.py").write_text(
        "import os\nis_blocked = False\n"
        f"if os.getpid() == {os.getpid()}:\n"
        "    try: import crashing\n"
        "    except ImportError: is_blocked = True"
    )
    source = "void *PyImport_ImportModule(char *), PyErr_Clear(void);"
    native_package(
        site, "outer", source + on_load('PyImport_ImportModule("helper"); PyErr_Clear();')
    )
    with safeload.guard():
        __import__("outer")
    assert sys.modules["helper"].is_blocked


def test_many_threads_import_at_once(site):
    names = [f"package{number}" for number in range(6)]
    for name in names:
        native_package(site, name)
        with (site / name / "__init__.py").open("a") as source:
            source.write(f"import decimal, sqlite3, {names[0]}")
    with safeload.guard(strict=True), ThreadPoolExecutor(len(names)) as pool:
        assert [module.__name__ for module in pool.map(__import__, names)] == names


def test_a_hang_holds_up_another_thread_only_until_the_timeout(copies, runs):
    copies.build(on_load(leave_mark(runs) + HANG))
    with safeload.guard(timeout=2), ThreadPoolExecutor(1) as pool:
        hanging = pool.submit(succeeds, ctypes.CDLL, copies.first)
        wait_until(lambda: marks(runs))
        assert (succeeds(ctypes.CDLL, copies.second), hanging.result()) == (True, False)


@pytest.mark.quick
@linux
def test_the_child_ends_before_a_fork_and_both_processes_stay_guarded(copies):
    bad, good = copies.build(on_load("abort();")), copies.other("first", "other")
    with safeload.guard(strict=True):
        ctypes.CDLL(str(copies.second))
        pid = os.fork()
        if pid == 0:
            os._exit([succeeds(ctypes.CDLL, path) for path in (bad, good)] == [False, True])
        assert os.wait() == (pid, 1 << 8)
        assert children() == []  # or a program that waits for all its forks would wait for it
        assert [succeeds(ctypes.CDLL, path) for path in (bad, good)] == [False, True]


@linux
@pytest.mark.parametrize("call", ["guard", "Loader"])
def test_a_fork_made_by_c_code_has_a_child_of_its_own(copies, call):
    bad, one, two = copies.build(on_load("abort();")), *[copies.other("first", n) for n in "ab"]
    with getattr(safeload, call)(strict=True) as entered:
        load = ctypes.CDLL if call == "guard" else entered.load
        load(str(copies.second))
        before = children()
        pid = ctypes.PyDLL(None).fork()
        if pid == 0:
            os._exit(succeeds(load, one) and len(children()) == 1)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 1
        assert (succeeds(load, two), children(), succeeds(load, bad)) == (True, before, False)


@linux
@pytest.mark.parametrize("framework", ["gevent", "eventlet"])
def test_greenlets_are_guarded(copies, framework):
    bad = copies.build(on_load("abort();"))
    good = [copies.other("host", f"good{number}") for number in range(3)]
    done = cli("run", sys.executable, script("guarded_greenlets"), framework, bad, *good)
    assert done.stdout.split() == ["6", "42", "42", "42"], done.stderr


@linux
def test_a_fork_during_another_threads_probe_guards_its_new_threads(copies, runs):
    slow = copies.other("first", "slow", on_load(leave_mark(runs) + "nap(1000);"))
    bad = copies.build(on_load("abort();"))
    with safeload.guard(), ThreadPoolExecutor(1) as pool:
        pool.submit(ctypes.CDLL, str(slow))
        wait_until(lambda: marks(runs))
        pid = os.fork()
        if pid == 0:
            os._exit(ThreadPoolExecutor(1).submit(succeeds, ctypes.CDLL, bad).result())
        assert os.waitpid(pid, 0)[1] == 0
