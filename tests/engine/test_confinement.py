"""The host's libraries cannot reach outside a child, and the candidate is denied nothing."""

import os
import re
import socket
import subprocess
import sys

import pytest

import safeload
from support import (
    SEGFAULT,
    c_string,
    children,
    cli,
    command,
    forbid_call,
    has_landlock,
    keeps_pid_file,
    leave_mark,
    marks,
    native_package,
    on_exit,
    on_load,
    package,
    preload,
    python,
    runpath,
    spawns,
    statuses,
)

pytestmark = pytest.mark.linux
fresh = pytest.mark.safeload

HEADERS = "".join(
    f"#include <{name}.h>\n"
    for name in ("errno", "pthread", "arpa/inet", "sys/mman", "sys/shm", "sys/stat", "sys/un")
)
IS_REFUSED = "(errno == EPERM || errno == EACCES)"
# Each gives a negative number if it is refused.
CALLS = [
    'open("file", O_WRONLY)',
    'open("file", O_RDONLY | O_TRUNC)',
    'open("new", O_RDONLY | O_CREAT, 0600)',
    'truncate("file", 0)',
    'unlink("file")',
    'rename("file", "new")',
    'symlink("file", "new")',
    'mkdir("new", 0700)',
    'chmod("file", 0)',
    'syscall(463, AT_FDCWD, "file", 0, "user.a", 0, 0)',  # setxattrat
    'flock(open("file", O_RDONLY), LOCK_SH)',
    'fcntl(open("file", O_RDONLY), F_SETLK, &(struct flock){F_RDLCK})',
    'bind(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&(struct sockaddr_un){AF_UNIX, "new"}, 6)',
    'connect(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&(struct sockaddr_un){AF_UNIX, "new"}, 6)',
    'sendto(socket(AF_UNIX, SOCK_DGRAM, 0), "", 1, 0, (void *)&(struct sockaddr_un){AF_UNIX, "new"}, 6)',
    "shmget(IPC_PRIVATE, 0, 0)",
    "kill(getppid(), SIGCONT)",
    'execl("/absent", "absent", NULL)',
    "({ int pid = fork(); if (!pid) _exit(0); pid; })",
]


def in_a_thread(statements):
    """C whose constructor runs statements on a thread that blocks every signal."""
    block = "sigset_t all; sigfillset(&all); pthread_sigmask(SIG_BLOCK, &all, 0);"
    body = f"static void *work(void *unused) {{ {block} {statements} }}"
    return body + on_load("pthread_t t; pthread_create(&t, 0, work, 0); pthread_join(t, 0);")


def use_every_kind_of_child(copies, site):
    """Start children for each of safeload's calls, and let each end."""
    others = [copies.other("first", f"other{number}") for number in range(3)]
    writing = copies.other("first", "writing", on_load(leave_mark(copies.root / "marks")))
    for name, ending in {"exiting": "exit(1);", "crashing": SEGFAULT}.items():
        source = on_load(leave_mark(copies.root / "marks") + ending)
        assert not safeload.probe(copies.other("first", name, source)).ok
    assert safeload.probe(writing).ok
    assert safeload.probe(copies.second, check=lambda library: True).ok
    safeload.load(others[0])
    native_package(site, "fast"), native_package(site, "faster")
    safeload.import_module("fast")
    with safeload.Loader() as loader:
        loader.load(others[1]), loader.import_module("faster")
    with safeload.guard(strict=True):
        preload(others[2]), preload(writing)
    assert children() == []


@pytest.mark.quick
@fresh
@pytest.mark.parametrize("has_landlock", [True, False])
def test_every_such_call_fails_in_a_replay(copies, tmp_path, has_landlock):
    if not has_landlock:
        forbid_call(tmp_path, "landlock_create_ruleset")
    os.chdir(tmp_path)
    attempts = "".join(f"errno = 0; n += ({call}) < 0 && {IS_REFUSED};" for call in CALLS)
    source = HEADERS + "int n;" + in_a_thread(f'if (getenv("ARMED")) {{ {attempts} }}')
    preload(host_library := copies.other("host", "busy", source))
    (tmp_path / "file").write_text("precious")
    os.environ["ARMED"] = "1"
    copies.build("extern int n;" + on_load('printf("%d", n);'), host_library)
    assert safeload.probe(copies.first).attempts[0].output == str(len(CALLS))
    assert ((tmp_path / "file").read_text(), (tmp_path / "new").exists()) == ("precious", False)


