"""`diagnose`: learns why a plan has failed, by trying the plan in other hosts and other ways."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress

from ..already_loaded import LoadedLibrary
from ..base.causes import (
    CALLERS_CHECK,
    Cause,
    ChildDeath,
    ImportRaised,
    Interference,
    LoaderLimit,
    LoaderRefusal,
    StartupException,
    UndefinedSymbol,
    Unusable,
)
from ..base.modules import top_package
from ..parent import Cancelled
from ..steps.opening import Open, Replayed
from ..system import CONFINED, loader
from . import outcomes, planner, replay
from .host import Host, Imports
from .mirror import Mirror
from .plan import Plan
from .trial import Context, try_plan
from .verdict import Verdict


def diagnose(verdict: Verdict, plan: Plan, context: Context) -> Verdict:
    """Add to the failure of a plan what experiments show, such as the library that causes it.

    Each search for a culprit takes at most the context's timeout.
    """
    load, cause = verdict.failed_load, verdict.cause
    is_in_init_function = isinstance(cause, ChildDeath) and cause.check is not None
    if load and verdict.plan and verdict.is_crash and not is_in_init_function:
        # A constructor crashed during an import. The culprit may be a library of that very import.
        host = outcomes.host_before(load, verdict.events, context.host)
        verdict = _CulpritSearch(verdict.plan, context._replace(host=host)).run(verdict)
        is_own_load = load.importer == top_package(plan.module or "")
        is_nested = verdict.culprit not in context.host.loaded  # so no order of imports helps
        if is_own_load and is_nested and isinstance(verdict.cause, Interference):
            verdict = verdict._replace(cause=verdict.cause._replace(module=None))

    has_check_crashed = isinstance(cause, ChildDeath) and cause.check == CALLERS_CHECK
    if not has_check_crashed:
        checks = [step for step in plan.checks if not step.runs_callers_code]
        plan = plan._replace(checks=tuple(checks), setups=())
    if not verdict.reused_copy:
        verdict = _CulpritSearch(plan, context).run(verdict)
    return _try_check_globally(verdict, plan, context) if has_check_crashed else verdict


def _try_check_globally(verdict: Verdict, plan: Plan, context: Context) -> Verdict:
    """Find out whether a check that has crashed needs the library in the global scope.

    A library may open plug-ins that count on its symbols without naming it.
    """
    death = verdict.cause
    if not isinstance(death, ChildDeath) or death.status == "timeout":
        return verdict
    if plan.is_global or not loader.HAS_SCOPES:
        return verdict
    works_if_global = try_plan(plan.made_global(), context).passed
    return verdict._replace(cause=death._replace(works_if_global=works_if_global))


class _CulpritSearch:
    """Finds the host's library that makes a plan fail, by replaying fewer and fewer libraries."""

    def __init__(self, plan: Plan, context: Context) -> None:
        self._plan, self._host = plan, context.host
        self._is_cancelled = context.mirror.is_cancelled
        self._deadline = time.monotonic() + context.timeout
        self._seconds = context.timeout  # for one experiment
        self._mirror = Mirror(CONFINED, self._must_stop)
        self._base: list[LoadedLibrary] = []  # without these, the plan cannot be tried at all
        self._imports: Imports | None = None  # set once libraries alone prove not to be the cause

    def run(self, verdict: Verdict) -> Verdict:
        """Return the verdict with its culprit, if one of the host's libraries is to blame.

        The plan is first tried alone. If it passes, the host's libraries are bisected, and the plan
        is tried before them, to learn whether another order would help. If it fails alone too, the
        host is innocent, but one of the plan's own dependencies may not be.
        """
        symptom = verdict.cause
        if symptom is None or verdict.culprit or not _may_be_the_hosts_fault(symptom):
            return verdict
        suspects = self._host.with_dependencies(self._host.libraries)
        self._base = self._indispensable_libraries()
        if isinstance(symptom, ChildDeath) and symptom.status == "timeout":
            # A hang uses up all the time that it is given, so each experiment gets only a share.
            self._seconds /= len(suspects).bit_length() + 3

        culprit = works_if_first = None
        try:
            with self._mirror:
                if not self._passes_with([]):
                    return self._blame_dependency(verdict)
                culprit = self._bisect(suspects)
                if culprit:
                    works_if_first = self._works_if_first()
        except Cancelled:
            if self._is_cancelled():  # else the time is up, and what was found so far stands
                raise
        if culprit is None:
            return verdict
        cause = Interference(symptom, works_if_first, self._plan.module)
        return verdict._replace(cause=cause, culprit=culprit)

    def _must_stop(self) -> bool:
        return self._is_cancelled() or time.monotonic() > self._deadline

    def _indispensable_libraries(self) -> list[LoadedLibrary]:
        """List the dependencies of a foreign plan that are found only because they are loaded."""
        names = []
        if self._plan.is_foreign:
            with suppress(Unusable):
                names = [name for _, name in planner.with_files(self._plan, Host.of()).missing]
        serving = map(self._host.by_key.get, map(loader.name_key, names))
        return self._host.with_dependencies(filter(None, serving))

    def _context_with(self, libraries: Sequence[LoadedLibrary]) -> Context:
        chosen = {library.path for library in (*self._base, *libraries)}
        in_load_order = [each for each in self._host.libraries if each.path in chosen]
        return Context(Host.of(in_load_order, self._imports), self._mirror, self._seconds)

    def _plan_for(self, host: Host) -> Plan:
        """Plan again, since a host with fewer libraries may need more dependencies preloaded."""
        plan = self._plan
        if plan.is_foreign or not plan.opens:
            return plan
        finder = plan.finder._replace(avoided=frozenset(), in_any_package=True)
        new_plan = planner.make_plan(plan.candidate, plan.is_global, host, finder)
        return new_plan._replace(checks=plan.checks, setups=plan.setups)

    def _passes_with(self, libraries: Sequence[LoadedLibrary]) -> bool:
        context = self._context_with(libraries)
        try:
            return try_plan(self._plan_for(context.host), context).passed
        except Unusable:
            return False

    def _blame_dependency(self, verdict: Verdict) -> Verdict:
        """Open the dependencies one by one, in case the constructor that crashed is theirs."""
        death = verdict.cause
        if not isinstance(death, ChildDeath) or death.check or verdict.plan is None:
            return verdict
        opens = tuple(map(Open.for_path, verdict.plan.dependencies_before(death.file)))
        if not opens:
            return verdict
        context = self._context_with(self._host.libraries)
        again = try_plan(Plan(verdict.candidate, opens), context).cause
        if isinstance(again, ChildDeath) and again.signal == death.signal:
            return verdict._replace(cause=death._replace(file=again.file))
        return verdict

    def _bisect(self, suspects: list[LoadedLibrary]) -> LoadedLibrary | None:
        """Return the first suspect that brings the failure back, with all those before it."""
        # Replaying imports is slow, so the search does without them if it can.
        if self._host.imports and self._passes_with(suspects):
            self._imports = self._host.imports
            suspects = [each for each in self._host.libraries if each.path in self._imports]

        passing_count = 0
        failing_count = len(suspects) + 1  # so that a failure that does not recur blames nobody
        while failing_count - passing_count > 1:
            count = (passing_count + failing_count) // 2
            if self._passes_with(self._host.with_dependencies(suspects[:count])):
                passing_count = count
            else:
                failing_count = count
        return suspects[failing_count - 1] if failing_count <= len(suspects) else None

    def _works_if_first(self) -> bool:
        """Say whether the candidate and the host's libraries all load, in that order."""
        libraries = self._host.libraries
        # An empty plan shows which of the libraries a child can load at all.
        try_plan(Plan(self._plan.candidate), self._context_with(libraries))
        replayable = [each for each in libraries if each not in self._mirror.gaps.left_out]
        replays = replay.steps_for(replay.in_order(replayable), self._imports, (), self._seconds)

        context = self._context_with([])
        plan = self._plan_for(context.host)
        verdict = try_plan(plan._replace(checks=(*plan.checks, *replays)), context)
        is_refused = any(isinstance(each, Replayed) and each.refusal for each in verdict.replies)
        return verdict.passed and not is_refused


def _may_be_the_hosts_fault(cause: Cause) -> bool:
    if isinstance(cause, LoaderRefusal):
        return cause.status in ("undefined-symbol", "load-error")
    return isinstance(
        cause, ChildDeath | StartupException | UndefinedSymbol | LoaderLimit | ImportRaised
    )
