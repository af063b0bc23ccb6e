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
    keeps_pid_file,
    leave_mark,
    marks,
    on_exit,
    on_load,
    preload,
    python,
    runpath,
    statuses,
)

linux = pytest.mark.linux
FAILS = ("fails-at-exit",)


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


@pytest.mark.quick
@linux
def test_an_atexit_handler_counts_too(copies):
    copies.build(on_load("atexit(abort);"))
    assert safeload.probe(copies.first).attempts[0].hazards == FAILS


@linux
def test_a_library_that_cannot_be_unloaded_has_no_hazard(copies):
    starts = 'puts("starting"); long t; pthread_create(&t, 0, spin, 0); nap(20);'
    copies.build("static void spin(void) { for (;;); }" + on_load(starts))
    assert safeload.probe(copies.first).attempts[0].hazards == ()


@pytest.mark.portable
def test_a_slow_exit_is_no_hazard(copies):
    copies.build(on_exit("nap(700);"))
    assert safeload.probe(copies.first, timeout=0.5).attempts[0].hazards == ()


@pytest.mark.portable
def test_the_hosts_own_exit_fault_is_not_the_candidates(copies):
    code = """
import ctypes, safeload, sys
ctypes.CDLL(sys.argv[1])
print([safeload.probe(sys.argv[2], strict=True).ok for _ in range(2)], flush=True)
"""
    done = command("-c", code, copies.other("host", "other", on_exit("abort();")), copies.second)
    assert (done.stdout.strip(), done.returncode != 0) == ("[True, True]", True)


@pytest.mark.portable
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


@pytest.mark.portable
@pytest.mark.parametrize("call", ["safeload.load", "safeload.load_all", "safeload.Loader().load"])
def test_a_pid_file_is_gone_before_the_host_loads(copies, tmp_path, call):
    copies.build(keeps_pid_file(tmp_path / "widget.pid"))
    python(f"{call}(sys.argv[1])", copies.first, cwd=tmp_path)
    assert not (tmp_path / "widget.pid").exists()


@pytest.mark.portable
def test_a_library_that_is_turned_down_cleans_up_too(copies, tmp_path):
    copies.build(keeps_pid_file(tmp_path / "widget.pid"))
    assert statuses(safeload.probe(copies.first, symbols="absent")) == ["rejected"]
    assert not (tmp_path / "widget.pid").exists()


def test_a_closed_warm_child_does_not_run_the_hosts_destructors(copies, runs):
    copies.build(on_exit(leave_mark(runs)))
    code = """
        with safeload.Loader() as loader:
            hazards = loader.load(sys.argv[1]).attempts[0].hazards
        print(hazards, os.path.exists(sys.argv[2]))
    """
    assert python(code, copies.first, runs) == "() False"
    assert (marks(runs), children()) == (1, [])


def test_a_warm_child_that_ends_with_the_host_does_not_run_them_either(copies, runs):
    copies.build(on_exit(leave_mark(runs)))
    python("loader = safeload.Loader(); loader.load(sys.argv[1])", copies.first)
    assert marks(runs) == 1


@pytest.mark.portable
@pytest.mark.safeload
@pytest.mark.parametrize("hosts", ['remove("absent");', "if (!is_host) abort();"])
def test_a_host_destructor_that_fails_in_a_child_hides_no_hazard(copies, caplog, hosts):
    source = "static int is_host; void claim(void) { is_host = 1; }" + on_exit(hosts)
    preload(copies.other("host", "other", source)).claim()
    copies.build(on_exit("abort();"))
    hazards = [safeload.probe(path).attempts[0].hazards for path in (copies.second, copies.first)]
    assert (hazards, caplog.text) == ([(), FAILS], "")


@pytest.mark.parametrize(("after_the_write", "hazards"), [("", ()), ("abort();", FAILS)])
def test_a_destructor_is_denied_nothing(copies, runs, after_the_write, hazards):
    copies.build(on_exit(leave_mark(runs) + after_the_write))
    assert (safeload.probe(copies.first).attempts[0].hazards, marks(runs) > 0) == (hazards, True)


@pytest.mark.quick
def test_new_libraries_are_finalised_before_their_dependencies(copies, runs):
    source = "static int is_gone; void use(void) { if (is_gone) abort(); }"
    base = copies.other("first", "base", source + on_exit("is_gone = 1;"))
    middle = copies.other("first", "middle", on_exit("use();"), base, flags=runpath("$ORIGIN"))
    copies.build(on_load(leave_mark(runs)), base, middle, flags=runpath("$ORIGIN"))
    assert safeload.probe(copies.first).attempts[0].hazards == ()


@linux
@pytest.mark.parametrize("cleans_up", ["destructor", "atexit", "fini"])
def test_a_library_that_cannot_be_unloaded_still_removes_its_file(copies, runs, cleans_up):
    source = f"void clean(void) {{ remove({c_string(runs)}); }}"
    source += on_exit("clean();") * (cleans_up == "destructor")
    source += on_load(leave_mark(runs) + "atexit(clean);" * (cleans_up == "atexit"))
    copies.build(source, flags=["-Wl,-z,nodelete", *["-Wl,-fini=clean"] * (cleans_up == "fini")])
    assert (safeload.probe(copies.first).ok, runs.exists()) == (True, False)


@pytest.mark.portable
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


@pytest.mark.quick
@pytest.mark.safeload
def test_no_child_runs_the_destructor_of_a_host_library(copies, runs):
    preload(copies.other("host", "other", on_exit(leave_mark(runs))))
    safeload.load(copies.second, check=lambda library: True)
    with safeload.guard(), safeload.Loader() as loader:
        preload(copies.build(on_load(leave_mark(copies.root / "marks"))))
        loader.load(copies.other("first", "warm"))
    assert marks(runs) == 0


@linux
@pytest.mark.parametrize(("strict", "overlaps"), [(False, True), (True, False)])
def test_the_host_loads_while_a_child_that_touched_nothing_exits(copies, strict, overlaps):
    # The child's destructor waits for the host's constructor, and aborts if that does not come.
    is_in_host = 'strstr(getenv("_SAFELOAD_DEPTH") ?: "host", "host")'
    loaded = c_string(copies.root / "loaded")
    waits = f"for (int n = 0; access({loaded}, 0); n++) {{ nap(10); if (n > 150) abort(); }}"
    copies.build(on_load(f'if ({is_in_host}) fclose(fopen({loaded}, "w"));') + on_exit(waits))
    code = f"""
        library = safeload.load("widget", search=sys.argv[1:], strict={strict})
        print(library.attempts[0].hazards, len(__import__("psutil").Process().children()))
    """
    assert python(code, *copies.search) == f"{() if overlaps else FAILS} 0"


@linux
@pytest.mark.parametrize("writes_first", [False, True])
def test_a_load_reports_an_exit_that_fails_while_the_host_loads(copies, runs, writes_first):
    copies.build(on_exit(leave_mark(runs) * writes_first + "abort();"))
    code = "print(safeload.load(sys.argv[1]).attempts[0].hazards, flush=True); os._exit(0)"
    assert python(code, copies.first) == str(FAILS)


@linux
def test_a_load_reports_the_failing_exit_of_a_plug_in_that_the_host_has_opened_too(copies, runs):
    plugin = copies.other("first", "plugin", on_exit(leave_mark(runs) + "abort();"))
    copies.build("void *dlopen(const char *, int);" + on_load(f"dlopen({c_string(plugin)}, 2);"))
    code = "print(safeload.load(sys.argv[1]).attempts[0].hazards, flush=True); os._exit(0)"
    assert python(code, copies.first) == str(FAILS)