@fresh
def test_a_replay_may_write_to_nowhere_and_read_through_openat2(copies, runs):
    if not has_landlock():
        pytest.skip("this kernel has no Landlock")
    runs.write_text("precious")
    opens = f"syscall(437, AT_FDCWD, {c_string(runs)}, (long long[3]){{FLAGS}}, 24L) >= 0"
    results = [opens.replace("FLAGS", flags) for flags in ("O_RDONLY", "O_RDWR | O_TRUNC")]
    results.append('open("/dev/null", O_WRONLY) >= 0')
    source = "char said[4];" + on_load(
        f'if (getenv("ARMED")) sprintf(said, "%d%d%d", {", ".join(results)});'
    )
    preload(host_library := copies.other("host", "reader", source))
    os.environ["ARMED"] = "1"
    copies.build("extern char said[];" + on_load('printf("%s", said);'), host_library)
    assert (safeload.probe(copies.first).attempts[0].output, runs.read_text()) == (
        "101",
        "precious",
    )


@pytest.mark.parametrize("call", CALLS)
def test_a_candidate_may_make_each_such_call(copies, tmp_path, monkeypatch, call):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    copies.build(HEADERS + on_load(f'errno = 0; {call}; printf("%d", {IS_REFUSED});'))
    started = spawns(monkeypatch)
    (attempt,) = safeload.probe(copies.first).attempts
    assert (attempt.status, attempt.output, len(started) > 1) == ("ok", "0", True)


@pytest.mark.parametrize("place", [on_load, in_a_thread])
@pytest.mark.parametrize("action", ['fopen("cache", "w")', '!system("true")'])
def test_a_crash_that_comes_only_after_such_a_call_is_caught(
    copies, tmp_path, monkeypatch, place, action
):
    monkeypatch.chdir(tmp_path)
    copies.build(HEADERS + place(f"if ({action}) abort();"))
    assert statuses(safeload.probe(copies.first)) == ["crashed"]


def test_a_librarys_own_handler_does_not_hide_such_a_call(copies, runs):
    handles = "static void ignore(int number) {}"
    copies.build(
        handles
        + on_load(
            f"signal(SIGSYS, ignore); if (creat({c_string(runs)}, 0600) >= 0 && !access({c_string(runs)}, 0)) abort();"
        )
    )
    assert statuses(safeload.probe(copies.first)) == ["crashed"]


def test_the_status_of_a_stopped_child_can_be_a_librarys_own(copies):
    (attempt,) = safeload.probe(copies.build(on_load("_exit(31);"))).attempts
    assert (attempt.status, attempt.exit_code) == ("exited", 31)


@pytest.mark.quick
@fresh
def test_a_library_that_stays_inside_keeps_the_child_warm(copies, monkeypatch):
    reads = 'open("/proc/self/exe", O_RDONLY); socket(AF_INET, SOCK_DGRAM, 0); puts("hello");'
    copies.build(HEADERS + in_a_thread(reads + "raise(SIGCONT); kill(getpid(), SIGCONT);"))
    started = spawns(monkeypatch)
    with safeload.Loader() as loader:
        loader.load(copies.first), loader.load(copies.other("first", "other"))
    assert len(started) == 1


@fresh
@pytest.mark.parametrize("if_refused", ["", "abort();"])
def test_no_call_harms_a_librarys_files(copies, site, tmp_path, if_refused):
    state = tmp_path / "state"
    name = c_string(state)
    source = f"static void clean(int unused) {{ unlink({name}); _exit(1); }}"
    source += on_load(f"signal(SIGSEGV, clean); if (creat({name}, 0600) < 0) {{ {if_refused} }}")
    native_package(site, "stateful", source + on_exit(f"unlink({name});"))
    __import__("stateful")
    state.write_text("precious")
    use_every_kind_of_child(copies, site)
    assert state.read_text() == "precious"


