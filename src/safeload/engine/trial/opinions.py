"""`try_plan`: tries a plan in the mirror, and asks for a second opinion where `policy` says so."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from ...base.causes import (
    CheckFailed,
    CheckNeedsHost,
    ChildDeath,
    ImportRaised,
    UnreplayableLibrary,
)
from ...base.errors import ProbeUnavailableError, ignoring_own_errors
from ...base.record import Record
from ...base.shadows import StandardLibraryFirst
from ...steps import REIMPORT_VARIABLE, Step
from ...steps.mirroring import DropThreads
from ...steps.repeating import ReplayImport
from ...system import CONFINED, FREE, WATCHED, headers, loader
from ...system.binary import Binary
from ..children.gaps import needed_by
from ..children.mirror import Mirror
from ..host import Host
from ..planning import planner
from ..planning.plan import Plan
from ..state import state
from ..verdict import Verdict
from . import outcomes, policy
from .policy import Counts, Fact, Otherwise, Rule, Seen

Result = TypeVar("Result")


class Context(Record):
    """What a plan is tried against: a host, the mirror that runs the child, and a timeout."""

    host: Host
    mirror: Mirror
    timeout: float
    uses_cache: bool = False  # set where the host will load what passes


def try_plan(plan: Plan, context: Context, mode: str | None = None) -> Verdict:
    """Carry out a plan in a process that is like the host. `mode` replaces the mirror's own."""
    seen, first = _ask_child(plan, context, mode or context.mirror.mode)
    rule = policy.rule_for(seen, _Facts(seen, first, plan, context).holds)

    second = None if rule.counts is Counts.NOTHING else _second_opinion(rule, plan, context)
    if second and (second.passed or rule.counts is Counts.ANY):
        return _with_second_opinion(seen, first, second, plan, context)
    if rule.otherwise is Otherwise.FREE_CHILD:
        return try_plan(plan, context, FREE).with_trial(has_reached_outside=True)
    if rule.otherwise is Otherwise.NOBODY and not first.is_unproven:
        return _no_verdict(seen, plan, context)
    return first


def _with_second_opinion(
    seen: Seen, first: Verdict, second: Verdict, plan: Plan, context: Context
) -> Verdict:
    """Return the verdict once a second opinion counts."""
    if seen is Seen.PASSED:
        if second.passed:  # only the child has run the checks
            return first._replace(hazards=tuple(dict.fromkeys(second.hazards + first.hazards)))
        context.mirror.end_child()
        return second.with_trial(fails_only_in_fork=True)
    lacks_callers_check = second.plan and set(_callers_steps(plan)) - set(second.plan.steps)
    if second.passed and lacks_callers_check:
        return Verdict(plan.candidate, CheckNeedsHost())
    if second.passed:
        second = second._replace(plan=plan)
    has_reached_outside = seen is Seen.REACHED_OUTSIDE
    # A fork may only have stood in for a free child, which could have started a left-out library.
    facts = _Facts(seen, first, plan, context)
    needs_hosts_state = not has_reached_outside or facts.holds(Fact.NEEDS_HOST_LIBRARY)
    return second.with_trial(
        needs_hosts_state=needs_hosts_state, has_reached_outside=has_reached_outside
    )


def _callers_steps(plan: Plan) -> list[Step]:
    return [step for step in plan.steps if step.runs_callers_code]


def _no_verdict(seen: Seen, plan: Plan, context: Context) -> Verdict:
    if seen is Seen.CHECK_FAILED:
        return Verdict(plan.candidate, CheckNeedsHost())
    return Verdict(plan.candidate, UnreplayableLibrary(), context.mirror.gaps.loadable[0])


def _repeated_after_a_death(
    try_once: Callable[[], Result], has_passed: Callable[[Result], bool], plan: Plan, mirror: Mirror
) -> Result:
    """Try a plan. If its code has ever died unconfined, a pass must repeat after a clean exit.

    The death may have left a lock file that makes the library skip its work. The exit removes that
    file, so only the second trial meets what the host would.
    """
    result = try_once()
    if has_passed(result) and plan.candidate.path in state.died_unconfined:
        mirror.end_child()
        return try_once()
    return result


