"""A plug-in that crashes only until its core has been initialised is not blamed."""

import ctypes
import mmap
import os
import platform
import select
import signal
import threading
from contextlib import suppress

import pytest

import safeload
from support import (
    HANG,
    build,
    c_string,
    children,
    command,
    extension,
    failure,
    file_name,
    is_loaded,
    keeps_pid_file,
    leave_mark,
    marks,
    native_package,
    on_exit,
    on_load,
    preload,
    runpath,
    statuses,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@pytest.fixture
def provider(site):
    source = "static int n; void start(void) { n = 1; } void use(void) { if (!n) abort(); }"
    hub = build(site / "engine" / file_name("hub"), source)
    native_package(site, "engine", "", hub, on_init="start()")
    path = site / "engine" / file_name("provider")
    return build(path, on_load("use();"), hub, flags=runpath("$ORIGIN"))


@pytest.mark.quick
def test_the_plug_in_loads_only_after_the_import(provider):
    assert not safeload.probe(provider).ok
    __import__("engine")
    assert safeload.load(provider).cdll.answer() == 42


@pytest.mark.portable
def test_later_probes_mirror_the_plug_in_too(provider, copies, caplog):
    __import__("engine")
    ctypes.CDLL(str(provider))
    copies.build("", provider)
    copies.takes_first()
    assert caplog.text == ""


@pytest.mark.portable
@pytest.mark.parametrize("call", ["ctypes.CDLL", "safeload.load"])
def test_a_package_may_load_its_plug_in_while_it_is_imported(provider, call):
    with provider.with_name("__init__.py").open("a") as source:
        source.write(f"import ctypes, safeload; plug_in = {call}({str(provider)!r})")
    with safeload.guard(strict=True):
        assert __import__("engine").plug_in


CORE = "static int n; void init(void) { n = 1; } void use(void) { if (!n) abort(); }"


@pytest.fixture
def core(copies):
    """A library that the host has loaded and then initialised, which no spawned child repeats."""
    path = copies.other("host", "core", CORE)
    preload(path).init()
    return path


@linux
@pytest.mark.parametrize("call", ["load", "load_all", "Loader", "guard"])
def test_a_plug_in_loads_after_its_cores_init_call(copies, core, caplog, call):
    copies.build(on_load("use();"), core)
    with safeload.guard(strict=True), safeload.Loader() as loader:
        calls = {"Loader": loader.load, "guard": preload, "load": safeload.load}
        calls["load_all"] = lambda path: safeload.load_all([path, copies.other("first", "next")])
        calls[call](copies.first)
        preload(copies.other("first", "later"))
    assert (safeload.load(copies.first).reused, caplog.text, children()) == (True, "", [])


# The loader gives a whole process one such variable, as it does with those of libstdc++.
SHARED_VARIABLE = "#include <locale>\ninline int is_spoiled;\n"
OWN_RUNTIME = (
    SHARED_VARIABLE + 'extern "C" void spoil() { std::locale::classic(); is_spoiled = 1; }'
)
needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc shares it")


def build_cpp(path, source, *flags):
    return build(path, source, language="c++", flags=["-std=c++17", *flags])


@pytest.fixture
def second_runtime(site):
    """A library that exports its own copy of libstdc++."""
    return build_cpp(site / "spoiler" / file_name("own"), OWN_RUNTIME, "-static-libstdc++")


@pytest.fixture
def fussy(tmp_path):
    source = SHARED_VARIABLE + on_load("if (is_spoiled) abort();")
    return build_cpp(tmp_path / file_name("fussy"), source)


@linux
@needs_glibc
@pytest.mark.parametrize("is_child_warm", [True, False])
def test_a_call_of_a_second_cpp_runtime_counts(second_runtime, fussy, is_child_warm):
    if not is_child_warm:
        preload(second_runtime)
    with safeload.guard():
        preload(second_runtime).spoil()
        with pytest.raises(safeload.LoadError, match="was a fork of this process") as caught:
            preload(fussy)
    assert "IsolatedExecutor" in str(caught.value)
    assert "another version" not in str(caught.value)


@linux
@needs_glibc
def test_the_module_that_has_called_a_second_cpp_runtime_is_blamed(site, second_runtime, fussy):
    native_package(site, "spoiler", "", second_runtime, on_init="spoil()")
    __import__("spoiler")
    (attempt,) = failure(fussy).attempts
    assert os.path.dirname(attempt.culprit) == str(site / "spoiler")


@linux
@needs_glibc
def test_a_pass_beside_a_second_cpp_runtime_is_not_cached(second_runtime, fussy, tmp_path):
    host = f"""
import ctypes, sys, safeload
runtime = ctypes.CDLL({str(second_runtime)!r})
if sys.argv[1] == "calls": runtime.spoil()
try: print(safeload.load({str(fussy)!r}) and "loaded")
except safeload.LoadError: print("blocked")
"""
    env = {"SAFELOAD_CACHE": tmp_path / "cache"}
    results = [command("-c", host, each, env=env).stdout for each in ("idles", "calls")]
    assert results == ["loaded\n", "blocked\n"]


@linux
def test_a_second_cpp_runtime_alone_blocks_nothing(second_runtime, fussy, caplog):
    preload(second_runtime)
    assert (safeload.load(fussy).reused, caplog.text) == (False, "")


@linux
def test_an_import_works_after_its_cores_init_call(site, core):
    extension(site, "plug", on_load("use();"), core)
    assert safeload.import_module("plug").__name__ == "plug"


@linux
def test_the_fork_runs_no_init_function(site, core, runs):
    extension(site, "plug", "", core, on_init="use();" + leave_mark(runs))
    with pytest.raises(safeload.UnsafeImportError, match="initialisation"):
        safeload.import_module("plug")
    assert marks(runs) == 0


@pytest.mark.quick
@linux
def test_the_fork_runs_no_check(copies, core, runs):
    copies.build(on_load("use();"), core)
    with pytest.raises(safeload.ProbeUnavailableError, match="drop check="):
        safeload.load(copies.first, check=lambda library: runs.touch())
    assert (runs.exists(), is_loaded(copies.first)) == (False, False)


@linux
def test_the_fork_reads_the_hosts_files_and_spoils_none(copies, tmp_path):
    (tmp_path / "settings").write_text("abc")
    settings = os.open(tmp_path / "settings", os.O_RDWR)
    log = os.open(tmp_path / "log", os.O_WRONLY | os.O_CREAT)
    reader, writer = os.pipe()
    os.read(settings, 1), os.write(writer, b"x")
    uses = f"char c; read({reader}, &c, 1); read({settings}, &c, 1);"
    copies.build(on_load(f"{uses} if (c != 'b' || write({log}, &c, 1) < 0) abort();"))
    assert safeload.probe(copies.first).ok
    os.close(writer)
    assert (os.read(settings, 9), os.read(reader, 9), marks(tmp_path / "log")) == (b"bc", b"x", 0)


@linux
def test_a_check_of_a_loaded_library_is_not_failed_by_its_confinement(copies, runs):
    opens = f"fd = creat({c_string(runs)}, 0600);"
    preload(copies.build("static int fd; int works(void) { return fd > 0; }" + on_load(opens)))
    assert safeload.load(copies.first, check=lambda library: library.answer() == 42).reused
    with pytest.raises(safeload.ProbeUnavailableError, match="cannot be checked"):
        safeload.load(copies.first, check=lambda library: library.works() == 1)


@linux
def test_a_constructor_may_import_a_module_that_only_the_host_finds(site):
    (site / "helper.py").touch()
    imports = 'if (!PyImport_ImportModule("helper")) abort();'
    extension(site, "fast", "void *PyImport_ImportModule(char *);" + on_load(imports))
    with safeload.guard(strict=True):
        assert __import__("fast")


@linux
@pytest.mark.parametrize(
    ("statements", "hazard"),
    [
        ('chdir("/");', "working-directory"),
        ("alarm(99);", "signals"),
        ("signal(SIGTERM, SIG_IGN);", "signals"),
        ('close(0); open("/dev/null", O_RDONLY);', "descriptors"),
        ("fesetround(FE_UPWARD);", "floating-point"),
    ],
)
def test_the_fork_finds_hazards(copies, core, statements, hazard):
    copies.build("#include <fenv.h>\n" + on_load("use();" + statements), core, flags=["-lm"])
    assert safeload.probe(copies.first).attempts[0].hazards == (hazard,)


@linux
def test_the_fork_removes_only_the_candidates_files(copies, core, tmp_path):
    preload(copies.other("host", "other", keeps_pid_file(tmp_path / "hosts")))
    keeper = copies.other(
        "first", "keeper", keeps_pid_file(tmp_path / "pid"), flags=["-Wl,-z,nodelete"]
    )
    early = copies.other("first", "early", on_load("use();"), core)
    copies.build("", keeper, early, flags=runpath("$ORIGIN"))
    assert safeload.probe(copies.first).ok
    assert [(tmp_path / name).exists() for name in ("hosts", "pid")] == [True, False]


@linux
@pytest.mark.parametrize("ending", ["exit(1);", "abort();", "raise(SIGTERM);"])
def test_a_fork_that_dies_runs_none_of_the_hosts_handlers(copies, runs, capfd, ending):
    mark = f"static void mark(void) {{ {leave_mark(runs)} }}"
    handlers = "signal(SIGABRT, mark); atexit(mark); pthread_atfork(mark, mark, mark);"
    source = f"{mark} void arm(void) {{ {handlers} }}" + on_exit("mark();")
    preload(copies.other("host", "other", source)).arm()
    os.register_at_fork(before=runs.touch, after_in_child=runs.touch)
    signal.signal(signal.SIGTERM, lambda *_: runs.touch())
    failure(copies.build(on_load(f'puts("last words"); fflush(0); {ending}')))
    assert (runs.exists(), capfd.readouterr(), children()) == (False, ("", ""), [])


@linux
def test_a_fork_that_hangs_leaves_the_childs_verdict(copies, core):
    copies.build(on_load("use();" + HANG), core)
    assert (statuses(safeload.probe(copies.first, timeout=1)), children()) == (["crashed"], [])


@linux
def test_a_file_that_the_forks_exit_leaves_never_ends_the_host(copies, core, runs):
    keeps = f"use(); if (!access({c_string(runs)}, 0)) abort();" + leave_mark(runs)
    failure(copies.build(on_load(keeps) + on_exit("abort();"), core))


@linux
@pytest.mark.parametrize("has_underscore_fork", [True, False])
def test_the_fork_works_beside_busy_threads(copies, core, monkeypatch, has_underscore_fork):
    from safeload.system.linux import fork

    if not has_underscore_fork:  # as before glibc 2.34
        monkeypatch.setattr(fork, "_FORK_WITHOUT_HANDLERS", "absent")
    copies.build(on_load("use();"), core)
    stop = threading.Event()

    def spin():
        while not stop.is_set():
            pass

    for _ in range(2):
        threading.Thread(target=spin).start()
    try:
        assert [safeload.probe(copies.first).ok for _ in range(3)] == [True] * 3
    finally:
        stop.set()


@linux
@pytest.mark.parametrize("needs_core", [False, True])
@pytest.mark.parametrize(
    "test", ["open(NAME, O_CREAT | O_EXCL, 0600) >= 0", "access(NAME, 0) && creat(NAME, 0600)"]
)
def test_a_lock_file_that_the_crash_has_left_does_not_clear_the_library(
    copies, core, runs, needs_core, test
):
    source = on_load(f"if ({test}) abort();") + on_exit("unlink(NAME);")
    copies.build(source.replace("NAME", c_string(runs)), *[core] * needs_core)
    with suppress(
        safeload.LoadError
    ):  # the host survives, since a lock that stays holds for it too
        safeload.load(copies.first)
    assert is_loaded(copies.first) <= runs.exists()


WORKER = """
    #include <pthread.h>
    static void (*volatile job)(void);
    static void *work(void *unused) { for (;;) { if (job) job(), job = 0; nap(1); } }
    void submit(void (*function)(void)) { job = function; for (int i = 0; job && i < 300; i++) nap(1); }
""" + on_load("pthread_t thread; pthread_create(&thread, 0, work, 0);")


@linux
@pytest.mark.parametrize("writes_first", [False, True])
def test_the_fork_does_not_overrule_a_crash_on_a_thread_that_it_lacks(copies, runs, writes_first):
    preload(core := copies.other("host", "core", WORKER))
    first = f"creat({c_string(runs)}, 0600);" * writes_first
    error = failure(copies.build(on_load(f"{first} submit(abort);"), core))
    assert statuses(error) == ["crashed"]


@linux
def test_the_fork_overrules_a_crash_on_the_loading_thread_beside_other_threads(copies, core):
    preload(copies.other("host", "pool", WORKER))
    copies.build(on_load("use();"), core)
    copies.takes_first()


@linux
def test_a_fork_that_hangs_once_is_tried_again(copies, core, runs):
    hangs_once = f"if (access({c_string(runs)}, 0)) {{ {leave_mark(runs)} {HANG} }}"
    copies.build(on_load("use();" + hangs_once), core)
    copies.takes_first(timeout=2)


@linux
@pytest.mark.parametrize("call", [safeload.load, safeload.import_module])
def test_a_destructor_in_the_fork_spares_the_hosts_file(copies, site, runs, call):
    source = f"static int n; void init(void) {{ n = 1; }} void stop(void) {{ if (n) unlink({c_string(runs)}); }}"
    preload(
        core := copies.other("host", "core", source + "void use(void) { if (!n) abort(); }")
    ).init()
    runs.touch()
    plug = extension(site, "plug", on_load("use();") + on_exit("stop();"), core)
    call(plug if call is safeload.load else "plug")
    assert (runs.exists(), is_loaded(plug)) == (True, True)


@linux
def test_a_destructor_in_the_fork_spares_the_hosts_shared_memory(copies):
    source = "char *store; void init(char *memory) { store = memory; }"
    shared = mmap.mmap(-1, 1)
    preload(core := copies.other("host", "core", source)).init(
        ctypes.byref(ctypes.c_char.from_buffer(shared))
    )
    uses = "extern char *store;" + on_load("if (!store) abort();") + on_exit("*store = 1;")
    assert (safeload.probe(copies.build(uses, core)).ok, shared[0]) == (True, 0)


@linux
def test_the_fork_has_none_of_the_hosts_events(copies, core):
    poller, counter = select.epoll(), os.eventfd(5, os.EFD_NONBLOCK)
    uses = f"""
        use(); long n; read({counter}, &n, 8);
        if (epoll_ctl({poller.fileno()}, EPOLL_CTL_ADD, {counter}, &(struct epoll_event){{1}})) abort();
    """
    assert safeload.probe(copies.build("#include <sys/epoll.h>\n" + on_load(uses), core)).ok
    assert (poller.poll(0), os.eventfd_read(counter)) == ([], 5)


@linux
def test_the_fork_finds_a_crashing_destructor(copies, core):
    copies.build(on_load("use();") + on_exit("abort();"), core)
    assert safeload.probe(copies.first).attempts[0].hazards == ("fails-at-exit",)


@linux
def test_a_plug_in_that_waits_for_its_cores_init_call_is_no_hang(copies):
    core = copies.other("host", "core", "int is_ready; void init(void) { is_ready = 1; }")
    preload(core).init()
    copies.build("extern int is_ready;" + on_load("while (!is_ready) nap(5);"), core)
    copies.takes_first(timeout=1)


@linux
def test_a_plug_in_does_not_make_its_core_open_a_log_again(copies, runs):
    opens = f"if (!fd) fd = creat({c_string(runs)}, 0600);"
    source = f"static int fd; void say(char *text) {{ {opens} write(fd, text, strlen(text)); }}"
    preload(core := copies.other("host", "core", source)).say(b"precious ")
    safeload.load(copies.build(on_load('say("plug");'), core))
    assert runs.read_text() == "precious plug"


@pytest.fixture
def denied(copies):
    """A library of the host's that goes on without its log when it is confined."""
    source = "FILE *out; void say(char *text) { if (out) fputs(text, out); }"
    path = copies.other(
        "host", "denied", source + on_load(f'out = fopen({c_string(copies.root / "log")}, "w");')
    )
    preload(path)
    return path


@linux
@pytest.mark.parametrize("call", ["load", "guard", "import_module"])
def test_a_crash_that_confinement_hides_is_caught(copies, site, denied, call):
    middle = copies.other("first", "middle", "void pass_on(char *text) { say(text); }", denied)
    bad = extension(site, "bad", on_load("pass_on(0);"), middle)
    with safeload.guard(), pytest.raises(safeload.SafeloadError, match="SIGSEGV"):
        preload(middle)
        if call == "import_module":
            safeload.import_module("bad")
        (preload if call == "guard" else safeload.load)(bad)


@linux
def test_confinement_causes_no_hazard(copies, denied):
    source = "extern FILE *out;" + on_exit('fputs("bye", out);')
    copies.build(source, denied)
    assert safeload.probe(copies.first, strict=True).ok


@linux
def test_a_cores_handler_for_faults_serves_its_plug_in(copies):
    source = "#include <sys/mman.h>\nchar *page; static void mend(int n) { mprotect(page, 1, 3); }"
    source += on_load("page = mmap(0, 1, 0, MAP_PRIVATE | MAP_ANON, -1, 0); signal(SIGSEGV, mend);")
    preload(core := copies.other("host", "core", source))
    assert safeload.probe(copies.build("extern char *page;" + on_load("*page = 1;"), core)).ok
