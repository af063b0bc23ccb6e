"""Reads what came of a plan in a child, and finds the closest cause that the files show."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ... import catalog
from ...base.causes import (
    MODULE_INIT,
    BrokenRule,
    CheckFailed,
    ChildDeath,
    HostOnlySymbol,
    ImportRaised,
    MissingDependency,
    StepError,
    UndefinedSymbol,
    Unusable,
)
from ...base.errors import ProbeUnavailableError
from ...parent import Outcome, StepFailure
from ...steps import Reply
from ...steps.importing import Import, Imported, NativeLoad, folders_in, loads_in
from ...steps.opening import Open, Opened
from ...steps.repeating import Repeating
from ...system import headers, native, refusals
from ..host import Host
from ..planning.plan import Plan
from ..planning.planner import with_files
from ..verdict import Trial, Verdict


def verdict_on(outcome: Outcome, plan: Plan, host: Host) -> Verdict:
    """Turn the outcome of a plan's steps into a verdict."""
    failure, step = outcome.failure, outcome.failed_step
    if failure is None:
        own = outcome.replies[len(outcome.replies) - len(plan.steps) :]
        verdict = _from_replies([reply for _, reply in own], outcome.events, plan, host)
    elif step in plan.setups:
        reason = failure.ending if isinstance(failure, ChildDeath) else failure.text
        raise ProbeUnavailableError(
            f"the child could not take in the check: {reason}\n"
            "  Its module is imported again there, and may then change nothing outside the child."
        )
    elif isinstance(failure, StepError) and failure.is_own_error:
        raise ProbeUnavailableError(f"no verdict: safeload failed in the child: {failure.text}")
    elif isinstance(step, Import) and step not in plan.checks:  # one of the host's own plans
        problem = f"the process failed to repeat import {step.name}"
        verdict = Verdict(plan.candidate, ImportRaised(problem))
    elif isinstance(step, Open):
        verdict = for_failed_open(failure, step.path, plan, host)
    elif isinstance(failure, StepError):
        verdict = Verdict(plan.candidate, CheckFailed(step.label if step else "", failure.text))
    elif module := _repeated_module(outcome.events):  # it was confined, and works in the host
        problem = f"the child {failure.ending} while it imported {module} again"
        verdict = Verdict(plan.candidate, ImportRaised(problem))
    elif load := _running_load(outcome.events):
        death = failure._replace(check=MODULE_INIT if load.is_open else None)
        verdict = _for_failed_load(death, load, outcome.events, plan, host)
    else:
        check = step.label if step else None
        death = failure._replace(file=plan.candidate.path, check=check or None)
        verdict = Verdict(plan.candidate, death)
    verdict = verdict.with_trial(output=outcome.output, events=outcome.events)
    return verdict._replace(plan=verdict.plan or plan)


def has_left_extras(verdict: Verdict, plan: Plan) -> bool:
    """Say whether a refused open may have left a dependency in the child that the host will lack.

    The host repeats the open of a foreign plan, unless Windows has caught a crash in it.
    """
    return verdict.trial.refusal is not None and (verdict.is_crash or not plan.is_foreign)


def _from_replies(replies: list[Reply], events: Sequence[Reply], plan: Plan, host: Host) -> Verdict:
    """Judge a plan whose every step has a reply. That is a pass, unless an import has raised."""
    opened = [reply for reply in replies if isinstance(reply, Opened)]
    hazards = Opened(effects=tuple([each for reply in opened for each in reply.effects])).hazards
    added = [path for reply in opened for path in reply.added_paths]
    verdict = Verdict(plan.candidate, hazards=hazards, trial=Trial(replies, added=tuple(added)))

    imported = verdict.reply(Imported)
    if imported is None or imported.exception is None:
        return verdict
    for load in loads_in(events).values():
        if load.number == imported.refused_load:
            failed = _for_failed_load(_refusal_of(load), load, events, plan, host)
            return failed.with_trial(replies=replies)
    return verdict._replace(cause=ImportRaised(imported.exception, imported.is_absent))


# The loads within an import


def refused_loads(verdict: Verdict, plan: Plan, host: Host) -> list[Verdict]:
    """Judge each load that was refused during an import, unless that very file loaded later."""
    loads = loads_in(verdict.trial.events).values()
    opened = {load.call.path for load in loads if load.is_open}
    for load in loads:
        opened.update(load.added_paths, map(os.path.basename, load.added_paths))
    refused = {load.call.path: load for load in loads if load.refusal is not None}
    return [
        _for_failed_load(_refusal_of(load), load, verdict.trial.events, plan, host)
        for name, load in refused.items()
        if name not in opened
    ]


def has_alternative(refused: Verdict, whole: Verdict) -> bool:
    """Say whether another file then loaded in place of a refused one."""
    failed = refused.trial.failed_load
    assert failed is not None
    later = [load for load in loads_in(whole.trial.events).values() if load.number > failed.number]
    return any(load.is_open and load.is_in_place_of(failed) for load in later)


