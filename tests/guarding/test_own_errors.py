"""An error of safeload's own never reaches the program, and the program's own errors always do."""

import ctypes
import importlib.util
import os
import signal
import sys
import time

import pytest

import safeload
from support import (
    FAULTS_ON_PURPOSE,
    HANG,
    cli,
    command,
    is_loaded,
    on_load,
    package,
    touch,
    truncate,
)

linux = pytest.mark.linux
fresh = pytest.mark.safeload


def unavailable(*_, **__):
    raise NotImplementedError("not in this sandbox")


@fresh
@linux
@pytest.mark.quick
@pytest.mark.parametrize("function", ["pipe", "getpid", "stat", "getgroups"])
def test_the_guard_warns_once_and_goes_on(copies, monkeypatch, caplog, function):
    libraries = copies.second, copies.build()
    with safeload.guard(), monkeypatch.context() as patches:
        patches.setattr(os, function, unavailable)
        caplog.set_level("WARNING")
        handles = [ctypes.CDLL(str(path)) for path in libraries]
    assert [each.answer() for each in handles] == [42, 42]
    assert len(caplog.records) == (function != "getpid")  # `logging` needs that one too
    assert all("not in this sandbox" in each.getMessage() for each in caplog.records)


@fresh
@linux
def test_load_and_a_strict_guard_have_no_verdict(copies, monkeypatch):
    monkeypatch.setattr(os, "pipe", unavailable)
    with pytest.raises(safeload.ProbeUnavailableError, match="not in this sandbox"):
        safeload.load(copies.second)
    with safeload.guard(strict=True), pytest.raises(safeload.ProbeUnavailableError):
        ctypes.CDLL(str(copies.second))
    assert not is_loaded(copies.second)


@fresh
@linux
def test_an_error_in_the_diagnosis_does_not_let_a_crash_through(copies, monkeypatch):
    from safeload.advice import messages
    from safeload.engine.diagnosis import diagnose

    monkeypatch.setattr(diagnose, "diagnose", unavailable)
    monkeypatch.setattr(messages, "explain_failure", unavailable)
    with safeload.guard(), pytest.raises(safeload.LoadError, match="SIGABRT"):
        ctypes.CDLL(str(copies.build(on_load("abort();"))))


class TooSlow(Exception):
    pass


def give_up(number, frame):
    del number, frame
    raise TooSlow


def give_up_once(*_):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    raise TooSlow


@fresh
@linux
@pytest.mark.parametrize("handler", [give_up, give_up_once])
@pytest.mark.parametrize("load", [ctypes.CDLL, safeload.load])
def test_the_exception_of_a_signal_handler_gets_through(copies, handler, load):
    copies.build(on_load(HANG))
    signal.signal(signal.SIGALRM, handler)
    with safeload.guard(), pytest.raises(TooSlow):
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        load(str(copies.first))
        time.sleep(1)


@pytest.mark.parametrize("name", ["datetime", "resource", "msgpack", "packaging", "struct"])
@pytest.mark.parametrize("is_imported_first", [False, True])
@pytest.mark.portable
def test_a_program_keeps_its_own_module(copies, tmp_path, name, is_imported_first):
    touch(tmp_path / f"app/{name}.py").write_text("print('mine')")
    (tmp_path / "app/app.py").write_text(
        f"import sys; {f'import {name}' * is_imported_first}\n"
        "import safeload\n"
        "print(safeload.load(sys.argv[1], check=lambda library: True).cdll.answer())\n"
        "assert safeload.loaded() and not safeload.probe(sys.argv[1], version='>1').ok\n"
        f"import {name}"
    )
    done = command(tmp_path / "app/app.py", copies.second)
    assert (sorted(done.stdout.split()), done.stderr) == (["42", "mine"], "")


@pytest.mark.parametrize("call", ["safeload.load", "safeload.guard(); ctypes.CDLL"])
@pytest.mark.portable
def test_a_failure_runs_no_module_of_the_programs(copies, tmp_path, call):
    # Python itself imports copyreg by name. A module that this system lacks has nothing to shadow.
    names = sys.stdlib_module_names - {"__future__", "ctypes", "_ctypes", "copyreg"}
    for name in filter(importlib.util.find_spec, names):
        touch(tmp_path / f"app/{name}.py").write_text(f"print('my {name}')")
    (tmp_path / "app/app.py").write_text(
        "import sys; folder = sys.path.pop(0); import ctypes; sys.path.insert(0, folder)\n"
        "import safeload\n"
        "for target in sys.argv[1:]:\n"
        f"    try: {call}(target)\n"
        "    except OSError as error: print(type(error).__name__)\n"
    )
    crashing, damaged = copies.build(on_load("abort();")), truncate(copies.second)
    done = command(tmp_path / "app/app.py", crashing, "cudnm", damaged)
    assert "my " not in done.stdout
    assert done.stdout.split()[::2] == ["LoadError", "LoadError"], done.stderr


@linux
def test_a_python_that_was_built_with_old_kernel_headers_works_fully(copies, site):
    old_python = package("old-headers") / "bin/python"
    lacks = "import os, time; print(hasattr(os, 'O_PATH'), hasattr(time, 'CLOCK_BOOTTIME'))"
    assert command("-c", lacks, program=[old_python]).stdout.split() == ["False", "False"]
    code = """
import ctypes, safeload, ssl, sys
print(safeload.load(sys.argv[1]).cdll.answer(), safeload.import_module("sqlite3").__name__)
try: ctypes.CDLL(sys.argv[2])
except safeload.LoadError as error: print(error.attempts[0].status)
"""
    bad = copies.build(on_load("abort();"))
    done = cli("run", "--strict", old_python, "-c", code, copies.second, bad)
    assert done.stdout.split() == ["42", "sqlite3", "crashed"], done.stderr
    done = cli("check", "--python", old_python, "--import", "ssl")
    assert done.returncode == 0, done.stdout + done.stderr


@linux
def test_a_runtime_that_handles_faults_survives_the_exit(copies):
    code = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).start()"
    assert cli("run", sys.executable, "-c", code, copies.build(FAULTS_ON_PURPOSE)).returncode == 0