@fresh
@pytest.mark.parametrize("how", ["dependency", "dlopen"])
def test_a_plug_in_never_reopens_a_library_that_was_left_out(copies, site, tmp_path, how):
    log = tmp_path / "log"
    core = copies.other("first", "core", on_load(f"if (creat({c_string(log)}, 0600) < 0) abort();"))
    links, opens = ([core], "") if how == "dependency" else ([], f"dlopen({c_string(core)}, 2);")
    options = {"flags": runpath("$ORIGIN")}
    bad = copies.other("first", "bad", on_load(opens + "abort();"), *links, **options)
    copies.build(on_load(opens), *links, **options)
    (site / "wrapper.py").write_text(f"import ctypes; ctypes.CDLL({str(copies.first)!r})")
    preload(core)
    log.write_text("precious")
    assert statuses(safeload.probe(bad)) == ["crashed"]
    assert safeload.probe(copies.first).ok
    with pytest.raises(safeload.ProbeUnavailableError, match="cannot be checked"):
        safeload.probe(copies.first, check=lambda library: library.answer() == 42)
    safeload.import_module("wrapper")
    assert log.read_text() == "precious"


@pytest.mark.parametrize("when", ["constructor", "first-call"])
def test_a_library_in_ld_preload_spares_its_file_and_is_still_mirrored(copies, runs, when):
    source = f"static void start(void) {{ static int n; if (!n++) creat({c_string(runs)}, 0600); }}"
    if when == "constructor":
        source += on_load("start();")
    else:
        source += "void *__libc_malloc(size_t); void *malloc(size_t n) { start(); return __libc_malloc(n); }"
    preloaded = copies.other("host", "preloaded", source + "int rand(void) { abort(); }")
    code = """
        with open(sys.argv[1], "w") as file: file.write("precious")
        print([safeload.probe(path).attempts[0].status for path in sys.argv[2:]])
    """
    said = python(
        code, runs, copies.build(on_load("rand();")), copies.second, env={"LD_PRELOAD": preloaded}
    )
    assert (said, runs.read_text()) == ("['crashed', 'ok']", "precious")


@fresh
def test_a_warm_child_takes_none_of_the_hosts_datagrams(copies):
    with socket.socket(type=socket.SOCK_DGRAM) as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    source = HEADERS + "static int d;"
    source += (
        "int drain(void) { int n = 0; while (recv(d, 0, 0, MSG_DONTWAIT) >= 0) n++; return n; }"
    )
    source += on_load(f"""
        d = socket(AF_INET, SOCK_DGRAM, 0); setsockopt(d, SOL_SOCKET, SO_REUSEADDR, &(int){{1}}, 4);
        bind(d, (void *)&(struct sockaddr_in){{AF_INET, htons({port}), {{htonl(INADDR_LOOPBACK)}}}}, 16);
    """)
    with safeload.guard(strict=True), socket.socket(type=socket.SOCK_DGRAM) as sender:
        library = preload(copies.build(source))
        preload(copies.other("first", "other"))
        for _ in range(20):
            sender.sendto(b"x", ("127.0.0.1", port))
        assert (library.drain(), len(children())) == (20, 1)


@fresh
def test_a_lock_that_only_a_mapping_keeps_is_free_for_the_host(copies, runs):
    runs.write_bytes(bytes(4096))
    locks = f"int d = open({c_string(runs)}, O_RDONLY); if (flock(d, LOCK_EX | LOCK_NB)) exit(9);"
    copies.build(HEADERS + on_load(locks + "mmap(0, 4096, PROT_READ, MAP_SHARED, d, 0); close(d);"))
    with safeload.guard(strict=True):
        assert preload(copies.first).answer() == 42


