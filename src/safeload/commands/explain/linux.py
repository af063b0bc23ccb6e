"""Watches a program on Linux: turns the supervisor's events into evidence."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from typing import BinaryIO

assert sys.platform != "win32"

from ...engine.diagnosis.stacks import Stack
from ...system import process
from ...tracing import (
    ChildCrashed,
    Ended,
    Event,
    Forked,
    LoadEnded,
    LoadExplained,
    Reaped,
    Snapshot,
)
from ...tracing.linux_tracer import Tracer
from .evidence import Crash, Load, parse_faulthandler
from .linux_start import SignalRelay
from .linux_supervisor import Dumped, Finished, Reported, Spawned, TimedOut
from .watch import Watch

_BY_HEADLINE = {  # as faulthandler words each signal
    b"Segmentation fault": signal.SIGSEGV,
    b"Bus error": signal.SIGBUS,
    b"Illegal instruction": signal.SIGILL,
    b"Floating": signal.SIGFPE,
    b"Aborted": signal.SIGABRT,
}
_NO_PYTHON = "that is no Python within reach"


class LinuxWatch(Watch):
    """Reads the supervisor's events."""

    def __init__(self, spawned: Spawned, events: BinaryIO, relay: SignalRelay) -> None:
        super().__init__()
        self.command, self._supervisor = spawned.pid, spawned.supervisor
        self._events, self._relay = events, relay
        self._traced: set[int] = set()
        self._python_frames: dict[int, Stack] = {}  # from faulthandler, ahead of a snapshot
        self._has_timed_out = False

    def wait(self) -> int | None:
        """Watch until the command ends. Return its code, or None if its time has run out."""
        try:
            while not isinstance(event := pickle.load(self._events), Finished):
                self._take(event)
            status = event.status
            self.lacks_loads |= not event.has_seen_loads
        except (EOFError, pickle.UnpicklingError):
            status = self._wait_without_supervisor()
        finally:
            self._relay.close()
            self.was_interrupted = self._relay.was_asked_to_stop
        if status is None:
            return None
        # A launcher, such as a shell, may only repeat the signal of its child.
        signals = [crash.signal for crash in self.crashes]
        if os.WIFSIGNALED(status) and os.WTERMSIG(status) not in signals:
            self._take(ChildCrashed(self.command, os.WTERMSIG(status)))
        return os.waitstatus_to_exitcode(status)

    def _wait_without_supervisor(self) -> int:
        """Take out the breakpoints of a supervisor that was killed. Its children are now ours."""
        os.waitpid(self._supervisor, 0)  # only then has it let go of them
        statuses: dict[int, int] = {}

        def note_status(event: Event) -> None:
            if isinstance(event, Reaped):
                statuses[event.pid] = event.status

        tracer = Tracer(note_status, None)
        for pid in self._traced:
            with suppress(OSError):
                tracer.attach(pid, watches_loads=False)
                tracer.detach(pid)
        tracer.poll_until(lambda: not tracer.pids)
        self.lacks_loads = True
        if self.command not in statuses:
            with suppress(ChildProcessError):  # the supervisor has reaped it, and lost its status
                return os.waitpid(self.command, 0)[1]
        return statuses.get(self.command, signal.SIGKILL)

    def _take(self, event: Event) -> None:
        pid, python = event.pid, self.owners.get(event.pid)
        match event:
            case Reported():
                self._take_report(event)
            case Forked():
                self._traced.add(pid)
                self.add_fork(pid, event.parent)
            case Ended():
                self._traced.discard(pid)
                if python:
                    python.libraries.update(dict.fromkeys(event.libraries))
            case LoadEnded() if python:
                python.add_load(Load.of(pid, event.opening, event.path))
            case LoadExplained() if python:
                python.explain_load(Load.of(pid, event.opening, None), event.error)
            case Snapshot():
                self._take_snapshot(event)
            case Dumped():
                self._take_dump(event)
            case TimedOut():
                self._has_timed_out = True
            case ChildCrashed() if (
                event.signal in _BY_HEADLINE.values() and not self._has_timed_out
            ):
                gap = python.gap if python else _NO_PYTHON
                self.add_crash(_death(pid, event.signal, time.time(), gap=gap or _NO_PYTHON))

    def _take_report(self, report: Reported) -> None:
        if report.kind == "start":
            self._traced.add(report.pid)
            self.lacks_loads |= not report.is_traced
            python = self.add_python(report.pid, report.value)
            python.gap, python.may_be_run = report.gap, report.is_own_user
        else:
            self.add_uncaught_exception(report.pid, report.value)

    def _take_snapshot(self, snapshot: Snapshot) -> None:
        crash = Crash.of(snapshot)
        if python_frames := self._python_frames.pop(snapshot.pid, None):
            crash.stack = Stack((*crash.stack.frames, *python_frames.frames))
        if self._has_timed_out:
            crash.ending, crash.signal, crash.is_hung = "hangs", None, True
        # Programs kill idle workers all the time. A stuck one is in a library, or ignores requests.
        is_idle = (
            not (crash.stack.native[1:] and crash.library) and not snapshot.has_ignored_request
        )
        if not (snapshot.signal == signal.SIGKILL and is_idle):
            self.add_crash(crash)

    def _take_dump(self, dump: Dumped) -> None:
        headline, _, frames = dump.text.partition(b"\n")
        stack, python = parse_faulthandler(frames), self.owners.get(dump.pid)
        if dump.is_traced:
            self._python_frames[dump.pid] = stack
            return
        gap = python.gap if python else next((each.gap for each in self.pythons if each.gap), None)
        if self._has_timed_out:
            self.add_crash(Crash(dump.pid, "hangs", None, dump.time, stack, is_hung=True, gap=gap))
            return
        for words, number in _BY_HEADLINE.items():
            if words in headline:
                self.add_crash(_death(dump.pid, number, dump.time, stack, gap))


def _death(
    pid: int, number: int, when: float, stack: Stack | None = None, gap: str | None = None
) -> Crash:
    return Crash(pid, process.describe((number, None)), number, when, stack or Stack(), gap=gap)
