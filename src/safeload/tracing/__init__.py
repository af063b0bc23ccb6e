"""Watches processes from outside, through ptrace. It exists on Linux only.

`linux_tracer` passes every signal on, and holds a process that is about to die. `linux_loads` sees
each `dlopen`. `linux_unwinding` reads the stacks of a held process. This file has what they report.

`safeload explain` and the diagnosis of a probe both read a crash in this one way.
"""

from __future__ import annotations

from ..base.record import Record
from .stacks import Stack

# Two of the reasons for which a stack has no native frames
NO_PYSTACK = "pystack is not installed"
NO_PYTHON = "that is no Python within reach"


class Opening(Record):
    """A call of `dlopen`."""

    name: str
    flags: int
    caller: str  # the file whose code has made the call
    folder: str  # the working directory at that time


class Event(Record):
    """Something that a process has done."""

    pid: int


class Forked(Event):
    """The process is a new fork."""

    parent: int


class Ended(Event):
    """The process is no longer traced, since it has ended or has become another program."""

    libraries: tuple[str, ...]  # the files that it had loaded by then


class LoadEnded(Event):
    """A `dlopen` has returned."""

    opening: Opening
    path: str | None  # as the loader spells it. None if the load has failed


class Snapshot(Event):
    """Where the threads of a process were when it crashed, was stuck, or was asked.

    Of a process that was not traced, its traced parent hears only the signal.
    """

    time: float
    signal: int | None = None  # that ends the process
    stack: Stack = Stack()  # of the thread at fault, or else of the main thread
    other_stacks: tuple[Stack, ...] = ()
    is_stuck: bool = False  # it was asked, or its parent has sent SIGABRT, or the signal is SIGKILL
    has_ignored_request: bool = False  # it was asked to end a while ago
    gap: str | None = None  # why the stacks lack their native frames
    opening: Opening | None = None  # the innermost that the thread had not finished
    unreadable_file: str | None = None  # whose mapping has caused a SIGBUS
    libraries: tuple[str, ...] = ()


class Reaped(Event):
    """A child of the tracer's own has ended."""

    status: int  # as `waitpid` gives it
