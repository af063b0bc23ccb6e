"""Harm that a library does although it loads."""

import logging
import os
import platform

import pytest

import safeload
from support import (
    PART,
    SEGFAULT,
    USES_PART,
    WINDOWS,
    as_json,
    build,
    cli,
    command,
    on_exit,
    on_load,
    preload,
    records,
    script,
    statuses,
    system_libraries,
)

linux, windows, fresh = pytest.mark.linux, pytest.mark.windows, pytest.mark.safeload

PRELUDE = "#include <fenv.h>\nstatic void handle(int number) {}\n"
if WINDOWS:
    PRELUDE += "void *GetProcAddress(void *, char *);"
else:
    PRELUDE += "#include <pthread.h>\n#include <sys/time.h>\n#include <time.h>\n"
if platform.machine() == "aarch64":
    FLUSH_TO_ZERO = "__builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);"
else:
    FLUSH_TO_ZERO = "__builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);"
POSIX_TIMER = (
    "timer_t t; timer_create(CLOCK_MONOTONIC, 0, &t);"
    "timer_settime(t, 0, &(struct itimerspec){{0}, {99}}, 0);"
)
SHARED_RUNTIME = 'GetProcAddress(LoadLibraryExA("ucrtbase.dll", 0, 0), "signal")'


def does(copies, statements):
    return copies.build(PRELUDE + on_load(statements), flags=["-lm"])


def hazards(result):
    return result.attempts[-1].hazards


def on_linux(*row):
    return pytest.param(*row, marks=linux)


@pytest.mark.parametrize(
    ("hazard", "statements"),
    [
        ("floating-point", FLUSH_TO_ZERO),
        ("floating-point", "fesetround(FE_UPWARD);"),
        on_linux("floating-point", "feenableexcept(FE_DIVBYZERO | FE_INEXACT);"),
        on_linux("signals", "signal(SIGINT, handle);"),
        on_linux("signals", "signal(SIGTERM, SIG_IGN);"),
        on_linux("signals", "signal(SIGPIPE, SIG_DFL);"),
        on_linux("signals", "alarm(99);"),
        on_linux("signals", "setitimer(ITIMER_PROF, &(struct itimerval){{0}, {99}}, 0);"),
        on_linux("signals", POSIX_TIMER),
        pytest.param(
            "signals", f"((void (*)(int, void *)){SHARED_RUNTIME})(SIGINT, handle);", marks=windows
        ),
        ("working-directory", 'chdir("/");'),
        on_linux("descriptors", "close(1);"),
        on_linux("descriptors", "dup2(1, 2);"),
        on_linux("descriptors", 'close(0); open("/dev/null", O_RDONLY);'),
        pytest.param("descriptors", "SetStdHandle(-11, (void *)0);", marks=windows),
    ],
)
def test_a_hazard_is_listed_and_only_strict_rejects_it(copies, hazard, statements):
    does(copies, statements)
    lenient, strict = (safeload.probe(copies.first, strict=each) for each in (None, True))
    assert (statuses(lenient), hazards(lenient)) == (["ok"], (hazard,))
    assert (statuses(strict), hazards(strict)) == (["rejected"], (hazard,))


@pytest.mark.parametrize(
    "statements",
    [
        "volatile double zero = 0, third = 1 / 3.0; zero = third / zero;",  # sets only flags
        "fesetround(FE_UPWARD); fesetround(FE_TONEAREST);",
        'chdir(".");',
        'fopen("/dev/null", "r");',
        on_linux("signal(SIGPIPE, SIG_IGN); signal(SIGSEGV, handle); signal(SIGUSR1, handle);"),
        on_linux("alarm(99); alarm(0);"),
        on_linux("pthread_t t; pthread_create(&t, 0, (void *)pause, 0);"),
    ],
)
def test_ordinary_start_up_work_is_no_hazard(copies, statements):
    does(copies, statements)
    result = safeload.probe(copies.first, strict=True)
    assert (statuses(result), hazards(result)) == (["ok"], ())


@pytest.mark.quick
@fresh
def test_the_hosts_floating_point_mode_is_restored(copies):
    does(copies, FLUSH_TO_ZERO + "fesetround(FE_UPWARD);")
    assert hazards(copies.takes_first()) == ("floating-point",)
    smallest, one = float("5e-324"), float("1")
    assert ((smallest * 2).hex(), one + smallest) == ("0x0.0000000000002p-1022", 1)


