"""Carries out a plan and its checks in a mirror, and turns what happens into a verdict."""

from __future__ import annotations

import os
from collections.abc import Sequence

from .._util.record import Record
from ..causes import CheckFailed, ChildDeath, StartupException
from ..child.protocol import REIMPORT_VARIABLE
from ..errors import ProbeUnavailableError
from ..parent import Step, StepFailure
from ..planning.plan import Plan
from ..planning.snapshot import HostSnapshot
from . import traces
from .gaps import weigh_gaps
from .mirror import Mirror
from .verdict import Verdict


class Check(Record):
    """A step for the child to run once the plan's files are open."""

    name: str  # for messages
    step: Step
    setup: Step | None = None  # runs before the plan


def probe(
    mirror: Mirror, snapshot: HostSnapshot, plan: Plan, checks: Sequence[Check], timeout: float
) -> Verdict:
    """Carry out a plan and then its checks, in a child that mirrors the snapshot."""
    verdict = _probe_once(mirror, snapshot, plan, checks, timeout)
    if _is_crash(verdict) and snapshot.is_whole and snapshot.imports is None:
        return _retry_with_imports(mirror, snapshot, plan, checks, timeout) or verdict
    return verdict


def _is_crash(verdict: Verdict) -> bool:
    if isinstance(verdict.cause, ChildDeath):
        return verdict.cause.status != "timeout"
    return isinstance(verdict.cause, StartupException)


def _retry_with_imports(
    mirror: Mirror, snapshot: HostSnapshot, plan: Plan, checks: Sequence[Check], timeout: float
) -> Verdict | None:
    """Return the pass of a child that has replayed the host's imports too, if that child passes.

    A plug-in may crash only because its package has not been initialised.
    """
    with_imports = snapshot.with_imports()
    # A package may load its plug-in while it is being imported. If that load is a call of
    # safeload's, the child repeats the call, and must not import the package yet again.
    unfinished = [] if REIMPORT_VARIABLE in os.environ else snapshot.unfinished_imports()
    if not with_imports.imports and not unfinished:
        return None
    setups = [("reimport", name) for name in unfinished]
    try:
        verdict = _probe_once(mirror, with_imports, plan, checks, timeout, setups)
    except ProbeUnavailableError:
        return None
    return verdict if verdict.passed else None


def _probe_once(
    mirror: Mirror,
    snapshot: HostSnapshot,
    plan: Plan,
    checks: Sequence[Check],
    timeout: float,
    first_steps: Sequence[Step] = (),
) -> Verdict:
    setups = [*first_steps, *[check.setup for check in checks if check.setup]]
    opens = [call.step for each in (*snapshot.plans, plan) for call in each.opens]
    steps = [*setups, *opens, *[check.step for check in checks]]
    outcome = mirror.run(snapshot, steps, timeout)
    failure, values = outcome.failure, outcome.values

    first_check, failed_step = len(setups) + len(opens), len(values)
    if failure is None:
        own_values = values[first_check - len(plan.opens) : first_check]
        verdict = _pass(plan, own_values, answers=values[first_check:])
    elif failed_step < len(setups):
        reason = failure.fate if isinstance(failure, ChildDeath) else failure.text
        raise ProbeUnavailableError(f"the child could not take in the check: {reason}")
    elif failed_step < first_check:
        verdict = _failed_open(failure, os.fsdecode(steps[failed_step][1]), plan, snapshot)
    else:
        verdict = failed_check(failure, checks[failed_step - first_check], plan)
    verdict = verdict._replace(output=outcome.output, events=outcome.events)
    return weigh_gaps(verdict, plan, snapshot, mirror.gaps)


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