# The spawned child


def _ask_child(plan: Plan, context: Context, mode: str) -> tuple[Seen, Verdict]:
    """Try a plan in the mirror. If the child was stopped, the verdict says only that."""
    if mode == CONFINED:
        return _try_in_child(plan, context, mode)
    return _repeated_after_a_death(
        lambda: _try_in_child(plan, context, mode),
        lambda result: result[1].passed,
        plan,
        context.mirror,
    )


def _try_in_child(plan: Plan, context: Context, mode: str) -> tuple[Seen, Verdict]:
    host, mirror, path = context.host, context.mirror, plan.candidate.path
    outcome = mirror.run(host, plan.steps, context.timeout, mode)
    if mode == WATCHED and isinstance(outcome.failure, ChildDeath) and outcome.failure.is_stopped:
        return _after_a_stop(outcome.failed_step, plan, context)

    verdict, gaps = outcomes.verdict_on(outcome, plan, host), mirror.gaps
    if verdict.is_crash and mirror.latest_mode == FREE:
        state.died_unconfined.add(path)
    if outcomes.has_left_extras(verdict, plan):
        mirror.retire_child()
    if gaps.has_any:
        tried, files = verdict.plan or plan, _files_of(verdict, context)
        if lacking := gaps.lacking_for(tried.candidate.path, files):
            mirror.retire_child()  # its result says nothing about the host
            verdict = Verdict(tried.candidate, UnreplayableLibrary(), lacking)
        elif verdict.passed and gaps.has_replaced_dependency(files):
            mirror.retire_child()  # the next replay counts these files as dependents too
            verdict = verdict._replace(hazards=(*verdict.hazards, "replaced-dependency"))
    return _classify(verdict, plan), verdict


def _after_a_stop(step: Step | None, plan: Plan, context: Context) -> tuple[Seen, Verdict]:
    """Classify a plan that has reached outside a watched child, or that cannot be watched."""
    gaps = context.mirror.gaps
    lacking = gaps.lacking_for(plan.candidate.path, planner.files_of(plan, context.host))
    if gaps.loadable and context.mirror.can_watch and not plan.opens:
        lacking = gaps.loadable[0]  # nothing tells which files an import will open
    if lacking:
        return Seen.UNJUDGED, Verdict(plan.candidate, UnreplayableLibrary(), lacking)
    seen = Seen.CHECK_REACHED_OUTSIDE if step in plan.checks else Seen.REACHED_OUTSIDE
    return seen, Verdict(plan.candidate, ChildDeath("exited", "was stopped"), plan=plan)


def _classify(verdict: Verdict, plan: Plan) -> Seen:
    cause = verdict.cause
    if cause is None:
        return Seen.PASSED
    if verdict.is_unproven and not isinstance(cause, ImportRaised):
        return Seen.UNJUDGED
    is_in_check = isinstance(cause, ChildDeath) and cause.check and plan.opens
    if isinstance(cause, CheckFailed) or is_in_check:
        return Seen.CHECK_FAILED
    if verdict.is_hang:
        return Seen.HUNG
    return Seen.CRASHED if verdict.is_crash else Seen.REFUSED


def _files_of(verdict: Verdict, context: Context) -> Sequence[Binary]:
    """List the files that a verdict's plan brings in. After a pass, the child has named them."""
    assert verdict.plan is not None
    if verdict.passed and not verdict.plan.files:
        return list(filter(None, map(headers.try_read, verdict.trial.added)))
    return planner.files_of(verdict.plan, context.host)


