"""The one way to probe."""

from __future__ import annotations

import os
from collections.abc import Sequence

from .._util.record import Record
from ..already_loaded import LoadedLibrary
from ..causes import CheckFailed, ChildDeath, StartupException, UnreplayableLibrary
from ..child.protocol import REIMPORT_VARIABLE
from ..errors import ProbeUnavailableError
from ..parent import Step, StepFailure
from ..planning.plan import Plan
from ..planning.snapshot import HostSnapshot
from ..system import loader
from . import traces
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
        return _second_opinion(mirror, snapshot, plan, checks, timeout) or verdict
    return verdict


def _is_crash(verdict: Verdict) -> bool:
    if isinstance(verdict.cause, ChildDeath):
        return verdict.cause.status != "timeout"
    return isinstance(verdict.cause, StartupException)


def _second_opinion(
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
        verdict = _failed_check(failure, checks[failed_step - first_check], plan)
    verdict = verdict._replace(output=outcome.output, events=outcome.events)
    return weigh_gaps(verdict, plan, snapshot, mirror)


def _pass(plan: Plan, opens_values: Sequence[object], answers: Sequence[object]) -> Verdict:
    effects, added = [], []
    for call, value in zip(plan.opens, opens_values, strict=True):
        effects += traces.effects_of(call.step, value)
        added += traces.added_by(value)
    hazards = traces.hazards_among(effects)
    return Verdict(
        plan.candidate, plan=plan, answers=tuple(answers), hazards=hazards, added=tuple(added)
    )


def weigh_gaps(verdict: Verdict, plan: Plan, snapshot: HostSnapshot, mirror: Mirror) -> Verdict:
    """Correct a verdict on a plan that relies on something in which the child differed."""
    if mirror.is_exact:
        return verdict
    lacking = _what_the_child_lacked(plan, snapshot, mirror)
    if lacking:  # then the child's result says nothing about the host
        return Verdict(plan.candidate, UnreplayableLibrary(), lacking)
    if verdict.passed and plan.files and _binds_to_replaced_library(plan, snapshot):
        return verdict._replace(hazards=(*verdict.hazards, "replaced-dependency"))
    return verdict


def _what_the_child_lacked(
    plan: Plan, snapshot: HostSnapshot, mirror: Mirror
) -> LoadedLibrary | None:
    """Find a library that the plan relies on, and that the child did not have by that name."""
    for library in mirror.unreplayed:
        if library.path in plan.borrowed:
            return library
    for binary in plan.files:
        for name in binary.needed:
            if name in mirror.missing_aliases:
                return snapshot.by_key.get(name)
    return None


def _binds_to_replaced_library(plan: Plan, snapshot: HostSnapshot) -> bool:
    # The runtimes stay compatible across an upgrade, and nearly every library binds to them.
    replaced = [
        each for each in snapshot.loaded if each.deleted and not loader.is_runtime(each.key)
    ]
    if not replaced:
        return False
    borrowed = [library for library in snapshot.libraries if library.path in plan.borrowed]
    if any(library in replaced for library in snapshot.with_dependencies(borrowed)):
        return True
    # A global library also serves those that do not name it.
    providers = [library.binary for library in replaced if library.is_global and library.binary]
    if not providers:
        return False
    symbols = {symbol for binary in plan.files for _, symbol in binary.imports()}
    return any(not symbols.isdisjoint(provider.exports()) for provider in providers)


def _failed_open(failure: StepFailure, path: str, plan: Plan, snapshot: HostSnapshot) -> Verdict:
    if not isinstance(failure, ChildDeath):
        from . import blame

        return blame.for_refusal(failure, path, plan, snapshot)._replace(failed_file=path)
    # Trying other dependencies after a hang would multiply the timeout.
    failed_file = None if failure.status == "timeout" else path
    cause, suspects = failure._replace(file=path), plan.dependencies_before(path)
    return Verdict(plan.candidate, cause, failed_file=failed_file, suspects=suspects)


def _failed_check(failure: StepFailure, check: Check, plan: Plan) -> Verdict:
    if isinstance(failure, ChildDeath):
        return Verdict(plan.candidate, failure._replace(file=plan.candidate.path, check=check.name))
    return Verdict(plan.candidate, CheckFailed(check.name, failure.text))
