"""The second opinion on Linux: repeats a probe in a fork of the host.

The fork makes the opens without running bytecode. A check or an import does need bytecode, and may
then hang if the host has other threads. A fork that hangs gives no opinion.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Sequence

assert sys.platform != "win32"

from ..base.causes import ChildDeath, StepError
from ..base.record import Record
from ..child_probe import Server
from ..parent import Child, Step, StepFailure, was_killed
from ..steps.wire import pack
from ..system.binary import Binary
from ..system.linux import child, native
from ..system.linux.fork import REPORT_SIZE, ForkJob, OpenReport
from . import destructors
from .mirror import MIN_EXIT_SECONDS
from .plan import Open
from .replica import Outcome

# The start of a reply whose value is an OpenReport. The fork writes the report's bytes after it.
_REPLY_HEADER = pack([None, bytes(REPORT_SIZE)])[:-REPORT_SIZE]


class Fork(Record):
    """The opens of a probe, the files that those bring in, and the steps of its checks."""

    opens: Sequence[Open]
    files: Sequence[Binary]
    setups: Sequence[Step]
    checks: Sequence[Step]

    def run(self, timeout: float, is_cancelled: Callable[[], bool]) -> tuple[Outcome | None, bool]:
        """Return the outcome, or None for no opinion, and whether the new destructors crash."""
        outcome, exit_failure = self._run_once(timeout, is_cancelled)
        if exit_failure:
            # A destructor may have left a pid file. The host will meet that, so a new fork must.
            outcome, exit_failure = self._run_once(timeout, is_cancelled)
        if _proves_nothing(outcome.failure):
            return None, False
        # A check, which the host will not run, may have spoilt the exit.
        return outcome, bool(exit_failure and not _proves_nothing(exit_failure) and not self.checks)

    def _run_once(
        self, timeout: float, is_cancelled: Callable[[], bool]
    ) -> tuple[Outcome, ChildDeath | None]:
        """Make one fork. Return its outcome, and how its exit failed if it did."""
        opens = [(os.fsencode(each.path), _flags_of(each)) for each in self.opens]
        job = ForkJob(
            opens, _REPLY_HEADER, destructors.in_order(self.files), _serve if self.checks else None
        )
        child = Child(lambda process: process.start_with(job.create))
        try:
            child.is_cancelled = is_cancelled
            opened, failure = self._receive_opens(child, timeout)
            answers: list[object] = []
            exit_failure = None
            if failure is None and self.checks:
                # The host has the modules that a setup imports, so a setup can follow the opens.
                answers, failure = child.run([*self.setups, *self.checks], timeout)
                if not isinstance(failure, ChildDeath):
                    exit_failure = destructors.exit_sparing_host(child, (), MIN_EXIT_SECONDS)
            elif failure is None:
                exit_failure = child.await_exit(MIN_EXIT_SECONDS)

            values = [*[None] * len(self.setups), *opened, *answers[len(self.setups) :]]
            outcome = Outcome(values, failure, child.take_output(), child.take_events())
            return outcome, None if failure else exit_failure
        finally:
            child.close()

    def _receive_opens(
        self, child: Child, timeout: float
    ) -> tuple[list[object], StepFailure | None]:
        """Return a value for each open that passed, and how the next one failed if it did."""
        values: list[object] = []
        started = time.monotonic()
        for _ in self.opens:
            answer = child.receive(timeout, started)
            if isinstance(answer, ChildDeath):
                return values, answer
            if not isinstance(answer, bytes) or len(answer) != REPORT_SIZE:
                return values, ChildDeath("crashed", "sent nonsense on its channel")
            report = OpenReport.read(answer)
            if not report.handle:
                return values, StepError(os.fsdecode(report.error))
            values.append([report.hazards(), b""])
        return values, None


def _proves_nothing(failure: StepFailure | None) -> bool:
    """Recognise a kill, or a hang, which may be a wait for a thread that only the host has."""
    return was_killed(failure) or (isinstance(failure, ChildDeath) and failure.status == "timeout")


def _flags_of(call: Open) -> int:
    return native.open_flags(call.is_global, call.deepbind) if call.flags is None else call.flags


class _ForkServer(Server):
    """Runs steps in the fork. Python is never finalised there, since its objects are the host's."""

    def _exit(self, libraries: list[tuple[bytes, tuple[int, ...]]] | None) -> None:
        for destructor in child.destructors(libraries or ()):
            destructor()
        self.reply(None, None)
        os._exit(0)


def _serve(requests: int, replies: int) -> None:
    _ForkServer(requests, replies).serve()
