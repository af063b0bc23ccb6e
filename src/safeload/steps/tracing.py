"""The steps that show where a probe crashes or hangs. They do nothing on Windows."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

from ..system import child
from ..tracing import Event, Snapshot
from ..tracing.stacks import Stack
from . import Reply, Step

if TYPE_CHECKING:
    from .session import Session


class AllowTracing(Step):
    """Let another child of the host's trace this one."""

    def perform(self, session: Session) -> Reply:
        if sys.platform != "win32":
            child.allow_tracing()
        return Reply()


class Stacks(Reply):
    """The stack of the thread that has crashed, or else of every thread."""

    threads: tuple[Stack, ...] = ()


class TraceProbe(Step):
    """Trace another child, and send an empty reply once it may go on.

    Then wait until that child crashes or ends, or for `seconds`, and reply with its stacks.
    """

    pid: int
    seconds: float
    pystack: str  # the folder in which the host has that package

    reply_type = Stacks

    def perform(self, session: Session) -> Reply:
        if sys.platform == "win32":
            return Stacks()
        else:  # noqa: RET505  # so that a type checker for Windows skips it
            from ..tracing.linux_tracer import Tracer

            events: list[Event] = []
            tracer = Tracer(events.append, self.pystack)
            tracer.attach(self.pid, watches_loads=False)
            session.send(Reply())

            def snapshots() -> list[Snapshot]:
                return [
                    each for each in events if isinstance(each, Snapshot) and each.pid == self.pid
                ]

            deadline = time.monotonic() + self.seconds
            tracer.poll_until(
                lambda: bool(snapshots()) or not tracer.pids or time.monotonic() > deadline
            )
            if not snapshots():
                tracer.ask(self.pid)
                tracer.poll_until(lambda: not tracer.is_busy)
            for found in snapshots():
                others = found.other_stacks if found.signal is None else ()
                return Stacks(threads=(found.stack, *others))
            return Stacks()