def host_before(failed: NativeLoad, events: Sequence[Reply], host: Host) -> Host:
    """Return the host as the child had it when one of an import's loads began."""
    plans = []
    for load in loads_in(events).values():
        if load.number < failed.number and not load.is_lookup:
            added = [path for path in load.added_paths if not host.library_at(path)]
            binaries = map(headers.try_read, added)
            plans.append(Plan.for_call(load.call)._replace(files=tuple(filter(None, binaries))))
    return host.after(*plans)


def _running_load(events: Sequence[Reply]) -> NativeLoad | None:
    """Return the innermost load that had not returned when the child died."""
    latest = loads_in(events)
    for event in reversed(events):
        if isinstance(event, NativeLoad) and event.is_running and latest[event.number] is event:
            return event
    return None


def _repeated_module(events: Sequence[Reply]) -> str | None:
    """Name the module of the host's that the child was importing when it died."""
    repeats = [event for event in events if isinstance(event, Repeating)]
    return repeats[-1].module if repeats else None


def _refusal_of(load: NativeLoad) -> StepError:
    return StepError(load.refusal or "", load.code)


def _for_failed_load(
    failure: StepFailure, load: NativeLoad, events: Sequence[Reply], whole: Plan, host: Host
) -> Verdict:
    """Judge the load that failed within the import `whole`."""
    plan = Plan.for_call(load.call, folders_in(events))
    verdict = for_failed_open(failure, load.call.path, plan, host_before(load, events, host))
    if isinstance(verdict.cause, MissingDependency) and verdict.cause.dependent is None:
        # There is no such library, so the module's own file stands for it.
        cause = verdict.cause._replace(dependent=whole.candidate.path)
        verdict = Verdict(whole.candidate, cause, plan=verdict.plan)
    return verdict.with_trial(failed_load=load)


# One open that failed


def for_failed_open(failure: StepFailure, path: str, plan: Plan, host: Host) -> Verdict:
    """Judge a plan in which the child's loader, or the host's, did not open `path`.

    A foreign plan has only its call, so its files are read now. A fault in those files is the
    closer cause, unless it would turn a crash into something that looks harmless.
    """
    if not plan.is_foreign:
        return _read_failure(failure, path, plan, host)
    path = plan.candidate.path
    verdict = _read_failure(failure, path, plan, host)
    if verdict.trial.refusal and not (os.path.isabs(path) and os.path.lexists(path)):
        return verdict._replace(cause=MissingDependency(None, path, is_loaders_search=True))
    try:
        verdict = _read_failure(failure, path, with_files(plan, host), host)
    except Unusable as error:
        closer = verdict._replace(cause=error.cause)
        return closer if closer.is_dangerous or not verdict.is_dangerous else verdict
    except (ImportError, OSError, ProbeUnavailableError):
        return verdict  # the failure stands, even if the files are out of reach after a `setuid`
    if isinstance(verdict.cause, MissingDependency):
        return verdict._replace(cause=verdict.cause._replace(is_loaders_search=True))
    return verdict


def _read_failure(failure: StepFailure, path: str, plan: Plan, host: Host) -> Verdict:
    if isinstance(failure, ChildDeath):
        # Trying other dependencies after a hang would multiply the timeout.
        failed_file = None if failure.status == "timeout" else path
        death = failure._replace(file=path)
        return Verdict(plan.candidate, death, plan=plan, trial=Trial(failed_file=failed_file))
    cause = refusals.interpret(failure, path, plan.bindings, plan.missing)
    verdict = Verdict(plan.candidate, cause)
    if isinstance(cause, UndefinedSymbol):
        verdict = _for_undefined_symbol(cause, plan, host)
    return verdict._replace(plan=plan, trial=Trial(refusal=failure, failed_file=path))


# Bindings that cannot work


def static_conflict(plan: Plan, host: Host) -> Verdict | None:
    """Find a binding of a plan that cannot work, although a child might survive making it."""
    for problem in catalog.binding_conflicts(plan.bindings, host.importer_of):
        _, provider = problem.paths
        return Verdict(plan.candidate, BrokenRule(problem), host.library_named(provider), plan)
    undefined = refusals.predict(plan.bindings)
    return _for_undefined_symbol(undefined, plan, host) if undefined else None


def _for_undefined_symbol(cause: UndefinedSymbol, plan: Plan, host: Host) -> Verdict:
    """Judge a plan that lacks a symbol. An older dependency may have been loaded first."""
    symbol = None if cause.version or host.is_fresh else cause.symbol
    if symbol and native.has_global_symbol(symbol):
        return Verdict(plan.candidate, HostOnlySymbol(symbol))
    culprit = host.library_named(cause.provider) if cause.provider else None
    return Verdict(plan.candidate, cause, culprit, plan)
