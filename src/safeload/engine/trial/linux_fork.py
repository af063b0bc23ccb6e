"""The second opinion on Linux: makes a plan's opens in a fork of the host.

The fork has the host's real state, so it does as little as it can. It runs no check and no import.
It is watched, unless a constructor needs to reach outside. Only then may a destructor do so too.
"""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

from ...base.causes import ChildDeath, StepError
from ...parent import Child, Outcome, StepFailure, Waiting, was_killed
from ...steps import Reply, Step, pack
from ...steps.opening import Opened
from ...system.linux.fork import ForkJob
from ..children.mirror import MIN_EXIT_SECONDS, Mirror
from ..children.probe_child import destructors_of
from ..children.replay import may_be_stopped
from ..host import Host
from ..planning import planner
from ..planning.plan import Plan
from ..state import state
from ..verdict import Verdict
from . import outcomes
from .policy import BRIEF_SECONDS


def try_in_fork(plan: Plan, host: Host, timeout: float, mirror: Mirror) -> Verdict | None:
    """Return a fork's verdict on a plan's opens, or None if the fork hangs or is killed."""
    plan = plan._replace(checks=(), setups=())
    forks = _Forks(plan, host, timeout, mirror.waiting)
    is_watched = mirror.can_watch
    outcome, exit_failure = forks.run(is_watched)
    if is_watched and may_be_stopped(outcome.failure):
        is_watched = False
        outcome, exit_failure = forks.run(is_watched)
    if _proves_nothing(outcome.failure):
        return None

    verdict = outcomes.verdict_on(outcome, plan, host)
    if not verdict.passed:
        return verdict
    is_stopped = is_watched and may_be_stopped(exit_failure)
    if exit_failure and not _proves_nothing(exit_failure) and not is_stopped:
        verdict = verdict._replace(hazards=("fails-at-exit", *verdict.hazards))
    return verdict.with_trial(added=tuple([binary.path for binary in reversed(forks.files)]))


class _Forks:
    """Makes the forks for one plan."""

    def __init__(self, plan: Plan, host: Host, timeout: float, waiting: Waiting) -> None:
        self._candidate, self._timeout, self._waiting = plan.candidate, timeout, waiting
        self.files = planner.files_of(plan, host)
        self._opens = [call for each in (*host.plans, plan) for call in each.opens]
        if plan.is_foreign and os.path.isabs(plan.candidate.path):
            # A bare name would be looked for in the folders of another caller than ctypes.
            self._opens[-1] = self._opens[-1]._replace(name=os.fsencode(plan.candidate.path))
        earlier_files = [binary for each in host.plans for binary in each.files]
        self._destructors = destructors_of([*earlier_files, *self.files])

    def run(self, is_watched: bool) -> tuple[Outcome, ChildDeath | None]:
        """Return a fork's outcome, and how its exit failed if it did.

        A fork may have copied a lock of malloc's that another thread held, and then hangs by
        chance. So the first fork has only a short time, and a second follows if the first hangs.
        """
        outcome, exit_failure = self._run_once(is_watched, min(self._timeout, BRIEF_SECONDS))
        if _proves_nothing(outcome.failure):
            return self._run_once(is_watched, self._timeout)
        return outcome, exit_failure

    def _run_once(self, is_watched: bool, seconds: float) -> tuple[Outcome, ChildDeath | None]:
        calls = [(call.name, call.flags) for call in self._opens]
        with ForkJob(calls, pack(Reply()), self._destructors, is_watched) as job:
            child = Child(lambda process: process.start_with(job.create))
            try:
                child.waiting = self._waiting
                outcome = self._receive_opens(child, job, seconds)
                exit_failure = None if outcome.failure else child.await_exit(MIN_EXIT_SECONDS)
            finally:
                child.close()
        if not is_watched and (exit_failure or isinstance(outcome.failure, ChildDeath)):
            state.died_unconfined.add(self._candidate.path)
        return outcome, exit_failure

    def _receive_opens(self, child: Child, job: ForkJob, seconds: float) -> Outcome:
        """Read the fork's report on each open, in the form of a spawned child's replies."""
        replies: list[tuple[Step, Reply]] = []
        deadline = child.deadline(seconds)
        for call, report in zip(self._opens, job.reports, strict=True):
            answer = child.receive(Reply, deadline)
            if not isinstance(answer, Reply):
                return Outcome(replies, call, answer, child.output)
            if not report.handle:
                return Outcome(replies, call, StepError(os.fsdecode(report.error)), child.output)
            replies.append((call, Opened(effects=tuple(report.hazards()))))
        return Outcome(replies, output=child.output)


def _proves_nothing(failure: StepFailure | None) -> bool:
    """Recognise a kill, or a hang, which may be a wait for a thread that only the host has."""
    return was_killed(failure) or (isinstance(failure, ChildDeath) and failure.status == "timeout")
