"""Finds the host's library that makes a candidate fail, by replaying fewer and fewer of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence

from ..already_loaded import LoadedLibrary
from ..base.causes import (
    Cause,
    ChildDeath,
    ImportRaised,
    Interference,
    LoaderRefusal,
    NoRoom,
    StartupException,
    UndefinedSymbol,
)
from ..parent import Cancelled, never
from ..steps.protocol import CONFINED
from . import replay
from .host import HostSnapshot, Imports
from .job import Check
from .mirror import Mirror
from .plan import Open, Plan
from .probe import probe
from .verdict import Verdict

# Tries the candidate again, in a mirror of a snapshot, within a timeout.
Experiment = Callable[[Mirror, HostSnapshot, float], Verdict]


class CulpritSearch:
    """The searches after one failed call. Together they may take `timeout` seconds.

    `base` names the libraries without which the candidate cannot be tried at all.
    `module` is the import that opens the candidate, if one does.
    """

    def __init__(
        self,
        snapshot: HostSnapshot,
        timeout: float,
        is_cancelled: Callable[[], bool] = never,
        base: Collection[str] = (),
        module: str | None = None,
    ) -> None:
        self._snapshot = snapshot
        self._deadline = time.monotonic() + timeout
        self._is_cancelled = is_cancelled
        self._module = module
        self._base = snapshot.with_dependencies(filter(None, map(snapshot.by_key.get, base)))
        self._imports: Imports | None = None  # set once libraries alone prove not to be the cause

    def run(
        self, verdict: Verdict, experiment: Experiment, checks: Sequence[Check] = ()
    ) -> Verdict:
        """Return the verdict with its culprit, if one of the host's libraries is to blame.

        `checks` are what opens the candidate, if its plan does not.
        """
        symptom = verdict.cause
        if symptom is None or verdict.culprit or not _may_be_the_hosts_fault(symptom):
            return verdict
        suspects = self._snapshot.with_dependencies(self._snapshot.libraries)
        seconds = self._deadline - time.monotonic()
        if seconds <= 0:
            return verdict
        if isinstance(symptom, ChildDeath) and symptom.status == "timeout":
            # A hang uses up all the time that it is given, so each run gets only a share.
            seconds /= len(suspects).bit_length() + 3

        culprit = works_if_first = None
        try:
            with Mirror(self._must_stop, mode=CONFINED) as mirror:
                alone = experiment(mirror, self._host_with([]), seconds)
                if alone.plan and alone.passed:
                    culprit = self._bisect(suspects, experiment, mirror, seconds)
                    if culprit:
                        works_if_first = self._works_if_first(alone.plan, checks, mirror, seconds)
                else:
                    verdict = self._blame_dependency(verdict, mirror, seconds)
        except Cancelled:
            if self._is_cancelled():  # else the time is up, and what was found so far stands
                raise
        if culprit is None:
            return verdict
        cause = Interference(symptom, works_if_first, self._module)
        return verdict._replace(cause=cause, culprit=culprit)

    def _must_stop(self) -> bool:
        return self._is_cancelled() or time.monotonic() > self._deadline

    def _blame_dependency(self, verdict: Verdict, mirror: Mirror, seconds: float) -> Verdict:
        """Open the dependencies one by one, in case the constructor that crashed is theirs."""
        death = verdict.cause
        if not isinstance(death, ChildDeath) or death.check or not verdict.suspects:
            return verdict
        plan = Plan(verdict.candidate, tuple(map(Open, verdict.suspects)))
        again = probe(mirror, self._host_with(self._snapshot.libraries), plan, [], seconds).cause
        if isinstance(again, ChildDeath) and again.signal == death.signal:
            return verdict._replace(cause=death._replace(file=again.file))
        return verdict

    def _host_with(self, libraries: Sequence[LoadedLibrary]) -> HostSnapshot:
        chosen = {library.path for library in (*self._base, *libraries)}
        in_load_order = [each for each in self._snapshot.libraries if each.path in chosen]
        return HostSnapshot(in_load_order, imports=self._imports)

    def _bisect(
        self, suspects: list[LoadedLibrary], experiment: Experiment, mirror: Mirror, seconds: float
    ) -> LoadedLibrary | None:
        """Return the first suspect that brings the failure back, with all those before it."""
        # Replaying imports is slow, so the search does without them if it can.
        if self._snapshot.imports and experiment(mirror, self._host_with(suspects), seconds).passed:
            self._imports = self._snapshot.imports
            suspects = [each for each in self._snapshot.libraries if each.path in self._imports]

        passing_count = 0
        failing_count = len(suspects) + 1  # so that a failure that does not recur blames nobody
        while failing_count - passing_count > 1:
            count = (passing_count + failing_count) // 2
            chosen = self._snapshot.with_dependencies(suspects[:count]) if self._imports else None
            if experiment(mirror, self._host_with(chosen or suspects[:count]), seconds).passed:
                passing_count = count
            else:
                failing_count = count
        if failing_count > len(suspects):
            return None
        return suspects[failing_count - 1]

    def _works_if_first(
        self, plan: Plan, checks: Sequence[Check], mirror: Mirror, seconds: float
    ) -> bool:
        """Say whether the candidate and the host's libraries all load, in that order."""
        libraries = self._snapshot.libraries
        # An empty plan shows which of the libraries a child can load at all.
        probe(mirror, self._host_with(libraries), Plan(plan.candidate), [], seconds)
        replays = replay.in_order([each for each in libraries if each not in mirror.gaps.left_out])
        replay_steps = replay.steps_for(replays, self._imports, (), seconds)
        checks = [*checks, *[Check("replay", step) for _, step in replay_steps]]
        return probe(mirror, self._host_with([]), plan, checks, seconds).passed


def _may_be_the_hosts_fault(cause: Cause) -> bool:
    if isinstance(cause, LoaderRefusal):
        return cause.status in ("undefined-symbol", "load-error")
    return isinstance(
        cause, ChildDeath | StartupException | UndefinedSymbol | NoRoom | ImportRaised
    )
