"""Keeps the evidence on a program while it runs. `linux` and `windows` each feed it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import filterfalse
from typing import Any

import psutil

from .evidence import Crash, Python

MAX_CRASHES = 100  # the latest are kept
MAX_PYTHONS = 200
MAX_PROCESSES = 10_000  # beyond these, one that has ended is forgotten for each new one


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
        if earlier and earlier.pid == pid and earlier in self.pythons:
            self.pythons.remove(earlier)  # it has called exec, as `safeload run` does
        if len(self.pythons) == MAX_PYTHONS:
            # The first may be a service's master. Old ones with nothing to explain go first.
            older = self.pythons[1 : MAX_PYTHONS // 2]
            self.pythons.remove(min(older, key=lambda each: each.has_something_to_explain))
        python = Python(pid, *report)
        self.pythons.append(python)
        self.add_process(pid, python)
        return python

    def add_process(self, pid: int, python: Python) -> None:
        """Record that a process is a Python, or a fork of one."""
        if len(self.owners) >= MAX_PROCESSES:
            self.owners.pop(next(filterfalse(psutil.pid_exists, self.owners), pid), None)
        self.owners[pid] = python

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
        python.libraries.update(dict.fromkeys(crash.libraries))
        if crash.is_stuck and crash.pid == python.pid:
            in_libraries = [frame for each in crash.other_stacks for frame in each.in_libraries]
            python.libraries_with_threads.update(frame.library for frame in in_libraries)
        self.on_crash(crash, python)