@pytest.mark.parametrize(
    ("column", "header"), [(0, "asm/unistd_64.h"), (1, "asm-generic/unistd.h")]
)
def test_the_numbers_are_the_kernels(column, header):
    from safeload.system.linux import confinement as calls

    if column == 0 and os.uname().machine != "x86_64":
        pytest.skip("only x86-64 has that header")
    table = calls.ALWAYS | calls.FILE_CHANGES | calls.PROCESS_STARTS | calls.SIGNALS
    table |= {name: row[0] for name, row in calls.OPENS.items()}
    table |= {"fcntl": calls.FCNTL, "clone": calls.CLONE, "clone3": calls.CLONE3}
    table |= {"rt_sigaction": calls.SIGACTION, "creat": calls.CREAT, "openat2": calls.OPENAT2}
    for name in ("fchmodat2", "setxattrat", "removexattrat", "file_setattr"):
        del table[name]  # which is newer than some systems' headers
    source = "".join(f'"{name}" __NR_{name}\n' for name in table)
    wants = ["-D__ARCH_WANT_RENAMEAT", "-D__ARCH_WANT_SYS_CLONE3"]  # as AArch64 defines them
    words = ["cc", "-E", "-P", *wants, "-include", header, "-"]
    expanded = subprocess.run(words, input=source, text=True, capture_output=True, check=True)
    kernels = dict(re.findall(r'"(\w+)" (\d+)', expanded.stdout))
    assert kernels == {name: str(row[column]) for name, row in table.items() if row[column]}


@pytest.fixture
def no_filter(copies):
    forbid_call(copies.root, "landlock_create_ruleset")
    forbid_call(copies.root, "prctl", "PR_SET_SECCOMP")


@fresh
def test_with_no_filter_the_hosts_destructors_never_run(copies, site, runs, no_filter):
    replays = copies.root / "replays"
    source = on_load(leave_mark(replays) + "atexit(at_exit);") + on_exit(leave_mark(runs))
    preload(copies.other("host", "user", f"void at_exit(void) {{ {leave_mark(runs)} }}" + source))
    use_every_kind_of_child(copies, site)
    assert (marks(runs), marks(replays) > 1) == (0, True)  # so the filter really was refused


@fresh
@pytest.mark.parametrize("call", ["load", "Loader", "guard"])
def test_with_no_filter_a_child_that_made_a_file_goes_first(copies, tmp_path, no_filter, call):
    os.chdir(tmp_path)
    copies.build(keeps_pid_file(tmp_path / "pid"))
    with safeload.guard(strict=True), safeload.Loader() as loader:
        {"load": safeload.load, "Loader": loader.load, "guard": preload}[call](copies.first)
        assert children() == []
    assert (tmp_path / "pid").exists()


@fresh
@pytest.mark.parametrize(("call", "counts"), [("Loader", (3, 9)), ("guard", (1, 6))])
def test_with_no_filter_only_the_guards_child_outlives_a_library_that_writes_a_log(
    copies, runs, no_filter, monkeypatch, call, counts
):
    libraries = [copies.other("host", name, on_load(leave_mark(runs))) for name in "abc"]
    started = spawns(monkeypatch)
    with getattr(safeload, call)(strict=True) as entered:
        for library in libraries:
            (preload if call == "guard" else entered.load)(library)
    assert (len(started), marks(runs)) == counts


@pytest.mark.quick
@fresh
def test_with_no_filter_faults_are_still_found(copies, no_filter):
    assert statuses(safeload.probe(copies.build(on_load("abort();")))) == ["crashed"]
    assert safeload.probe(copies.build(on_exit("abort();"))).attempts[0].hazards == (
        "fails-at-exit",
    )


@pytest.mark.large
def test_ucx_keeps_its_log(tmp_path):
    code = """
import ctypes, os, sys
folder = sys.argv[1]
ucs = ctypes.CDLL(f"{folder}/libucs.so")
for step in ("before", "between", "after"):
    ucs.ucs_log_print_compact(f"event {step}".encode()), ucs.ucs_log_flush()
    if step == "before":
        os.chdir("/"); import sqlite3
    else:
        ctypes.CDLL(f"{folder}/libucp.so")
"""
    env = {"UCX_LOG_FILE": tmp_path / "log"}
    arguments = "-c", code, package("ucx") / "libucx/lib"
    for run in (
        command,
        lambda *words, env: cli("run", "--strict", sys.executable, *words, env=env),
    ):
        done = run(*arguments, env=env)
        events = re.findall(r"event (\w+)", (tmp_path / "log").read_text())
        assert (done.returncode, done.stderr, events) == (0, "", ["before", "between", "after"])
