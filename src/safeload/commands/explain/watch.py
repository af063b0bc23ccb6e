"""Collects the evidence that a program's Pythons leave in a folder, while the program runs.

`guarding/startup/_safeload_explain.py` lists the files. `linux` and `windows` add what differs.
"""

from __future__ import annotations

import marshal
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress

import psutil

from ...base import files
from ...engine.stacks import PythonFrame, Stack
from ...steps import EXPLAIN_VARIABLE
from ...system import process
from .evidence import Crash, Python

MAX_CRASHES = 100
_FAULTHANDLER_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*?)\r?$', re.MULTILINE)


class Watch:
    """Watches the processes of one program."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.pythons: list[Python] = []
        self.gap: str | None = None  # why a stack has no native frames
        self._live: dict[int, Python] = {}  # by the id of the Python's process, and of each fork
        self._owners: dict[int, Python] = {}  # the same, also for the processes that have ended

    @property
    def crashes(self) -> list[Crash]:
        """Every crash and hang so far."""
        return [crash for python in self.pythons for crash in python.crashes]

    def settings(self, timeout: float | None) -> str:
        """Return the value of the variable that tells each Python where and how to report."""
        raise NotImplementedError

    def wait(self, command: subprocess.Popen[bytes], deadline: float) -> bool:
        """Watch until the command ends. Return False if the deadline comes first."""
        raise NotImplementedError

    def record_hangs(self) -> None:
        """Record where each Python is now."""
        raise NotImplementedError

    def close(self) -> None:
        """Take in the last evidence, and see to it that the folder is removed."""
        raise NotImplementedError

    def add_unseen_crash(self, crash: Crash) -> None:
        """Record a process that has died of a crash, unless it was seen frozen."""
        crashes = self.crashes
        if len(crashes) >= MAX_CRASHES or crash.pid in [each.pid for each in crashes]:
            return
        python = self._owners.get(crash.pid)
        if python is None:
            python = Python(crash.pid)
            self.pythons.append(python)
        python.crashes.append(crash)
        own_handler = "the process has handled the signal itself"
        self.gap = self.gap or (
            own_handler if python.executable else "that is no Python within reach"
        )

    def end_program(self, command: subprocess.Popen[bytes]) -> None:
        """Kill the command, and all that it has started."""
        processes = []
        for each in psutil.process_iter():  # an orphan is no descendant, but has the variable
            with suppress(psutil.Error, OSError):
                if each.environ().get(EXPLAIN_VARIABLE, "").startswith(f"{self.folder},"):
                    processes.append(each)
        for pid in (command.pid, *self._running_pids()):
            with suppress(psutil.Error):
                processes += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        for each in processes:
            with suppress(psutil.Error):
                each.kill()
        command.wait()

    def _running_pids(self) -> list[int]:
        """List the ids that still belong to the program's Pythons."""
        raise NotImplementedError

    def _read_events(self) -> None:
        for pid, kind, value in self._new_events():
            if kind == "start":
                self._add_python(Python(pid, *marshal.loads(value)))
            elif kind == "fork":
                self._add_fork(pid, marshal.loads(value))
            elif kind == "died":
                number = marshal.loads(value)
                self.add_unseen_crash(Crash(pid, process.describe((number, None)), number))
            elif kind == "error" and (python := self._live.get(pid)):
                python.importing, python.imported, python.module_path = marshal.loads(value)

    def _new_events(self) -> Iterator[tuple[int, str, bytes]]:
        """Yield each event once: the starts, then the forks, then the endings."""
        names = [name.partition(".") for name in files.listing(self.folder)]
        for kind in ("start", "fork", "error", "died"):
            for pid in sorted(int(pid) for pid, _, ending in names if ending == kind):
                path = os.path.join(self.folder, f"{pid}.{kind}")
                value = files.contents(path)
                with suppress(OSError):
                    os.remove(path)
                if value:
                    yield pid, kind, value

    def _add_python(self, python: Python) -> None:
        self.pythons.append(python)
        self._live[python.pid] = self._owners[python.pid] = python

    def _add_fork(self, pid: int, first_pid: int) -> None:
        if first_pid in self._owners:
            self._live[pid] = self._owners[pid] = self._owners[first_pid]
        else:
            self._add_python(Python(pid))


def parse_faulthandler(output: bytes) -> Stack:
    """Read the frames of one thread from faulthandler's output."""
    rows = _FAULTHANDLER_FRAME.findall(output.decode(errors="replace"))
    return Stack(tuple([PythonFrame(file, int(line), function) for file, line, function in rows]))
