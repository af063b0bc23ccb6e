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

from ...tracing import Ended, Event, Forked, LoadEnded, Reaped, Snapshot
from ...tracing.linux_tracer import FAULTS, Tracer
from .evidence import Crash, Load
from .linux_start import SignalRelay
from .linux_supervisor import Finished, Reported, Spawned
from .watch import Watch


class LinuxWatch(Watch):
    """Reads the supervisor's events."""

    def __init__(self, spawned: Spawned, events: BinaryIO, relay: SignalRelay) -> None:
        super().__init__()
        self.command, self._supervisor = spawned.pid, spawned.supervisor
        self._events, self._relay = events, relay
        self._traced: set[int] = set()

    def wait(self) -> int | None:
        """Watch until the command ends. Return its code, or None if its time has run out."""
        try:
            while not isinstance(event := pickle.load(self._events), Finished):
                self._take(event)
        except (EOFError, pickle.UnpicklingError):
            status = self._wait_without_supervisor()
            event = Finished(self.command, status, False, "the tracer has been killed")
        finally:
            self._relay.close()
            self.was_interrupted = self._relay.was_asked_to_stop
        self.lacks_loads = not event.has_seen_loads
        if event.status is None:
            return None
        code = os.waitstatus_to_exitcode(event.status)
        # A launcher, such as a shell, may only repeat the signal of its child.
        if -code in FAULTS and -code not in [crash.signal for crash in self.crashes]:
            self._take(Snapshot(self.command, time.time(), -code, gap=event.gap))
        return code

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
        if self.command not in statuses:
            with suppress(ChildProcessError):  # the supervisor has reaped it, and lost its status
                return os.waitpid(self.command, 0)[1]
        return statuses.get(self.command, signal.SIGKILL)

    def _take(self, event: Event) -> None:
        pid, python = event.pid, self.owners.get(event.pid)
        if isinstance(event, Reported | Forked):
            self._traced.add(pid)
        elif isinstance(event, Ended):
            self._traced.discard(pid)
        match event:
            case Reported(kind="start"):
                self.add_python(pid, event.value).may_be_run = event.is_own_user
            case Reported():
                self.add_uncaught_exception(pid, event.value)
            case Forked() if event.parent in self.owners:
                self.add_process(pid, self.owners[event.parent])
            case Ended() if python:
                python.libraries.update(dict.fromkeys(event.libraries))
            case LoadEnded() if python:
                python.add_load(Load.of(pid, event.opening, event.path))
            case Snapshot() if not _is_killed_while_idle(crash := Crash.of(event)):
                self.add_crash(crash)


def _is_killed_while_idle(crash: Crash) -> bool:
    """Programs kill idle workers all the time. A stuck one is in a library, or ignores requests."""
    is_in_a_library = crash.stack.native[1:] and crash.library
    return crash.signal == signal.SIGKILL and not (is_in_a_library or crash.has_ignored_request)
