"""Carries out a plan and its checks in a mirror, and turns what happens into a verdict."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from .._util import paths
from .._util.record import Record
from ..binary import Binary
from ..causes import CheckFailed, ChildDeath, StartupException, UnreplayableLibrary, Unusable
from ..child.protocol import FREE, REIMPORT_VARIABLE, WATCHED
from ..errors import ProbeUnavailableError
from ..parent import Step, StepFailure
from ..planning.dependencies import LoaderChoice
from ..planning.plan import Open, Plan, with_dependencies
from ..planning.snapshot import HostSnapshot
from ..system import loader
from . import traces
from .mirror import Mirror
from .replica import Outcome
from .verdict import Verdict


class Check(Record):
    """A step for the child to run once the plan's files are open."""

    name: str  # for messages
    step: Step
    setup: Step | None = None  # runs before the plan


def probe(
    mirror: Mirror,
    snapshot: HostSnapshot,
    plan: Plan,
    checks: Sequence[Check],
    timeout: float,
    mode: str | None = None,
) -> Verdict:
    """Carry out a plan and then its checks. `mode` overrides the mirror's.

    A spawned child that mirrors the snapshot always goes first. That child lacks what the host has
    called since it loaded its libraries, and any library that could not be replayed. Where that may
    have decided the result, a second opinion has the last word.
    """
    job = Probe(mirror, snapshot, plan, checks, timeout)
    verdict = job.in_spawned_child(mode or mirror.mode)
    return job.reconsider(verdict) if job.is_in_doubt(verdict) else verdict


class Probe(Record):
    """A plan and its checks, and the ways to try them."""

    mirror: Mirror
    snapshot: HostSnapshot
    plan: Plan
    checks: Sequence[Check]
    timeout: float
    first_steps: Sequence[Step] = ()

    def in_spawned_child(self, mode: str) -> Verdict:
        """Try the plan in the mirror, in a mode.

        A watched child ends at the first call that reaches outside it. The plan is then tried
        freely, unless that could run the constructor of a library that the replay left out.
        """
        mirror, plan = self.mirror, self.plan
        steps = [*self._setups, *[call.step for call in self._opens], *self._check_steps]
        outcome = mirror.run(self.snapshot, steps, self.timeout, mode)
        if outcome is None:
            lacking = mirror.gaps.lacking_for(plan.candidate.path, self._planned_files())
            if mirror.can_watch and mirror.gaps.loadable:
                # The call may have been that library's own: a constructor can open others by name.
                lacking = lacking or mirror.gaps.loadable[0]
            if lacking:
                return Verdict(plan.candidate, UnreplayableLibrary(), lacking)
            outcome = mirror.run(self.snapshot, steps, self.timeout, FREE)
            assert outcome is not None
        return self._weigh_gaps(self._verdict_on(outcome))

    def is_in_doubt(self, verdict: Verdict) -> bool:
        """Say whether a spawned child's verdict may come from what that child lacks."""
        if verdict.passed:
            gaps = self.mirror.gaps
            return bool(gaps.loadable) and gaps.may_affect(self._files_of(verdict))
        # A library that the host already has was confined in the child, which a check may notice.
        is_check_of_replayed = isinstance(verdict.cause, CheckFailed) and not self.plan.files
        return _is_crash(verdict) or verdict.is_unproven or is_check_of_replayed

    def reconsider(self, verdict: Verdict) -> Verdict:
        """Return the second opinion on a verdict. If there is none, the verdict stands."""
        if not self.snapshot.is_whole or self.mirror.mode != WATCHED:
            return verdict
        second = None
        with suppress(ImportError, OSError, ProbeUnavailableError):
            second = self._with_imports() if sys.platform == "win32" else self._in_fork()
        if second is None:
            return verdict
        if verdict.passed and second.passed:
            return second._replace(hazards=verdict.hazards)
        if verdict.passed or verdict.is_unproven:
            return second
        # A failure is overturned only by a full success. An import may end in an exception.
        has_raised = any(map(traces.is_failed_import, self._check_steps, second.answers))
        return second if second.passed and not has_raised else verdict

    def _in_fork(self) -> Verdict | None:
        """Try the plan in a fork of the host. Return None if the fork hangs or is killed."""
        if sys.platform == "win32":
            return None
        from . import linux_fork

        self.mirror.end_child()  # it has what the host lacks, and may hold a lock
        opens = [*self._opens]
        if self.plan.opens and os.path.isabs(self.plan.candidate.path):
            # A bare name would be looked for in the folders of another caller than ctypes.
            opens[-1] = opens[-1]._replace(path=self.plan.candidate.path)
        earlier_files = [binary for plan in self.snapshot.plans for binary in plan.files]
        job = linux_fork.Job(opens, [*earlier_files, *self._planned_files()], self._setups)
        outcome = job.run(self._check_steps, self.timeout, self.mirror.is_cancelled)
        if outcome is None:
            return None
        verdict = self._verdict_on(outcome)
        added = tuple([binary.path for binary in reversed(self._planned_files())])
        return verdict._replace(added=added)

    def _with_imports(self) -> Verdict | None:
        """Try the plan in a child that has replayed the host's imports too, for lack of a fork."""
        if self.snapshot.imports is not None:
            return None
        snapshot = self.snapshot.with_imports()
        # A package may load its plug-in while it is being imported. If that load is a call of
        # safeload's, the child repeats the call, and must not import the package yet again.
        unfinished = [] if REIMPORT_VARIABLE in os.environ else snapshot.unfinished_imports()
        if not snapshot.imports and not unfinished:
            return None
        first_steps = [("reimport", name) for name in unfinished]
        return self._replace(snapshot=snapshot, first_steps=first_steps).in_spawned_child(WATCHED)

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
        files = self._files_of(verdict)
        lacking = gaps.lacking_for(self.plan.candidate.path, files)
        if lacking:  # then the child's result says nothing about the host
            return Verdict(self.plan.candidate, UnreplayableLibrary(), lacking)
        if verdict.passed and gaps.has_replaced_dependency(files):
            self.mirror.retire_child()  # the next replay counts these files as dependents too
            return verdict._replace(hazards=(*verdict.hazards, "replaced-dependency"))
        return verdict

    def _files_of(self, verdict: Verdict) -> Sequence[Binary]:
        """List the files that the plan brings in. After a pass, the child has named them."""
        if verdict.passed and not self.plan.files:
            return list(filter(None, map(loader.try_read, map(paths.absolute, verdict.added))))
        return self._planned_files()

    def _planned_files(self) -> Sequence[Binary]:
        """List the plan's files. The plan for another program's call has only that call."""
        if self.plan.opens and self.plan.opens[-1].flags is not None:
            with suppress(Unusable):
                if os.path.isabs(self.plan.candidate.path):
                    return with_dependencies(self.plan, self.snapshot, LoaderChoice()).files
        return self.plan.files


def _is_crash(verdict: Verdict) -> bool:
    if isinstance(verdict.cause, ChildDeath):
        return verdict.cause.status != "timeout"
    return isinstance(verdict.cause, StartupException)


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