@pytest.mark.quick
@pytest.mark.portable
@fresh
def test_a_strict_load_goes_on_to_the_next_copy(copies, monkeypatch):
    does(copies, 'chdir("/");')
    monkeypatch.setenv("SAFELOAD_STRICT", "1")
    assert safeload.probe(copies.first, strict=False).ok
    assert copies.falls_through("rejected").hazards == ("working-directory",)


@pytest.mark.portable
@fresh
def test_every_loading_call_takes_strict(copies):
    does(copies, 'chdir("/");')
    with safeload.Loader(strict=True) as loader:
        for call in (loader.load, loader.load_all, lambda t: safeload.load_all(t, strict=True)):
            with pytest.raises(safeload.LoadError, match="working-directory"):
                call(copies.first)
        assert loader.probe(copies.first, strict=False).ok


@pytest.mark.portable
@fresh
def test_a_hazard_is_logged_once(copies, caplog):
    caplog.set_level(logging.WARNING)
    does(copies, FLUSH_TO_ZERO)
    copies.load(), copies.load(), safeload.load(copies.first)
    assert [(level, facts["hazards"]) for level, facts in records(caplog)] == [
        ("WARNING", ("floating-point",))
    ]


@pytest.mark.portable
def test_a_dependencys_hazard_is_the_candidates(copies):
    copies.build(USES_PART, copies.other("first", "part", PART + on_load('chdir("/");')))
    assert hazards(safeload.probe(copies.first)) == ("working-directory",)


@fresh
@linux
def test_a_host_librarys_hazard_is_not_the_candidates_and_hides_none(copies):
    statements = FLUSH_TO_ZERO + 'alarm(999); signal(SIGPIPE, SIG_DFL); chdir("/");'
    folder = os.getcwd()
    preload(copies.other("host", "other", on_load(statements)))
    os.chdir(folder)
    assert hazards(safeload.probe(copies.second)) == ()
    does(copies, statements)
    assert hazards(safeload.probe(copies.first)) == (
        "floating-point",
        "signals",
        "working-directory",
    )


@fresh
@linux
@pytest.mark.parametrize("scope", ["local", "global"])
def test_binding_to_a_replaced_library_is_a_hazard(copies, scope):
    part = copies.other("host", "part", PART)
    preload(part, scope)
    os.replace(build(copies.root / "new" / part.name, PART), part)
    copies.build(USES_PART, *[part] if scope == "local" else [])
    assert hazards(safeload.probe(copies.first)) == ("replaced-dependency",)
    assert "restart this process" in copies.falls_through("rejected", strict=True).message


@fresh
@linux
def test_a_replaced_c_or_cpp_runtime_is_no_hazard(copies):
    runtime = build(copies.root / "host/libc++.so.1", PART)
    preload(runtime)
    os.replace(build(copies.root / "new" / runtime.name, PART), runtime)
    copies.build(USES_PART, runtime)
    assert hazards(safeload.probe(copies.first)) == ()


@pytest.mark.quick
@pytest.mark.portable
def test_the_command_shows_hazards(copies):
    copies.build(on_load('chdir("/");') + on_exit("abort();"))
    lenient, strict = cli("probe", copies.first), cli("probe", "--strict", copies.first)
    assert (lenient.returncode, strict.returncode) == (0, 1)
    assert "fails-at-exit" in lenient.stdout
    (result,) = as_json("probe", copies.first)
    assert result["attempts"][0]["hazards"] == ["fails-at-exit", "working-directory"]


@pytest.mark.portable
def test_a_crash_is_no_hazard(copies):
    does(copies, 'chdir("/");' + SEGFAULT)
    assert hazards(safeload.probe(copies.first)) == ()


@linux
@pytest.mark.large
@pytest.mark.safeload
@pytest.mark.timeout(1200)
def test_the_system_libraries_have_the_hazards_that_a_plain_load_shows():
    differences, results = [], {path: safeload.probe(path) for path in system_libraries()}
    for path, result in results.items():
        if result.ok:
            plain = command(script("observe_plain_load"), path)
            seen = plain.stdout.rpartition("hazards:")[2].split()
            if plain.returncode:
                seen.append("fails-at-exit")
            if sorted(seen) != sorted(hazards(result)):
                differences.append((path, seen, hazards(result)))
    assert (differences, len(results) > 10) == ([], True)
