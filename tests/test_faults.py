"""A copy that is broken in any process is passed over, with the right status."""

import os
import signal

import psutil
import pytest

import safeload
from support import (
    HANG,
    SEGFAULT,
    WINDOWS,
    build,
    c_string,
    children,
    failure,
    file_name,
    is_gone,
    leave_mark,
    marks,
    on_load,
    runpath,
    wait_until,
)

pytestmark = pytest.mark.safeload
linux, windows = pytest.mark.linux, pytest.mark.windows


@pytest.mark.parametrize(
    ("statements", "allowed"),
    [
        (SEGFAULT, ["crashed"]),
        ("__builtin_trap();", ["crashed"]),
        ("abort();", ["crashed", "exited"] if WINDOWS else ["crashed"]),
        ("_exit(0);", ["exited"]),
        pytest.param("exit(0);", ["exited"], marks=linux),
        pytest.param("raise(SIGKILL);", ["crashed"], marks=linux),
        pytest.param("for (int i = 0; i < 99; i++) close(i);", ["exited"], marks=linux),
        pytest.param('for (int i = 3; i < 9; i++) write(i, "junk", 4);', ["crashed"], marks=linux),
        pytest.param("ExitProcess(0);", ["exited"], marks=windows),
        pytest.param('__asm__("movl $7, %ecx; int $0x29");', ["crashed"], marks=windows),
        pytest.param(
            "volatile char room[4096]; room[0] = 1; on_load(); room[1] = 1;",
            ["exited", "crashed"],
            id="stack-overflow",
        ),
    ],
)
def test_constructor_dies(copies, statements, allowed):
    copies.build(on_load(statements))
    copies.falls_through(*allowed)


@linux
def test_crash_keeps_signal_and_last_words(copies, caplog):
    copies.build(on_load('printf("out of order"); abort();'))
    attempt = copies.falls_through("crashed")
    assert (attempt.signal, attempt.exit_code, attempt.output) == (
        signal.SIGABRT,
        None,
        "out of order",
    )
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert str(copies.first) in caplog.text


def test_exit_keeps_its_code(copies):
    copies.build(on_load("_exit(7);"))
    assert copies.falls_through("exited").exit_code == 7


@linux
def test_uncaught_cxx_exception(copies):
    source = "struct T { T() { throw 1; } } t;"
    copies.build(source, language="c++")
    assert "terminate" in copies.falls_through("crashed").output


def test_hang(copies):
    copies.build(on_load("signal(SIGTERM, SIG_IGN);" + HANG))
    copies.falls_through("timeout", timeout=1.5)
    assert not children()


@linux
def test_endless_output_is_a_hang(copies):
    copies.build(on_load('for (;;) puts("still here");'))
    assert len(copies.falls_through("timeout", timeout=1).output) <= 8192


def test_dependency_crashes(copies):
    part = copies.other("first", "part", on_load(SEGFAULT))
    copies.build("int answer(void); int (*used)(void) = answer;", part, exports="")
    copies.falls_through("crashed")


def test_truncated(copies):
    os.truncate(copies.build("char table[400000] = {1};"), 20000)
    assert "truncated" in copies.falls_through("bad-file").message


def test_truncated_dependency_is_named(copies):
    part = copies.other("first", "part", "char table[400000] = {1}; int part(void) { return 1; }")
    copies.build("int part(void); int f(void) { return part(); }", part, flags=runpath(part.parent))
    os.truncate(part, 20000)
    assert f"{part}, which is truncated" in copies.falls_through("bad-file").message


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "empty"),
        (b"hello\n", "text file"),
        (bytes(9000), "zeroed"),
        (b"GROUP ( x )", "linker"),
    ],
    ids=["empty", "text", "zeroed", "script"],
)
def test_not_a_library(copies, contents, words):
    copies.build().write_bytes(contents)
    assert words in copies.falls_through("bad-file").message


@pytest.mark.parametrize("machine", [0x14C, 0xAA64] if WINDOWS else [21, "32-bit"])
def test_other_architecture(copies, machine):
    image = bytearray(copies.build().read_bytes())
    if machine == "32-bit":
        image[4] = 1
    else:
        offset = int.from_bytes(image[0x3C:0x40], "little") + 4 if WINDOWS else 18
        image[offset : offset + 2] = machine.to_bytes(2, "little")
    copies.first.write_bytes(image)
    copies.falls_through("wrong-architecture")


