"""Real processes: new hosts, the command, and this process's children."""

import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

import safeload
from safeload.system import process as system_process

from .machine import WINDOWS

_CONSOLE_HOSTS = psutil.Process().children() if WINDOWS else []


def children():
    return [child for child in psutil.Process().children() if child not in _CONSOLE_HOSTS]


def forbid_children(monkeypatch):
    """From here on, whatever needs a child raises ProbeUnavailableError."""
    monkeypatch.setenv("SAFELOAD_PYTHON", os.path.abspath("/no/such/python"))


def spawns(monkeypatch):
    """A list that gets the command of each child that is spawned from here on."""
    commands, start = [], system_process.Process.start

    def note_and_start(process, command, environment):
        commands.append(command)
        start(process, command, environment)

    monkeypatch.setattr(system_process.Process, "start", note_and_start)
    return commands


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


def is_gone(process):
    try:
        return not process.is_running() or (
            not WINDOWS and process.status() == psutil.STATUS_ZOMBIE
        )
    except psutil.NoSuchProcess:
        return True


def _environment(changes):
    return (
        os.environ
        | {"PYTHONUTF8": "1", "COLUMNS": ""}
        | {key: str(value) for key, value in changes.items()}
    )


def command(*arguments, env=None, cwd=None, program=(sys.executable,)):
    return subprocess.run(
        [*map(str, program), *map(str, arguments)],
        env=_environment(env or {}),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        timeout=170,
        check=False,
    )


def script(name):
    """One of the programs in `scripts/`, which `python` and `start_host` take in place of code."""
    return Path(__file__).parent / "scripts" / f"{name}.py"


def python(code, *arguments, **options):
    """What a new host prints. For tests that decide how the host starts."""
    program = (
        [code]
        if isinstance(code, Path)
        else ["-c", f"import os, sys, safeload\n{textwrap.dedent(code)}"]
    )
    done = command(*program, *arguments, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def start_host(code, *arguments, env=None):
    """A process that runs `code`, prints an empty line, and waits for its stdin to close."""
    code = code.read_text() if isinstance(code, Path) else f"import ctypes, os\n{code}"
    code = f"import sys\n{code}\nprint(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = _environment(env or {})
    # In a venv on Windows, the process id would otherwise be a launcher's.
    words = [system_process.direct_interpreter(environment), "-c", code, *map(str, arguments)]
    return subprocess.Popen(words, env=environment, **pipes)


def cli(*arguments, **options):
    return command("-m", "safeload", *arguments, **options)


def as_json(*arguments, status=0, **options):
    done = cli(*arguments, "--json", **options)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def conflicts_of(*libraries, then="", env=None):
    """As seen from outside a process that has nothing of safeload's."""
    code = f"for path in sys.argv[1:]: ctypes.CDLL(path)\n{then}"
    with start_host(code, *libraries, env=env) as host:
        assert host.stdout.readline()
        found = safeload.conflicts(host.pid)
        status = cli("conflicts", "--pid", host.pid).returncode
    assert status == any(conflict.severity == "error" for conflict in found)
    return found


def system_libraries():
    listing = command("-p", program=["/sbin/ldconfig"]).stdout.splitlines()
    return sorted({os.path.realpath(line.split(" => ")[1]) for line in listing if " => " in line})
