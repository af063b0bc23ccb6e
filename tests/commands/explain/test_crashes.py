"""`safeload explain` names the library, the package and the phase of a crash or a hang."""

import contextlib
import json
import signal
import sys
import venv

import psutil
import pytest

from support import (
    FAULTS_ON_PURPOSE,
    HANG,
    SEGFAULT,
    WINDOWS,
    build,
    c_string,
    command,
    failure,
    file_name,
    forbid_call,
    is_gone,
    native_package,
    native_wheel,
    on_exit,
    on_load,
    rival_packages,
    truncate,
    wheel,
)

linux = pytest.mark.linux
PARSE = "static char *volatile text; int parse(void) { return strlen(text) + 1; }\n"
ON_A_THREAD = """#include <pthread.h>
    static void *work(void *_) { return (void *)(long)parse(); }
    void go(void) { pthread_t t; pthread_create(&t, 0, work, 0); pthread_join(t, 0); }"""
IN_PARALLEL = "void go(void) {\n#pragma omp parallel num_threads(4)\nparse(); }"


@linux
@pytest.mark.quick
def test_a_crash_in_a_call_has_its_frames_its_package_and_who_loaded_it(explain):
    library = explain.engine(PARSE)
    crash = explain.run("def handle(): library().parse()\nhandle()", TOKEN="S3CRET").crash
    assert explain.status == 128 + signal.SIGSEGV
    assert (crash["phase"], crash["library"], crash["package"]) == (
        "running",
        str(library),
        "engine",
    )
    assert [frame["symbol"] for frame in crash["native"]][1] == "parse"
    assert [frame["function"] for frame in crash["python"]] == ["handle", "<module>"]
    _, location, chain, *frames, fix = explain.text.splitlines()
    assert (
        location == f"  in parse, {library.name} (wheel engine 2.5), called from app.py:3 in handle"
    )
    assert chain.startswith(f"  {library.name} was loaded by engine/_core.")
    assert chain.endswith(", for import engine")
    # libc's frame is shown only if that library has its debugging symbols.
    assert crash["native"][0]["library"].endswith("libc.so.6")
    own_frames = [frame.split()[0] for frame in frames if "libc.so.6" not in frame]
    assert own_frames == ["parse", "app.py:3", "app.py:4"]
    assert "--try-fixes" in fix
    assert "S3CRET" not in json.dumps(explain.report)


@linux
@pytest.mark.parametrize(
    ("source", "number", "phase"),
    [
        (ON_A_THREAD, signal.SIGSEGV, "running"),
        (IN_PARALLEL, signal.SIGSEGV, "running"),
        (
            "void go(void) { char *volatile p = malloc(9); free(p); free(p); text = 0; }",
            signal.SIGABRT,
            "running",
        ),
        ("void go(void) { raise(SIGBUS); text = 0; }", 7, "running"),
        ("void go(void) {}" + on_exit("parse();"), signal.SIGSEGV, "exiting"),
        (
            "static void last(void) { parse(); } void go(void) { atexit(last); }",
            signal.SIGSEGV,
            "exiting",
        ),
    ],
    ids=["thread", "parallel", "double free", "raise", "destructor", "atexit"],
)
def test_a_worker_that_crashes_is_reported_and_dies_of_its_own_signal(
    explain, source, number, phase
):
    library = explain.engine(PARSE + source, "-fopenmp")
    code = """
        import subprocess
        if sys.argv[1:]: library().go()
        else: print(subprocess.run([sys.executable, __file__, "worker"]).returncode)
    """
    crash = explain.run(code).crash
    assert (explain.status, int(explain.output)) == (0, -number)
    assert (crash["signal"], crash["phase"], crash["library"]) == (number, phase, str(library))
    assert source is not ON_A_THREAD or crash["python"] == []


