"""`diagnose`: learns why a plan has failed, and what helps, by trying the plan in other ways."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain

from ...already_loaded import LoadedLibrary
from ...base import paths
from ...base.causes import (
    CALLERS_CHECK,
    Cause,
    ChildDeath,
    ImportRaised,
    InitRaised,
    Interference,
    LoaderLimit,
    LoaderRefusal,
    MissingDependency,
    StartupException,
    StartupFailure,
    UndefinedSymbol,
    Unusable,
)
from ...base.errors import ProbeUnavailableError
from ...base.modules import top_package
from ...parent import Cancelled
from ...steps.opening import Open
from ...system import CONFINED, loader
from ..children.mirror import Mirror
from ..host import Host, Imports
from ..planning import planner
from ..planning.plan import Plan
from ..trial import outcomes
from ..trial.opinions import Context, try_plan
from ..verdict import Verdict
from . import remedies, stacks
from .import_errors import with_native_cause

_ENOUGH_REMEDIES = 2
_HANG_SECONDS = 3  # for a child to get to where it hangs


def diagnose(verdict: Verdict, plan: Plan, context: Context) -> Verdict:
    """Add to the failure of a plan its closest cause, its culprit, and the remedies that work.

    All the experiments together take at most the context's timeout.
    """
    deadline = time.monotonic() + context.timeout
    if verdict.trial.fails_only_in_fork:  # the host's libraries alone do not bring the failure back
        context = context._replace(host=context.host.with_imports())
    verdict = with_native_cause(verdict, plan, context.host)
    load, cause = verdict.trial.failed_load, verdict.cause
    host_of_load = (
        outcomes.host_before(load, verdict.trial.events, context.host) if load else context.host
    )

    is_in_init_function = isinstance(cause, ChildDeath) and cause.check is not None
    if load and verdict.plan and verdict.is_crash and not is_in_init_function:
        # A constructor crashed during an import. The culprit may be a library of that very import.
        load_plan, load_context = verdict.plan, context._replace(host=host_of_load)
        verdict = _find_culprit(verdict, load_plan, load_context, deadline)
        if isinstance(verdict.cause, Interference):
            is_own_load = load.call.importer == top_package(plan.module or "")
            if is_own_load and verdict.culprit not in context.host.loaded:
                # The module itself loads the culprit, so only the bare file can go before that.
                load_plan = load_plan._replace(opens=(load.call._replace(importer=None),))
            verdict = _try_remedies(verdict, load_plan, load_context, deadline)
            return _find_frame(verdict, load_plan, load_context, deadline)

    if not (isinstance(cause, ChildDeath) and cause.check == CALLERS_CHECK):
        checks = [step for step in plan.checks if not step.runs_callers_code]
        plan = plan._replace(checks=tuple(checks), setups=())
    verdict = _nearest_to_working(verdict, host_of_load)
    if not verdict.reused_copy:
        verdict = _find_culprit(verdict, plan, context, deadline)
    return _find_frame(_try_remedies(verdict, plan, context, deadline), plan, context, deadline)


def find_remedies(verdict: Verdict, plan: Plan, context: Context) -> Verdict:
    """Do the part of `diagnose` that starts no child unless a remedy is in sight."""
    verdict = remedies.with_installed_copies(verdict, context.host)
    return _try_remedies(verdict, plan, context, time.monotonic() + context.timeout)


def _nearest_to_working(verdict: Verdict, host: Host) -> Verdict:
    """Of the files that an import has tried in turn, put first the one that lacks the least."""

    def absent(each: Verdict) -> tuple[str, ...]:
        return each.cause.absent_names if isinstance(each.cause, MissingDependency) else ()

    tried = [
        remedies.with_installed_copies(each, host)
        for each in (verdict, *verdict.diagnosis.alternatives)
    ]
    best = min(tried, key=lambda each: len(absent(each)))
    others = [each.with_diagnosis(alternatives=()) for each in tried if each is not best]
    if isinstance(best.cause, MissingDependency):
        as_near = [names for names in map(absent, others) if len(names) == len(absent(best))]
        best = best._replace(cause=best.cause._replace(alternatives=tuple(chain(*as_near))))
    return best.within(verdict).with_diagnosis(alternatives=tuple(others))


@contextmanager
def experiments(context: Context, deadline: float) -> Iterator[Context]:
    """Give a `with` block a mirror of its own.

    The block ends with no error at the deadline, and if an experiment cannot be made. The failure
    that is being diagnosed stands either way.
    """
    is_cancelled = context.mirror.waiting.is_cancelled
    waiting = context.mirror.waiting._replace(
        is_cancelled=lambda: is_cancelled() or time.monotonic() > deadline
    )
    try:
        with Mirror(CONFINED, waiting) as mirror:
            yield context._replace(mirror=mirror)
    except ProbeUnavailableError:
        pass
    except Cancelled:
        if is_cancelled():
            raise


def _try_remedies(verdict: Verdict, plan: Plan, context: Context, deadline: float) -> Verdict:
    with experiments(context, deadline) as own_context:
        for remedy in remedies.proposals(verdict, plan, context.host):
            # A trial that hangs must end as a failure, before the deadline cancels it.
            seconds = (deadline - time.monotonic()) * 0.8
            if seconds <= 0 or len(verdict.working_remedies) == _ENOUGH_REMEDIES:
                break
            result = remedies.try_remedy(remedy, plan, own_context._replace(timeout=seconds))
            result = with_native_cause(result, plan, context.host)
            if wider := remedies.with_next_missing(verdict, result, context.host):
                own_context.mirror.end_child()
                return _try_remedies(wider, plan, context, deadline)
            if result.passed or not _proves_nothing(result, verdict):
                tried = (*verdict.diagnosis.remedies, (remedy, result))
                verdict = verdict.with_diagnosis(remedies=tried)
    return verdict


def _proves_nothing(failure: Verdict, original: Verdict) -> bool:
    """Say whether a trial has failed only for want of time, or may have for a denied call."""
    return failure.is_hang or (failure.is_crash and original.trial.has_reached_outside)


def _find_frame(verdict: Verdict, plan: Plan, context: Context, deadline: float) -> Verdict:
    """Repeat a crash or a hang in a child whose stacks can be read, to name the function."""
    death = verdict.symptom
    if not isinstance(death, ChildDeath) or death.status == "exited":
        return verdict
    seconds = min(context.timeout / 8, _HANG_SECONDS) if verdict.is_hang else context.timeout
    frames = []
    with experiments(context, deadline) as own_context, suppress(Unusable):
        steps = planner.plan_again(plan, context.host).steps
        host = Host.of(context.host.libraries, context.host.imports)
        for stack in stacks.of_probe(steps, host, own_context.mirror, seconds):
            # A hung child also has the idle threads of libraries, which run no Python code.
            if stack.python or not verdict.is_hang:
                frames += stack.in_libraries[:1]
    in_own_file = [
        each for each in frames if paths.real(each.library) == paths.real(verdict.blamed_file)
    ]
    frames = in_own_file or (frames if len(frames) == 1 else [])
    return verdict.with_diagnosis(frame=frames[0]) if frames else verdict


def _find_culprit(verdict: Verdict, plan: Plan, context: Context, deadline: float) -> Verdict:
    if verdict.cause and not verdict.culprit and _may_be_the_hosts_fault(verdict.cause):
        with experiments(context, deadline) as own_context:
            return _CulpritSearch(plan, own_context).run(verdict)
    return verdict


class _CulpritSearch:
    """Finds the host's library that makes a plan fail, by replaying fewer and fewer libraries."""

    def __init__(self, plan: Plan, context: Context) -> None:
        self._plan, self._host, self._mirror = plan, context.host, context.mirror
        self._seconds = context.timeout  # for one experiment
        self._is_hang = False
        self._base: list[LoadedLibrary] = []  # without these, the plan cannot be tried at all
        self._imports: Imports | None = None  # set once libraries alone prove not to be the cause

    def run(self, verdict: Verdict) -> Verdict:
        """Return the verdict with its culprit, if one of the host's libraries is to blame.

        The plan is first tried alone. If it passes, the host's libraries are bisected. If it fails
        alone too, the host is innocent, but one of the plan's own dependencies may not be.
        """
        symptom = verdict.cause
        assert symptom is not None
        suspects = self._host.with_dependencies(self._host.libraries)
        self._base = self._indispensable_libraries()
        self._is_hang = verdict.is_hang
        if self._is_hang:
            # A hang uses up all the time that it is given, so each experiment gets only a share.
            self._seconds /= len(suspects).bit_length() + 3

        if not self._passes_with([]):
            return self._blame_dependency(verdict)
        culprit = self._bisect(suspects)
        if culprit is None:
            return verdict
        return verdict._replace(cause=Interference(symptom), culprit=culprit)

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

    def _passes_with(self, libraries: Sequence[LoadedLibrary]) -> bool:
        context = self._context_with(libraries)
        try:
            result = try_plan(planner.plan_again(self._plan, context.host), context)
        except Unusable:
            return False
        if result.is_hang and not self._is_hang:
            raise ProbeUnavailableError("an experiment ran out of time")  # which ends the search
        return result.passed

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


def _may_be_the_hosts_fault(cause: Cause) -> bool:
    if isinstance(cause, LoaderRefusal):
        return cause.status in ("undefined-symbol", "load-error")
    is_death = isinstance(cause, ChildDeath | StartupException | StartupFailure)
    return is_death or isinstance(cause, UndefinedSymbol | LoaderLimit | ImportRaised | InitRaised)
