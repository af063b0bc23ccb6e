"""A copy that fails in any process is passed over, with the right status."""

import signal

import pytest

from support import (
    HANG,
    SEGFAULT,
    WINDOWS,
    children,
    failure,
    forbid_call,
    is_loaded,
    leave_mark,
    marks,
    on_load,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux
windows = pytest.mark.windows


@pytest.mark.parametrize(
    ("statements", "allowed"),
    [
        (SEGFAULT, ["crashed"]),
        ("__builtin_trap();", ["crashed"]),
        ("abort();", ["crashed", "exited"] if WINDOWS else ["crashed"]),
        ("_exit(0);", ["exited"]),
        pytest.param("exit(0);", ["exited"], marks=linux),
        pytest.param("raise(SIGKILL);", ["crashed"], marks=linux),
        pytest.param("for (int i = 0; i < 1024; i++) close(i);", ["exited"], marks=linux),
        pytest.param(
            'for (int i = 3; i < 1024; i++) write(i, "junk", 4);', ["crashed"], marks=linux
        ),
        pytest.param("ExitProcess(0);", ["exited"], marks=windows),
        pytest.param('__asm__("movl $7, %ecx; int $0x29");', ["crashed"], marks=windows),
        pytest.param(
            "volatile char room[4096]; room[0] = 1; on_load(); room[1] = 1;",
            ["exited", "crashed"],
            id="stack-overflow",
        ),
    ],
)
def test_a_constructor_that_dies_is_passed_over(copies, statements, allowed):
    copies.build(on_load(statements))
    copies.falls_through(*allowed)


@pytest.mark.quick
@linux
def test_a_crash_keeps_its_signal_and_last_words(copies, caplog):
    copies.build(on_load('printf("out of order"); abort();'))
    attempt = copies.falls_through("crashed")
    assert (attempt.signal, attempt.exit_code, attempt.output) == (
        signal.SIGABRT,
        None,
        "out of order",
    )
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert str(copies.first) in caplog.text


@pytest.mark.quick
def test_an_exit_keeps_its_code(copies):
    copies.build(on_load("_exit(7);"))
    assert copies.falls_through("exited").exit_code == 7


@linux
def test_an_uncaught_cxx_exception_is_a_crash(copies):
    source = "struct T { T() { throw 1; } } t;"
    copies.build(source, language="c++")
    assert "terminate" in copies.falls_through("crashed").output


@pytest.mark.quick
def test_a_hang_times_out_and_leaves_no_child(copies):
    copies.build(on_load("signal(SIGTERM, SIG_IGN);" + HANG))
    copies.falls_through("timeout", timeout=1.5)
    assert not children()


@linux
def test_endless_output_is_a_hang(copies):
    copies.build(on_load('for (;;) puts("still here");'))
    assert len(copies.falls_through("timeout", timeout=1).output) <= 8192


def test_a_crashing_dependency_fails_its_dependent(copies):
    part = copies.other("first", "part", on_load(SEGFAULT))
    copies.build("int answer(void); int (*used)(void) = answer;", part, exports="")
    copies.falls_through("crashed")


@linux
def test_a_fork_of_the_child_cannot_answer_for_it(copies):
    copies.build(on_load("if (fork()) { nap(300); abort(); }"))
    copies.falls_through("crashed")


@pytest.mark.portable
def test_a_failed_candidate_never_runs_in_the_host(copies, tmp_path):
    copies.build(on_load(leave_mark(tmp_path / "runs") + SEGFAULT))
    copies.falls_through("crashed")
    # The second run is the second opinion. There is no bisection, since the load succeeded.
    assert (marks(tmp_path / "runs"), is_loaded(copies.first)) == (2, False)


@pytest.mark.linux
@pytest.mark.safeload
def test_a_crash_stands_although_its_stack_cannot_be_read(copies):
    copies.build(on_load(SEGFAULT))
    forbid_call(copies.root, "ptrace", 16)  # PTRACE_ATTACH
    assert failure(copies.first).attempts[0].status == "crashed"