@linux
@pytest.mark.parametrize("fork", ["os.fork()", "ctypes.CDLL(None).fork()"])
def test_several_forks_that_crash_alike_are_described_once(explain, fork):
    explain.engine(PARSE)
    explain.run(f"""
        engine = library()
        for _ in range(3): {fork} or engine.parse()
        print({{os.waitstatus_to_exitcode(os.wait()[1]) for _ in range(3)}})
    """)
    assert (explain.output, len(explain.report["crashes"])) == ("{-11}\n", 3)
    assert (explain.text.count("    app.py:"), explain.text.count(", like process ")) == (1, 2)


@linux
def test_a_python_handler_of_sigabrt_hides_no_abort_and_still_gets_its_signal(explain):
    explain.engine("void fail(void) { abort(); }")
    explain.run("""
        import signal, time
        got = []
        signal.signal(signal.SIGABRT, lambda number, frame: got.append(number))
        os.kill(os.getpid(), signal.SIGABRT)
        while not got: time.sleep(0.01)
        print(got, flush=True)
        library().fail()
    """)
    assert (explain.output, explain.status, explain.crash["package"]) == ("[6]\n", 134, "engine")


@linux
@pytest.mark.parametrize(
    "source",
    [
        "void go(void) { signal(SIGSEGV, SIG_DFL); parse(); }",
        "static void again(int n) { signal(n, SIG_DFL); raise(n); } void go(void) { signal(SIGSEGV, again); parse(); }",
        "static void give_up(int n) { abort(); } void go(void) { signal(SIGSEGV, give_up); parse(); }",
    ],
    ids=["no handler", "raises it again", "aborts"],
)
def test_the_stack_starts_at_the_fault_whatever_the_handler_does(explain, source):
    explain.engine(PARSE + source)
    crash = explain.run("os.waitpid(os.fork() or library().go(), 0)").crash
    assert [frame["symbol"] for frame in crash["native"]][1:3] == ["parse", "go"]


@linux
def test_faulthandler_hides_nothing(explain):
    explain.engine(PARSE)
    crash = explain.run("library().parse()", PYTHONFAULTHANDLER=1).crash
    assert (crash["native"][1]["symbol"], "Fatal Python error" in explain.text) == ("parse", True)


@linux
def test_a_threads_stack_overflows(explain):
    source = "int parse(void) { volatile char b[999]; b[0] = 1; return parse() + b[0]; }"
    explain.engine(source + "\n" + ON_A_THREAD)
    assert explain.run("library().go()").crash["native"][0]["symbol"] == "parse"


@linux
def test_a_child_that_is_no_python_has_only_its_signal(explain):
    explain.run("import subprocess; subprocess.run(['sh', '-c', 'kill -SEGV $$'])")
    assert (explain.crash["signal"], "no Python within reach" in explain.text) == (11, True)


@linux
def test_the_main_thread_does_not_outrun_the_crash_of_another(explain):
    explain.engine(PARSE)
    explain.run("""
        import psutil, threading
        threading.Thread(target=library().parse, daemon=True).start()
        while len(psutil.Process().parent().children()) == 1: pass  # until the stacks are read
        os._exit(0)
    """)
    assert (explain.status, explain.crash["package"]) == (139, "engine")


@linux
def test_a_library_is_named_by_its_true_path_and_is_not_taken_for_python(explain):
    library = build(explain.root / "store/lib/python_engine.so", on_load(SEGFAULT))
    (explain.root / "store/bin").mkdir()
    (explain.root / "current").symlink_to("store/bin")
    crash = explain.run("os.chdir('current'); ctypes.CDLL('../lib/python_engine.so')").crash
    assert (crash["library"], "it fails in a child too" in explain.text) == (str(library), True)


@linux
def test_a_crash_in_a_deleted_folder(explain):
    (explain.root / "gone").mkdir()
    words = 'cd gone; rmdir ../gone; exec "$0" -m safeload explain "$0" "$1"'
    done = command(
        "-c",
        words,
        sys.executable,
        explain.app("ctypes.string_at(0)"),
        program=["sh"],
        cwd=explain.root,
    )
    assert (done.returncode, "in string_at" in done.stderr) == (139, True)


