"""A child that has passed exits normally, and a library that spoils the exit has a hazard."""

import os
import signal

import pytest

import safeload
from support import (
    HANG,
    SEGFAULT,
    c_string,
    children,
    command,
    leave_mark,
    marks,
    on_exit,
    on_load,
    python,
    statuses,
)

linux = pytest.mark.linux
FAILS = ("fails-at-exit",)


def keeps_pid_file(path):
    name = c_string(path)
    start = f'if (!access({name}, 0)) abort(); fclose(fopen({name}, "w"));'
    return on_load(start) + on_exit(f"remove({name});")


@pytest.mark.parametrize(
    "fate",
    [
        pytest.param(SEGFAULT, marks=linux),  # Windows catches an exception in DllMain
        "abort();",
        "_exit(3);",
        HANG,
    ],
)
def test_a_failing_exit_is_a_hazard(copies, fate):
    copies.build(on_exit(fate))
    result = safeload.probe("widget", search=copies.search, timeout=2, strict=True)
    assert [(each.status, each.hazards) for each in result.attempts] == [
        ("rejected", FAILS),
        ("ok", ()),
    ]


@linux
def test_an_atexit_handler_counts_too(copies):
    copies.build(on_load("atexit(abort);"))
    assert safeload.probe(copies.first).attempts[0].hazards == FAILS


@linux
def test_a_library_that_cannot_be_unloaded_has_no_hazard(copies):
    starts = 'puts("starting"); long t; pthread_create(&t, 0, spin, 0); nap(20);'
    copies.build("static void spin(void) { for (;;); }" + on_load(starts))
    assert safeload.probe(copies.first).attempts[0].hazards == ()


def test_a_slow_exit_is_no_hazard(copies):
    copies.build(on_exit("nap(700);"))
    assert safeload.probe(copies.first, timeout=0.5).attempts[0].hazards == ()


def test_the_hosts_own_exit_fault_is_not_the_candidates(copies):
    code = """
import ctypes, safeload, sys
ctypes.CDLL(sys.argv[1])
print([safeload.probe(sys.argv[2], strict=True).ok for _ in range(2)], flush=True)
"""
    done = command("-c", code, copies.other("host", "other", on_exit("abort();")), copies.second)
    assert (done.stdout.strip(), done.returncode != 0) == ("[True, True]", True)


def test_a_set_blames_the_member_that_spoils_the_exit(copies):
    copies.build(on_exit("abort();"))
    code = """
        libraries = safeload.load_all([sys.argv[1], "widget"], search=sys.argv[2:], strict=True)
        print([[each.hazards for each in library.attempts] for library in libraries.values()])
    """
    said = python(code, copies.other("first", "other"), *copies.search)
    assert said == str([[()], [FAILS, ()]])


@linux
def test_an_exit_that_only_a_check_spoils_is_no_hazard(copies):
    copies.build("void spoil(void) { atexit(abort); }")
    result = safeload.probe(copies.first, check=lambda library: library.spoil())
    assert (statuses(result), result.attempts[0].hazards) == (["ok"], ())


@pytest.mark.parametrize("call", ["safeload.load", "safeload.load_all", "safeload.Loader().load"])
def test_a_pid_file_is_gone_before_the_host_loads(copies, tmp_path, call):
    copies.build(keeps_pid_file(tmp_path / "widget.pid"))
    python(f"{call}(sys.argv[1])", copies.first, cwd=tmp_path)
    assert not (tmp_path / "widget.pid").exists()


def test_a_library_that_is_turned_down_cleans_up_too(copies, tmp_path):
    copies.build(keeps_pid_file(tmp_path / "widget.pid"))
    assert statuses(safeload.probe(copies.first, symbols="absent")) == ["rejected"]
    assert not (tmp_path / "widget.pid").exists()


def test_a_warm_child_exits_normally_when_it_is_closed(copies, runs):
    copies.build(on_exit(leave_mark(runs)))
    code = """
        with safeload.Loader() as loader:
            print(loader.load(sys.argv[1]).attempts[0].hazards, os.path.exists(sys.argv[2]))
    """
    assert python(code, copies.first, runs) == "() False"
    assert (marks(runs), children()) == (2, [])  # the child's exit, and the host's


def test_a_warm_child_exits_normally_when_the_host_does(copies, runs):
    copies.build(on_exit(leave_mark(runs)))
    python("loader = safeload.Loader(); loader.load(sys.argv[1])", copies.first)
    assert marks(runs) == 2


def test_a_pid_file_is_removed_although_the_hosts_destructors_crash(copies, tmp_path):
    files = [copies.other("first", name, keeps_pid_file(tmp_path / name)) for name in "ab"]
    code = """
import ctypes, safeload, sys
ctypes.CDLL(sys.argv[1])
print([safeload.load(path).attempts[0].hazards for path in sys.argv[2:]], flush=True)
"""
    unclean = copies.other("host", "other", on_exit("abort();"))
    assert command("-c", code, unclean, *files, cwd=tmp_path).stdout.strip() == "[(), ()]"


@pytest.mark.safeload
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_pid_file_that_a_failed_exit_leaves_never_ends_the_host(copies, tmp_path, is_warm):
    os.chdir(tmp_path)
    copies.build(
        on_load('if (!access("pid", 0)) abort(); fclose(fopen("pid", "w"));') + on_exit("abort();")
    )
    with pytest.raises(safeload.LoadError):
        (safeload.Loader() if is_warm else safeload).load(copies.first)


@linux
def test_a_destructor_runs_after_python_has_finalised(copies):
    copies.build("int Py_IsInitialized(void);" + on_exit("if (!Py_IsInitialized()) abort();"))
    assert safeload.probe(copies.first).attempts[0].hazards == FAILS


@linux
@pytest.mark.safeload
def test_a_failing_exit_is_seen_in_a_host_that_ignores_sigchld(copies):
    copies.build(on_exit("abort();"))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    assert [safeload.probe(path).attempts[0].hazards for path in (copies.first, copies.second)] == [
        FAILS,
        (),
    ]
