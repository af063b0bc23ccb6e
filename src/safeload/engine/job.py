"""A plan and its checks. Runs them in a spawned child or in a fork, and reads the outcome."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..base import paths
from ..base.causes import CheckFailed, ChildDeath, UnreplayableLibrary, Unusable
from ..base.errors import ProbeUnavailableError
from ..base.record import Record
from ..parent import Step, StepFailure
from ..system import headers
from ..system.binary import Binary
from . import traces
from .dependencies import LoaderChoice
from .gaps import Gaps
from .host import HostSnapshot
from .mirror import Mirror
from .plan import Open, Plan, with_dependencies
from .replica import Outcome
from .verdict import Verdict


class Check(Record):
    """A step for the child to run once the plan's files are open."""

    name: str  # for messages
    step: Step
    setup: Step | None = None  # runs before the plan


class Job(Record):
    """Everything that one probe needs."""

    mirror: Mirror
    snapshot: HostSnapshot
    plan: Plan
    checks: Sequence[Check]
    timeout: float
    first_steps: Sequence[Step] = ()
    # Reads the answers of the checks, given what the process that ran them lacked.
    interpret: Callable[[Verdict, Gaps], Verdict] | None = None

    def in_spawned_child(self, mode: str) -> Verdict | None:
        """Try the plan in the mirror. Return None if it can be tried only in the mode FREE."""
        steps = [*self._setups, *[call.step for call in self._opens], *self._check_steps]
        outcome = self.mirror.run(self.snapshot, steps, self.timeout, mode)
        if outcome is None:
            return None
        return self._interpreted(self._weigh_gaps(self._verdict_on(outcome)), self.mirror.gaps)

    def in_fork(self, seconds: float) -> Verdict | None:
        """Try the plan in a fork of the host. Return None if that cannot be made, or hangs."""
        if sys.platform == "win32":
            return None
        from . import linux_fork

        opens, files = self._opens, self.planned_files()
        if self.plan.opens and os.path.isabs(self.plan.candidate.path):
            # A bare name would be looked for in the folders of another caller than ctypes.
            opens[-1] = opens[-1]._replace(path=self.plan.candidate.path)
        earlier_files = [binary for plan in self.snapshot.plans for binary in plan.files]
        fork = linux_fork.Fork(opens, [*earlier_files, *files], self._setups, self._check_steps)
        outcome, fails_at_exit = fork.run(seconds, self.mirror.is_cancelled)
        if outcome is None:
            return None
        verdict = self._verdict_on(outcome)
        if verdict.passed:
            hazards = ("fails-at-exit", *verdict.hazards) if fails_at_exit else verdict.hazards
            added = tuple([binary.path for binary in reversed(files)])
            verdict = verdict._replace(added=added, hazards=hazards)
        return self._interpreted(verdict, Gaps())

    def _interpreted(self, verdict: Verdict, gaps: Gaps) -> Verdict:
        return self.interpret(verdict, gaps) if self.interpret else verdict

    @property
    def _setups(self) -> list[Step]:
        return [*self.first_steps, *[check.setup for check in self.checks if check.setup]]

    @property
    def _opens(self) -> list[Open]:
        return [call for plan in (*self.snapshot.plans, self.plan) for call in plan.opens]

    @property
    def _check_steps(self) -> list[Step]:
        return [check.step for check in self.checks]

    def _verdict_on(self, outcome: Outcome) -> Verdict:
        """Read the outcome of the setups, the opens and the checks, in that order."""
        plan, failure, values = self.plan, outcome.failure, outcome.values
        first_open, failed_step = len(self._setups), len(values)
        first_check = first_open + len(self._opens)
        if failure is None:
            own_values = values[first_check - len(plan.opens) : first_check]
            verdict = _pass(plan, own_values, answers=values[first_check:])
        elif failed_step < first_open:
            reason = failure.fate if isinstance(failure, ChildDeath) else failure.text
            raise ProbeUnavailableError(f"the child could not take in the check: {reason}")
        elif failed_step < first_check:
            path = self._opens[failed_step - first_open].path
            verdict = _failed_open(failure, path, plan, self.snapshot)
        else:
            verdict = failed_check(failure, self.checks[failed_step - first_check], plan)
        return verdict._replace(output=outcome.output, events=outcome.events)

    def _weigh_gaps(self, verdict: Verdict) -> Verdict:
        """Correct a verdict on a plan that relies on something in which the child differed."""
        gaps = self.mirror.gaps
        if not gaps.has_any:
            return verdict
        files = self.files_of(verdict)
        lacking = gaps.lacking_for(self.plan.candidate.path, files)
        if lacking:  # then the child's result says nothing about the host
            return Verdict(self.plan.candidate, UnreplayableLibrary(), lacking)
        if verdict.passed and gaps.has_replaced_dependency(files):
            self.mirror.retire_child()  # the next replay counts these files as dependents too
            return verdict._replace(hazards=(*verdict.hazards, "replaced-dependency"))
        return verdict

    def files_of(self, verdict: Verdict) -> Sequence[Binary]:
        """List the files that the plan brings in. After a pass, the child has named them."""
        if verdict.passed and not self.plan.files:
            return list(filter(None, map(headers.try_read, map(paths.absolute, verdict.added))))
        return self.planned_files()

    def planned_files(self) -> Sequence[Binary]:
        """List the plan's files. The plan for another program's call has only that call."""
        if self.plan.opens and self.plan.opens[-1].flags is not None:
            with suppress(Unusable):
                if os.path.isabs(self.plan.candidate.path):
                    return with_dependencies(self.plan, self.snapshot, LoaderChoice()).files
        return self.plan.files


def _pass(plan: Plan, opens_values: Sequence[object], answers: Sequence[object]) -> Verdict:
    effects, added = [], []
    for call, value in zip(plan.opens, opens_values, strict=True):
        effects += traces.effects_of(call.step, value)
        added += traces.added_by(value)
    hazards = traces.hazards_among(effects)
    return Verdict(
        plan.candidate, plan=plan, answers=tuple(answers), hazards=hazards, added=tuple(added)
    )


def _failed_open(failure: StepFailure, path: str, plan: Plan, snapshot: HostSnapshot) -> Verdict:
    if not isinstance(failure, ChildDeath):
        from . import blame

        return blame.for_refusal(failure, path, plan, snapshot)._replace(failed_file=path)
    # Trying other dependencies after a hang would multiply the timeout.
    failed_file = None if failure.status == "timeout" else path
    cause, suspects = failure._replace(file=path), plan.dependencies_before(path)
    return Verdict(plan.candidate, cause, failed_file=failed_file, suspects=suspects)


def failed_check(failure: StepFailure, check: Check, plan: Plan) -> Verdict:
    """Return the verdict on a plan whose check has failed, or has ended the child."""
    if isinstance(failure, ChildDeath):
        return Verdict(plan.candidate, failure._replace(file=plan.candidate.path, check=check.name))
    return Verdict(plan.candidate, CheckFailed(check.name, failure.text))
