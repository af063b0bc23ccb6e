"""Watches processes from outside, through ptrace. It exists on Linux only.

`linux_tracer` passes every signal on, and holds a process that is about to die. `linux_loads` sees
each `dlopen`. `linux_unwinding` reads the stacks of a held process. This file has what they report.

`safeload explain` and the diagnosis of a probe both read a crash in this one way.
"""

from __future__ import annotations

from ..base.record import Record


class NativeCall(Record):
    """A frame of native code. A library that was stripped names only the functions it exports."""

    library: str
    symbol: str | None


class PythonFrame(Record):
    """A call in Python code."""

    file: str
    line: int
    function: str


class ThreadStack(Record):
    """The frames of one thread, innermost first."""

    thread: int
    frames: tuple[NativeCall | PythonFrame, ...]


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


class LoadExplained(Event):
    """The process has asked `dlerror` why a load failed."""

    opening: Opening
    error: str


class ChildCrashed(Event):
    """The process was not traced, but its traced parent has been told that a crash ended it."""

    signal: int


class Snapshot(Event):
    """Where the threads of a process were when it crashed, was stuck, or was asked."""

    time: float
    thread: int  # the one at fault, or else the main thread
    signal: int | None = None  # that is about to end the process
    is_stuck: bool = False  # its parent has sent that signal, or it was SIGKILL
    has_ignored_request: bool = False  # it was asked to end a while ago
    stacks: tuple[ThreadStack, ...] = ()
    gap: str | None = None  # why the stacks lack their native frames
    openings: tuple[Opening, ...] = ()  # that the thread had not finished, innermost last
    unreadable_file: str | None = None  # whose mapping has caused a SIGBUS
    libraries: tuple[str, ...] = ()


class Reaped(Event):
    """A child of the tracer's own has ended."""

    status: int  # as `waitpid` gives it