@linux
def test_a_recursion_is_folded(explain):
    explain.engine("int walk(int n) { volatile char b[99]; b[0] = n; return walk(n + 1) + b[0]; }")
    explain.run("library().walk(0)")
    assert (explain.text.count("walk"), "in a recursion" in explain.text) == (2, True)
    assert "app.py:3" in explain.text


@linux
def test_another_copy_of_a_library_on_the_stack_is_named(explain):
    explain.engine(PARSE)
    copy = build(explain.root / "libengine-0a1b2c3d.so.1")
    explain.run(f"ctypes.CDLL({str(copy)!r}); library().parse()")
    assert f"another copy of libengine is loaded: {copy}" in explain.text


@linux
@pytest.mark.parametrize(
    ("when", "phase"),
    [("on_load", "loading"), ("on_init", "initializing"), ("on_exec", "initializing")],
)
def test_a_crash_in_an_import_gets_its_culprit(explain, when, phase):
    early, late = rival_packages(explain.site, when)
    for name in ("early", "late"):
        wheel(explain.site, name, "1.0", explain.site / name)
    crash = explain.run("import early, late").crash
    assert (crash["phase"], crash["library"] == str(late)) == (phase, phase == "loading")
    assert f"but not beside {early}" in explain.text


@linux
def test_native_code_opens_a_truncated_plug_in(explain):
    plug_in = build(explain.site / "engine/libplug.so")
    explain.engine(
        f"void *dlopen(char *, int); void go(void) {{ dlopen({c_string(plug_in)}, 2); }}"
    )
    truncate(plug_in)
    crash = explain.run("library().go()").crash
    assert (crash["phase"], crash["library"], "engine==2.5" in explain.fix) == (
        "loading",
        str(plug_in),
        True,
    )


@linux
def test_a_python_that_lacks_safeload_is_diagnosed_in_its_own_environment(explain):
    venv.create(explain.root / "other", symlinks=True)
    (site,) = explain.root.glob("other/lib/*/site-packages")
    native_wheel(site, "fast", on_load(SEGFAULT))
    crash = explain.run("import fast", python=[explain.root / "other/bin/python"]).crash
    assert (crash["package"], "import fast._core fails" in explain.text) == ("fast", True)


@linux
def test_it_works_in_front_of_the_guard(explain):
    explain.engine(PARSE), native_wheel(explain.site, "fast", on_load(SEGFAULT))
    code = "try: import fast\nexcept ImportError: library().parse()"
    crash = explain.run(
        code, python=[sys.executable, "-m", "safeload", "run", sys.executable]
    ).crash
    assert (crash["package"], crash["native"][1]["symbol"]) == ("engine", "parse")


@linux
@pytest.mark.safeload
@pytest.mark.parametrize(
    "code", ["library().parse()", "os.waitpid(os.fork() or library().parse(), 0)"]
)
def test_with_ptrace_forbidden_the_python_frames_remain(explain, code):
    explain.engine(PARSE)
    forbid_call(explain.root, "ptrace")
    crash = explain.run(code).crash
    assert (crash["signal"], crash["native"], crash["python"][0]["line"]) == (11, [], 3)
    assert "no native frames, since this system refuses ptrace" in explain.text


@linux
@pytest.mark.safeload
def test_with_ptrace_forbidden_a_timeout_still_says_where_the_program_is(explain):
    forbid_call(explain.root, "ptrace")
    test_a_timeout_says_where_the_program_is_and_ends_it(explain)


@linux
@pytest.mark.safeload
def test_with_ptrace_forbidden_a_runtime_keeps_its_handler_through_the_exit(explain):
    explain.engine(FAULTS_ON_PURPOSE)
    forbid_call(explain.root, "ptrace")
    explain.run("library().start()")
    assert (explain.status, "Loads cannot be seen" in explain.text) == (0, True)


