"""The one way to probe."""

from __future__ import annotations

import os
from collections.abc import Sequence

from .._util.record import Record
from ..already_loaded import LoadedLibrary
from ..causes import CheckFailed, ChildDeath, UnreplayableLibrary
from ..errors import ProbeUnavailableError
from ..parent import Step, StepFailure
from ..planning.plan import Plan
from ..planning.snapshot import HostSnapshot
from ..system import loader
from .mirror import Mirror
from .verdict import Verdict

_HAZARDOUS_EFFECTS = ("floating-point", "signals", "working-directory", "descriptors")


class Check(Record):
    """A step for the child to run once the plan's files are open."""

    name: str  # for messages
    step: Step
    setup: Step | None = None  # runs before the plan
    opens_libraries: bool = False  # if so, an error from the step is the system loader's


def probe(
    mirror: Mirror, snapshot: HostSnapshot, plan: Plan, checks: Sequence[Check], timeout: float
) -> Verdict:
    """Carry out a plan and then its checks, in a child that mirrors the snapshot."""
    setups = [check.setup for check in checks if check.setup]
    opens = [("open", *call.arguments) for each in (*snapshot.plans, plan) for call in each.opens]
    steps = [*setups, *opens, *[check.step for check in checks]]
    values, failure, output = mirror.run(snapshot, steps, timeout)

    lacking = _what_the_child_lacked(plan, snapshot, mirror)
    if lacking:  # then the child's result says nothing about the host
        return Verdict(plan.candidate, UnreplayableLibrary(), lacking)

    first_check = len(setups) + len(opens)
    if failure is None:
        answers = tuple(values[first_check:])
        hazards = _hazards(values[first_check - len(plan.opens) : first_check], plan, snapshot)
        return Verdict(plan.candidate, plan=plan, answers=answers, output=output, hazards=hazards)

    failed_step = len(values)
    if failed_step < len(setups):
        reason = failure.fate if isinstance(failure, ChildDeath) else failure.text
        raise ProbeUnavailableError(f"the child could not take in the check: {reason}")
    if failed_step < first_check:
        verdict = _failed_open(failure, os.fsdecode(steps[failed_step][1]), plan, snapshot)
    else:
        verdict = _failed_check(failure, checks[failed_step - first_check], plan, snapshot)
    return verdict._replace(output=output)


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


def _hazards(opens_values: Sequence[object], plan: Plan, snapshot: HostSnapshot) -> tuple[str, ...]:
    """List the hazards among the effects of a plan's opens, and those of what it binds to."""
    effects = [name for value in opens_values if isinstance(value, list) for name in value]
    hazards = [name for name in _HAZARDOUS_EFFECTS if name in effects]
    if plan.files and _binds_to_replaced_library(plan, snapshot):
        hazards.append("replaced-dependency")
    return tuple(hazards)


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
    from . import blame

    if not isinstance(failure, ChildDeath):
        return blame.for_refusal(failure, path, plan, snapshot)._replace(failed_file=path)
    # Trying other dependencies after a hang would multiply the timeout.
    failed_file = None if failure.status == "timeout" else path
    return Verdict(plan.candidate, failure._replace(file=path), failed_file=failed_file)


def _failed_check(
    failure: StepFailure, check: Check, plan: Plan, snapshot: HostSnapshot
) -> Verdict:
    from . import blame

    path = plan.candidate.path
    if isinstance(failure, ChildDeath):
        return Verdict(plan.candidate, failure._replace(file=path, check=check.name))
    if check.opens_libraries:
        return blame.for_refusal(failure, path, plan, snapshot)
    return Verdict(plan.candidate, CheckFailed(check.name, failure.text))
