"""A machine that is short of processors or of tasks makes no false verdict, and no harm."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

import safeload
from support import (
    HANG,
    children,
    command,
    native_package,
    need,
    on_exit,
    on_load,
    preload,
    statuses,
    wheel,
)

pytestmark = [pytest.mark.linux, pytest.mark.safeload]

WORKS = "clock_t end = clock() + CLOCKS_PER_SEC * {}; while (clock() < end);"
POOL = "#include <pthread.h>\nstatic void *idle(void *unused) { pause(); }" + on_load(
    "pthread_t t; for (int i = 0; i < 64; i++) if (pthread_create(&t, 0, idle, 0)) abort();"
)


@pytest.fixture
def crowded():
    """Confine this process and its children to one processor, beside five programs that spin."""
    if not os.path.exists("/proc/self/schedstat"):
        pytest.skip("this kernel does not count a task's wait for a processor")
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with ExitStack() as stack:
        for _ in range(5):
            spinner = subprocess.Popen(["sh", "-c", "while :; do :; done"], start_new_session=True)
            stack.callback(spinner.wait), stack.callback(spinner.kill)
        yield


def test_the_guard_does_not_count_the_wait_and_load_does(copies, crowded):
    copies.build("#include <time.h>\n" + on_load(WORKS.format(0.4)))
    assert statuses(safeload.probe(copies.first, timeout=1)) == ["timeout"]
    with safeload.guard(timeout=1):
        assert preload(copies.first).answer() == 42


@pytest.mark.parametrize("hang", [HANG, "for (;;);"], ids=["sleeps", "spins"])
def test_a_hang_is_still_found(copies, crowded, hang):
    with safeload.guard(timeout=0.5), pytest.raises(safeload.LoadError, match="hung"):
        preload(copies.build(on_load(hang)))


def test_an_exit_may_take_as_long_as_the_timeout(site):
    wheel(site, "slow", "1.0", native_package(site, "slow", on_exit("nap(5500);")))
    assert safeload.check_environment("slow", strict=True).problems == ()


def test_the_guards_child_gives_way_under_a_limit_on_tasks(copies, tmp_path):
    need(os.getuid() == 0, "root, to become another user")
    user = f"--reuid={50000 + os.getpid() % 10000}", "--regid=54321", "--clear-groups"
    may_read = "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
    limited = "setpriv", *user, *may_read, "prlimit", "--nproc=100", sys.executable
    code = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).answer())"
    words = "-m", "safeload", "run", "--strict", sys.executable, "-c", code, copies.build(POOL)
    done = command(*words, program=limited)
    assert done.stdout == "42\n", done.stderr


def test_with_no_limit_the_child_stays(copies):
    with safeload.guard(strict=True):
        preload(copies.build(POOL))
        assert len(children()) == 1
