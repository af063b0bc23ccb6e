"""Keeps the evidence on a program while it runs. `linux` and `windows` each feed it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from .evidence import Crash, Python

MAX_CRASHES = 100  # the latest are kept
_MAX_QUIET_PYTHONS = 200  # whose loads are kept, although they have nothing to explain


class Watch:
    """Watches the processes of one program. `on_crash` is called as each crash is seen."""

    command: int  # the id of the command's process

    def __init__(self) -> None:
        self.on_crash: Callable[[Crash, Python], None] = lambda crash, python: None
        self.pythons: list[Python] = []
        self.owners: dict[int, Python] = {}  # by the id of the Python's process, and of each fork
        self.crashes: deque[Crash] = deque(maxlen=MAX_CRASHES)
        self.lacks_loads = False  # some Python's loads could not be seen
        self.was_interrupted = False  # `explain` itself was asked to stop

    def wait(self) -> int | None:
        """Watch until the command ends. Return its code, or None if its time has run out."""
        raise NotImplementedError

    def add_python(self, pid: int, report: Any) -> Python:
        """Record the report of a Python's start."""
        earlier = self.owners.get(pid)
        if earlier and earlier.pid == pid and earlier in self.pythons[-_MAX_QUIET_PYTHONS:]:
            self.pythons.remove(earlier)  # it has called exec, as `safeload run` does
        python = self.owners[pid] = Python(pid, *report)
        python.keeps_successes = len(self.pythons) < _MAX_QUIET_PYTHONS
        self.pythons.append(python)
        return python

    def add_fork(self, pid: int, parent: int) -> None:
        """Record a fork, which belongs to its parent's Python."""
        if parent in self.owners:
            self.owners[pid] = self.owners[parent]

    def add_uncaught_exception(self, pid: int, report: Any) -> None:
        """Record the report of an uncaught exception."""
        if python := self.owners.get(pid):
            python.importing, python.imported, python.module_path, *about_it = report
            python.looks_native, python.absent_module = about_it

    def add_crash(self, crash: Crash) -> None:
        """Record a crash or a hang. A bare signal adds nothing to a crash that is known."""
        if not crash.stack.frames and any(crash.pid == each.pid for each in self.crashes):
            return
        self.crashes.append(crash)
        python = self.owners.get(crash.pid) or Python(crash.pid)
        if crash.pid == python.pid:
            in_libraries = [frame for each in crash.other_threads for frame in each.in_libraries]
            python.libraries_with_threads.update(frame.library for frame in in_libraries)
        self.on_crash(crash, python)
