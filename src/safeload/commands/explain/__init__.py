"""`safeload explain`: runs a program unguarded, and says what native code did to it.

`watch` collects `evidence` from each Python while the program runs: the `loader_log`, and the
stacks of a process that crashes or hangs. Afterwards, `analysis` gives that evidence to the common
diagnosis, and `text` puts the result into words.
"""

from __future__ import annotations

import math
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...base.results import REPORT_FORMAT
from ...engine import request
from ...guarding.launch import STARTUP_FOLDER, lending_command, startup_environment
from ...steps import EXPLAIN_VARIABLE
from ...system import process
from .. import facts
from . import text
from .analysis import Analysis
from .evidence import Crash, Python

if sys.platform == "win32":
    from .windows import WindowsWatch as SystemWatch
else:
    from .linux import LinuxWatch as SystemWatch

_TIMED_OUT = 124
_NO_CRASHES = ("SIGINT", "SIGTERM", "SIGKILL", "SIGHUP", "SIGPIPE", "SIGQUIT", "SIGALRM", "SIGUSR")
_SEARCH_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "LD_PRELOAD", "GLIBC_TUNABLES")


class CannotStart(Exception):
    """The command cannot be run. The argument is the OSError."""


@dataclass
class Explained:
    """What came of a program."""

    status: int
    ending: str | None  # such as "exited with status 3", unless the status is 0
    pythons: list[Python]
    gap: str | None  # why a stack has no native frames

    def lines(self) -> list[str]:
        """Return the text for people."""
        return list(text.describe(self.pythons, self.ending, self.gap))

    def to_dict(self) -> dict[str, Any]:
        """Return the report. It has no argument of the command, and only `check`'s variables."""
        crashes = [crash for python in self.pythons for crash in python.crashes]
        problems = [crash.problem for crash in crashes if crash.problem]
        problems += [problem for python in self.pythons for problem in python.problems]
        return {
            "format": REPORT_FORMAT,
            "status": self.status,
            "machine": facts.machine_facts(),
            "crashes": [crash.to_dict() for crash in crashes],
            "loads": [
                {"pid": load.pid, "name": load.name, "path": load.path, "by": load.by}
                for python in self.pythons
                for load in python.loads
            ],
            "problems": [problem.to_dict() for problem in dict.fromkeys(problems)],
        }


def explain(words: Sequence[str], timeout: float | None, is_thorough: bool) -> Explained:
    """Run a command to its end or to the timeout. Raises CannotStart.

    The rules of `conflicts` are slow, so a healthy run skips them unless `is_thorough`.
    """
    diagnosis_timeout, variables = request.parse_timeout(None), startup_environment()
    watch = SystemWatch(tempfile.mkdtemp(prefix="safeload-explain-"))
    try:
        variables[EXPLAIN_VARIABLE] = watch.settings(timeout)
        command = _start(words, variables)
        has_ended = watch.wait(command, time.monotonic() + (timeout or math.inf))
        if not has_ended:
            watch.record_hangs()
            watch.end_program(command)
    finally:
        watch.close()

    code = command.returncode
    if not has_ended:
        status, ending = _TIMED_OUT, f"was ended after {timeout:g} s"
    else:
        how = (-code, None) if code < 0 and sys.platform != "win32" else (None, code)
        status, ending = code if how[0] is None else 128 + how[0], process.describe(how)
        # A launcher, such as a shell, may only repeat the ending of its child.
        is_repeated = how[0] in [crash.signal for crash in watch.crashes]
        if (
            process.is_crash(how)
            and not is_repeated
            and not any(name in ending for name in _NO_CRASHES)
        ):
            watch.add_unseen_crash(Crash(command.pid, ending, how[0]))
    applies_rules = is_thorough or status != 0 or bool(watch.crashes)
    pythons = _analysed(watch.pythons, Analysis(status != 0, applies_rules, diagnosis_timeout))
    return Explained(status, ending if status else None, pythons, watch.gap)


def _start(words: Sequence[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    # CreateProcess alone would look beside this Python before it looks on PATH.
    program = shutil.which(words[0]) if sys.platform == "win32" else None
    try:
        return subprocess.Popen([program or words[0], *words[1:]], env=variables, close_fds=False)
    except OSError as error:
        raise CannotStart(error) from None


# Each Python is analysed in its own environment


def _analysed(pythons: Sequence[Python], analysis: Analysis) -> list[Python]:
    groups: dict[object, list[Python]] = {}
    for python in pythons:
        key = _environment_key(python.executable, python.variables) if python.executable else None
        groups.setdefault(key, []).append(python)
    analysed = []
    for key, group in groups.items():
        if key in (None, _environment_key(sys.executable, dict(os.environ))):
            analysed += _analyse_here(group, analysis)
        else:
            analysed += _analyse_there(group, analysis)
    return analysed


def _environment_key(executable: str, variables: dict[str, str]) -> object:
    """`python` and `python3` in one folder are the same Python."""
    own = _without_startup_folder(variables)
    return (
        os.path.dirname(executable),
        os.path.realpath(executable),
        *map(own.get, _SEARCH_VARIABLES),
    )


def _without_startup_folder(variables: dict[str, str]) -> dict[str, str]:
    entries = variables.get("PYTHONPATH", "").split(os.pathsep)
    return variables | {
        "PYTHONPATH": os.pathsep.join(each for each in entries if each != STARTUP_FOLDER)
    }


def _analyse_here(pythons: list[Python], analysis: Analysis) -> list[Python]:
    for python in pythons:
        # Last, so that the program's own modules cannot stand in for those that safeload imports.
        folders = [
            os.path.normpath(os.path.join(python.folder, each)) for each in python.module_path
        ]
        sys.path += [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
        analysis.add_problems(python)
    return pythons


def _analyse_there(pythons: list[Python], analysis: Analysis) -> list[Python]:
    """Lend safeload to another Python. If that fails, the evidence stands without a diagnosis."""
    first = pythons[0]
    variables = {key: value for key, value in os.environ.items() if key not in _SEARCH_VARIABLES}
    variables |= _without_startup_folder(first.variables)
    with suppress(OSError, subprocess.CalledProcessError), tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "evidence")
        with open(path, "wb") as file:
            pickle.dump((pythons, analysis), file)
        command = lending_command(first.executable, ["explain", "--evidence", path])
        working_directory = first.folder if os.path.isdir(first.folder) else None
        subprocess.run(
            command,
            env=variables,
            cwd=working_directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
        )
        with open(path, "rb") as result:
            return list(pickle.load(result))
    return pythons


def analyse_file(path: str) -> None:
    """In a Python that has borrowed safeload, analyse a file of evidence in place."""
    with open(path, "rb") as file:
        pythons = _analyse_here(*pickle.load(file))
    with open(path, "wb") as result:
        pickle.dump(pythons, result)