@linux
def test_without_pystack_a_load_is_still_named(explain):
    core = native_wheel(explain.site, "fast", on_load(SEGFAULT))
    hide = "import sys, importlib.machinery as m; find = m.PathFinder.find_spec\n"
    hide += "m.PathFinder.find_spec = lambda name, *rest: None if name == 'pystack' else find(name, *rest)\n"
    code = hide + "from safeload.commands.cli import main; main()"
    done = command(
        "-c", code, "explain", sys.executable, explain.app("import fast"), env=explain.variables
    )
    assert (done.returncode, f"in {core.name} (wheel fast 1.0)" in done.stderr) == (139, True)
    assert ("app.py:3" in done.stderr, "install pystack" in done.stderr) == (True, True)


@linux
def test_a_python_that_ignores_the_environment_has_only_its_signal(explain):
    explain.run("ctypes.string_at(0)", python=[sys.executable, "-I"])
    assert (explain.crash["signal"], "no Python within reach" in explain.text) == (
        signal.SIGSEGV,
        True,
    )


@pytest.mark.windows
def test_on_windows_a_crash_has_its_python_frames(explain):
    crash = explain.run(
        "import faulthandler\ndef handle(): faulthandler._read_null()\nhandle()"
    ).crash
    assert (explain.status != 0, crash["python"][0]["function"]) == (True, "handle")
    assert "there are no native frames" in explain.text


@linux
@pytest.mark.parametrize("ending", ["raise ValueError('a bug')", "from . import _core"])
def test_the_programs_work_is_never_done_twice(explain, ending):
    """The package's import does the work. An ordinary exception does not even repeat that import."""
    core = native_package(explain.site, "job", on_init=SEGFAULT)
    work = "print('paid', file=open('ledger', 'a'), flush=True); import os; os.system('echo sent >> ledger')"
    core.with_name("__init__.py").write_text(f"{work}\n{ending}")
    wheel(explain.site, "job", "1.0", core.parent)
    explain.run("import job")
    assert (explain.root / "ledger").read_text() == "paid\nsent\n"
    assert ("import job._core fails" in explain.text) == ("_core" in ending)


# Hangs


def test_a_timeout_says_where_the_program_is_and_ends_it(explain):
    explain.run("import time\ndef wait(): time.sleep(99)\nwait()", "--timeout", 8 if WINDOWS else 2)
    assert (explain.status, explain.crash["phase"]) == (124, "hung")
    assert "at app.py:4 in wait" in explain.text


@linux
def test_a_timeout_also_ends_an_orphan(explain):
    explain.run(
        "os.system('sleep 99 >/dev/null 2>&1 & echo $!; sleep 0.1'); os.system('sleep 99')",
        "--timeout",
        2,
    )
    with contextlib.suppress(psutil.NoSuchProcess):
        assert is_gone(psutil.Process(int(explain.output)))
    assert explain.status == 124


@linux
def test_a_fork_that_waits_in_openmp_is_told_to_spawn(explain):
    source = "int work(void) { int n = 0;\n#pragma omp parallel num_threads(2) reduction(+:n)\nn++; return n; }"
    explain.engine(source, "-fopenmp")
    explain.run("library().work()\nos.wait() if os.fork() else library().work()", "--timeout", 3)
    assert (explain.status, len(explain.report["crashes"]), "'spawn'" in explain.fix) == (
        124,
        2,
        True,
    )
    assert not any(
        psutil.pid_exists(each["pid"]) and not is_gone(psutil.Process(each["pid"]))
        for each in explain.report["crashes"]
    )


# Probes


@linux
@pytest.mark.parametrize("body", [SEGFAULT, HANG], ids=["crash", "hang"])
def test_a_probe_names_the_function(tmp_path, body):
    library = build(
        tmp_path / file_name("engine"), f"void parse(void) {{ {body} }}" + on_load("parse();")
    )
    assert f"The child was in parse, of {library.name}" in str(failure(library, timeout=4))


@linux
def test_a_probe_that_dies_is_no_crash_of_the_program(explain):
    bad = build(explain.root / file_name("bad"), on_load(SEGFAULT))
    explain.run(f"import safeload; print(safeload.probe({str(bad)!r}).attempts[0].signal)")
    assert (explain.output, explain.report["crashes"], explain.report["problems"]) == (
        "11\n",
        [],
        [],
    )