class _Facts:
    """Establishes the facts that the policy asks about."""

    def __init__(self, seen: Seen, verdict: Verdict, plan: Plan, context: Context) -> None:
        self._seen, self._verdict, self._plan, self._context = seen, verdict, plan, context
        self._gaps = context.mirror.gaps

    def holds(self, fact: Fact) -> bool:
        match fact:
            case Fact.USES_ALTERED_LIBRARY:
                return self._uses_altered_library()
            case Fact.MAY_OPEN_LEFT_OUT_LIBRARY:
                return bool(self._gaps.loadable)
            case Fact.NEEDS_HOST_LIBRARY:
                host = self._context.host
                names = needed_by(planner.files_of(self._plan, host))
                return any(name in host.by_key and not loader.is_runtime(name) for name in names)
            case Fact.CRASHES_ON_HOST_THREAD:
                return self._crashes_on_host_thread()

    def _uses_altered_library(self) -> bool:
        if self._verdict.trial.shares_runtime:
            return True
        if not self._gaps.has_altered or not self._plan.opens:
            return False
        files = _files_of(self._verdict, self._context)
        if self._seen is Seen.CHECK_FAILED and not files:  # the check of a loaded library
            files = list(filter(None, [headers.try_read(self._plan.candidate.path)]))
        if not files or not self._gaps.may_affect(files):
            return False
        self._gaps.add_affected(files)
        return True

    def _crashes_on_host_thread(self) -> bool:
        """Compare two confined children, of which one lacks the threads as a fork would."""
        if not (self._context.mirror.has_library_threads and _can_fork(self._plan, self._context)):
            return False
        has_crashed = self._seen is Seen.CRASHED or self._crashes_after()
        return has_crashed and not self._crashes_after(DropThreads())

    def _crashes_after(self, *setups: Step) -> bool:
        host, mirror = self._context.host, self._context.mirror
        outcome = mirror.run(host, [*setups, *self._plan.opens], self._context.timeout, CONFINED)
        mirror.end_child()
        return isinstance(outcome.failure, ChildDeath) and outcome.failure.status != "timeout"


# The second opinion


def _second_opinion(rule: Rule, plan: Plan, context: Context) -> Verdict | None:
    """Ask a fork. On Windows a child with the host's imports stands in, unless time is short."""
    if sys.platform == "win32":
        return None if rule.is_brief else _ask_child_with_imports(plan, context)
    if not _can_fork(plan, context):
        return None
    host, mirror = context.host, context.mirror
    # A child that is kept after a pass has touched nothing. Any other may hold a lock.
    if not (rule.seen is Seen.PASSED and mirror.keeps_child):
        mirror.end_child()
    seconds = min(context.timeout, policy.BRIEF_SECONDS) if rule.is_brief else context.timeout
    with ignoring_own_errors():
        return _repeated_after_a_death(
            lambda: _ask_fork(plan, host, seconds, mirror),
            lambda verdict: verdict is not None and verdict.passed,
            plan,
            mirror,
        )
    return None


def _ask_fork(plan: Plan, host: Host, seconds: float, mirror: Mirror) -> Verdict | None:
    if sys.platform != "win32":
        with StandardLibraryFirst():  # a healthy load does not need it
            from .linux_fork import try_in_fork

        return try_in_fork(plan, host, seconds, mirror)
    return None


def _can_fork(plan: Plan, context: Context) -> bool:
    return bool(plan.opens) and context.host.is_this_process and context.mirror.mode == WATCHED


def _ask_child_with_imports(plan: Plan, context: Context) -> Verdict | None:
    """Return the verdict of a child that has replayed the host's imports too."""
    if not context.host.is_this_process or context.host.imports is not None:
        return None
    host = context.host.with_imports()
    # A package may load its plug-in while it is being imported. If that load is a call of
    # safeload's, the child repeats the call, and must not import the package yet again.
    unfinished = [] if REIMPORT_VARIABLE in os.environ else host.unfinished_imports()
    if not host.imports and not unfinished:
        return None
    plan = plan._replace(setups=(*map(ReplayImport, unfinished), *plan.setups))
    with suppress(ProbeUnavailableError):
        return _ask_child(plan, context._replace(host=host), FREE)[1]
    return None
