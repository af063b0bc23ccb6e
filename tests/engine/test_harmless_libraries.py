"""Odd behaviour that does not harm the host is no reason to refuse a library."""

import psutil
import pytest

import safeload
from support import HANG, c_string, is_gone, on_exit, on_load, wait_until

linux = pytest.mark.linux


@pytest.mark.portable
def test_hang_at_unload_is_no_fault(copies):
    copies.build(on_exit(HANG))
    result = safeload.probe(copies.first, timeout=2)
    assert (result.ok, result.attempts[0].hazards) == (True, ("fails-at-exit",))


@pytest.mark.quick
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


@pytest.mark.quick
@linux
def test_a_helper_process_is_killed_and_not_waited_for(copies, tmp_path):
    record = f'FILE *f = fopen({c_string(tmp_path / "pid")}, "w"); fprintf(f, "%d", p); fclose(f);'
    copies.build(on_load(f"int p = fork(); if (!p) {{ {HANG} }} {record}"))
    assert safeload.probe(copies.first, timeout=float("inf")).ok
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))
