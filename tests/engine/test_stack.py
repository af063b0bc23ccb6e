"""A constructor has as much stack in the child as it will have in the host."""

import sys

import pytest

from support import on_load, python

pytestmark = pytest.mark.linux

USES_3_MB = on_load(
    "volatile char b[3 << 20]; for (int i = sizeof b - 1; i > 0; i -= 512) b[i] = 1;"
)


@pytest.mark.parametrize("limit", ["unlimited", "8192"])
def test_aload_has_the_main_threads_stack(copies, limit):
    code = """
        import asyncio, threading
        threading.stack_size(1 << 20)
        print(asyncio.run(safeload.aload(sys.argv[1])).cdll.answer(), threading.stack_size())
    """
    program = ["sh", "-c", f'ulimit -s {limit}; exec "$@"', "-", sys.executable]
    assert python(code, copies.build(USES_3_MB), program=program) == f"42 {1 << 20}"


def test_a_huge_limit_on_the_stack_stops_no_load(copies):
    program = ["sh", "-c", 'ulimit -s 1000000000; exec "$@"', "-", sys.executable]
    assert (
        python("print(safeload.load(sys.argv[1]).cdll.answer())", copies.second, program=program)
        == "42"
    )


@pytest.mark.quick
def test_a_thread_with_a_small_stack_gets_a_verdict_for_that_stack(copies):
    copies.build(USES_3_MB)
    code = """
        import ctypes, threading, concurrent.futures
        ctypes.CDLL(sys.argv.pop())  # whose replay grows the child's stack
        threading.stack_size(1 << 20)
        pool = concurrent.futures.ThreadPoolExecutor()
        library = pool.submit(safeload.load, "widget", search=sys.argv[1:]).result()
        print([attempt.status for attempt in library.attempts])
    """
    assert (
        python(code, *copies.search, copies.other("host", "deep", USES_3_MB)) == "['crashed', 'ok']"
    )


def test_the_threads_that_probe_in_parallel_have_the_main_threads_stack():
    code = """
        import threading
        from safeload.commands.probes import run_all
        from safeload.system import native
        threading.stack_size(128 << 10)  # musl's default
        print(run_all(lambda *_: native.thread_stack_size(), [1, 2], len, ""))
    """
    assert python(code) == "[None, None]"