def test_missing_dependency_is_named_with_its_user(copies):
    deep = copies.other("gone", "deep", "int deep(void) { return 1; }")
    part = copies.other("first", "part", "int deep(void); int part(void) { return deep(); }", deep)
    copies.build("int part(void); int f(void) { return part(); }", part)
    deep.unlink()
    assert f"{part} needs {deep.name}" in copies.falls_through("missing-dependency").message


def test_undefined_symbol_is_named_with_its_user(copies):
    part = copies.other("first", "part", "int newer(void) { return 1; }")
    copies.build("int newer(void); int f(void) { return newer(); }", part)
    copies.other("first", "part")
    attempt = copies.falls_through("undefined-symbol")
    assert f"{copies.first} needs newer" in attempt.message
    assert attempt.culprit is None


@linux
def test_missing_symbol_version(copies, tmp_path):
    def part(version):
        (tmp_path / "map").write_text(f"{version} {{ global: *; }};")
        flags = [f"-Wl,--version-script={tmp_path}/map"]
        return copies.other("first", "part", "int part(void) { return 1; }", flags=flags)

    copies.build("int part(void); int f(void) { return part(); }", part("V2"))
    part("V1")
    assert "V2" in copies.falls_through("undefined-symbol").message


@linux
def test_static_tls_is_a_load_error(copies):
    copies.build(
        '__thread char big[1 << 20] __attribute__((tls_model("initial-exec")));'
        "char *f(void) { return big; }"
    )
    assert "TLS" in copies.falls_through("load-error").message


@windows
def test_dllmain_refuses(copies):
    copies.build("int DllMain(void *module, int why, void *reserved) { return 0; }")
    assert "1114" in copies.falls_through("load-error").message


def test_hang_at_unload_is_no_fault(copies):
    copies.build(f"__attribute__((destructor)) static void unload(void) {{ {HANG} }}")
    assert safeload.probe(copies.first, timeout=float("inf")).ok


def test_flood_of_output_is_no_fault(copies, capfd):
    copies.build(
        on_load("static char b[65536]; for (int i = 0; i < 64; i++) write(1 + i % 2, b, sizeof b);")
    )
    (attempt,) = safeload.probe(copies.first).attempts
    assert (attempt.status, len(attempt.output)) == ("ok", 8192)
    assert capfd.readouterr() == ("", "")


def test_reading_stdin_is_no_fault(copies):
    copies.build(on_load("if (getchar() != EOF) abort();"))
    assert safeload.probe(copies.first).ok


@linux
def test_helper_is_not_waited_for_and_is_killed(copies, tmp_path):
    record = f'FILE *f = fopen({c_string(tmp_path / "pid")}, "w"); fprintf(f, "%d", p); fclose(f);'
    copies.build(on_load(f"int p = fork(); if (!p) {{ {HANG} }} {record}"))
    assert safeload.probe(copies.first, timeout=float("inf")).ok
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


@linux
def test_a_fork_of_the_child_cannot_answer_for_it(copies):
    copies.build(on_load("if (fork()) { nap(300); abort(); }"))
    copies.falls_through("crashed")


def test_a_failed_candidate_never_runs_in_the_host(copies, tmp_path):
    copies.build(on_load(leave_mark(tmp_path / "runs") + SEGFAULT))
    copies.falls_through("crashed")
    assert marks(tmp_path / "runs") == 1  # nor is it bisected, since the load succeeded


def test_error_is_the_numbered_trail(copies):
    copies.build(on_load('fputs("no \\033[2Jluck\\n", stderr); fflush(stderr); _exit(3);'))
    copies.second.write_text("text")
    assert str(failure("widget", search=copies.search)).splitlines() == [
        "cannot load widget: 2 candidates, none usable",
        f"  1. {copies.first} (search)",
        "     exited: the child exited with status 3 while loading it",
        "     | no \\x1b[2Jluck",
        "     Fix: replace the file with a sound copy.",
        f"  2. {copies.second} (search)",
        "     bad-file: is a text file, not a library that this system loads",
        "     Fix: replace the file with a sound copy.",
    ]


def test_failures_are_not_remembered(tmp_path):
    path = build(tmp_path / file_name("widget"), on_load(SEGFAULT))
    failure(path)
    assert safeload.load(build(path)).cdll.answer() == 42
