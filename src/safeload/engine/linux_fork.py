"""The second opinion on Linux: carries out a plan in a fork of the host.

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
from ..child_probe import Server
from ..parent import Child, Outcome, StepFailure, was_killed
from ..steps import Reply, Step, pack
from ..steps.opening import Open, Opened
from ..system.binary import Binary
from ..system.linux.fork import REPORT_SIZE, ForkJob, OpenReport
from . import outcomes, planner
from .host import Host
from .mirror import MIN_EXIT_SECONDS, destructors_of, exit_sparing_host
from .plan import Plan
from .verdict import Verdict


class ForkOpened(Reply):
    """The fork's reply to an open."""

    report: bytes = b""  # an OpenReport


# The start of that reply. The fork writes the report's bytes after it.
_REPLY_HEADER = pack(ForkOpened(report=bytes(REPORT_SIZE)))[:-REPORT_SIZE]


def try_in_fork(
    plan: Plan, host: Host, timeout: float, is_cancelled: Callable[[], bool]
) -> Verdict | None:
    """Return a fork's verdict on a plan, or None if the fork hangs or is killed."""
    files = planner.files_of(plan, host)
    opens = [call for each in (*host.plans, plan) for call in each.opens]
    if plan.is_foreign and os.path.isabs(plan.candidate.path):
        # A bare name would be looked for in the folders of another caller than ctypes.
        opens[-1] = opens[-1]._replace(name=os.fsencode(plan.candidate.path))
    new_files = [*[binary for each in host.plans for binary in each.files], *files]
    # The host has the modules that a setup imports, so here a setup can follow the opens.
    checks = [*plan.setups, *plan.checks]

    outcome, exit_failure = _run(opens, checks, new_files, timeout, is_cancelled)
    if exit_failure:
        # A destructor may have left a pid file. The host will meet that, so a new fork must.
        outcome, exit_failure = _run(opens, checks, new_files, timeout, is_cancelled)
    if _proves_nothing(outcome.failure):
        return None

    verdict = outcomes.verdict_on(outcome, plan, host)
    if not verdict.passed:
        return verdict
    # A check, which the host will not run, may have caused a failure of the exit.
    if exit_failure and not _proves_nothing(exit_failure) and not checks:
        verdict = verdict._replace(hazards=("fails-at-exit", *verdict.hazards))
    return verdict._replace(added=tuple([binary.path for binary in reversed(files)]))


def _run(
    opens: Sequence[Open],
    checks: Sequence[Step],
    new_files: Sequence[Binary],
    timeout: float,
    is_cancelled: Callable[[], bool],
) -> tuple[Outcome, ChildDeath | None]:
    """Make one fork. Return its outcome, and how its exit failed if it did."""
    calls = [(call.name, call.flags) for call in opens]
    job = ForkJob(calls, _REPLY_HEADER, destructors_of(new_files), _serve if checks else None)
    child = Child(lambda process: process.start_with(job.create))
    try:
        child.is_cancelled = is_cancelled
        opened = _receive_opens(child, opens, timeout)
        if opened.failure:
            return opened, None
        if not checks:
            return opened, child.await_exit(MIN_EXIT_SECONDS)
        checked = child.run(checks, timeout)
        outcome = checked._replace(
            replies=[*opened.replies, *checked.replies], output=opened.output + checked.output
        )
        if isinstance(checked.failure, ChildDeath):
            return outcome, None
        exit_failure = exit_sparing_host(child, (), MIN_EXIT_SECONDS)
        return outcome, None if checked.failure else exit_failure
    finally:
        child.close()


def _receive_opens(child: Child, opens: Sequence[Open], timeout: float) -> Outcome:
    """Read the fork's report on each open, in the form of a spawned child's replies."""
    replies: list[tuple[Step, Reply]] = []
    started = time.monotonic()
    for call in opens:
        answer = child.receive(ForkOpened, timeout, started)
        failure: StepFailure = ChildDeath("crashed", "sent nonsense on its channel")
        if isinstance(answer, ChildDeath):
            failure = answer
        elif isinstance(answer, ForkOpened) and len(answer.report) == REPORT_SIZE:
            report = OpenReport.read(answer.report)
            if report.handle:
                replies.append((call, Opened(effects=tuple(report.hazards()))))
                continue
            failure = StepError(os.fsdecode(report.error))
        return Outcome(replies, call, failure, child.output)
    return Outcome(replies, output=child.output)


def _proves_nothing(failure: StepFailure | None) -> bool:
    """Recognise a kill, or a hang, which may be a wait for a thread that only the host has."""
    return was_killed(failure) or (isinstance(failure, ChildDeath) and failure.status == "timeout")


def _serve(requests: int, replies: int) -> None:
    Server(requests, replies, is_fork=True).serve()
