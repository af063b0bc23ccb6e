"""Finds the host's library that makes a candidate fail, by replaying fewer and fewer of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from ..already_loaded import LoadedLibrary
from ..causes import (
    Cause,
    ChildDeath,
    Interference,
    LoaderRefusal,
    StartupException,
    UndefinedSymbol,
)
from ..parent import Cancelled, never
from ..planning.plan import Plan
from ..planning.snapshot import HostSnapshot
from . import replay
from .mirror import Mirror
from .probe import Check, probe
from .verdict import Verdict

# Tries the candidate again, in a mirror of a snapshot, within a timeout.
Experiment = Callable[[Mirror, HostSnapshot, float], Verdict]


class CulpritSearch:
    """The searches after one failed call. Together they may take `timeout` seconds."""

    def __init__(
        self, snapshot: HostSnapshot, timeout: float, is_cancelled: Callable[[], bool] = never
    ) -> None:
        self._snapshot = snapshot
        self._deadline = time.monotonic() + timeout
        self._is_cancelled = is_cancelled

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
            with Mirror(self._must_stop) as mirror:
                alone = experiment(mirror, HostSnapshot([]), seconds)
                if alone.plan and alone.passed:
                    culprit = self._bisect(suspects, experiment, mirror, seconds)
                    if culprit:
                        works_if_first = self._works_if_first(alone.plan, checks, mirror, seconds)
        except Cancelled:
            if self._is_cancelled():  # else the time is up, and what was found so far stands
                raise
        if culprit is None:
            return verdict
        return verdict._replace(cause=Interference(symptom, works_if_first), culprit=culprit)

    def _must_stop(self) -> bool:
        return self._is_cancelled() or time.monotonic() > self._deadline

    def _bisect(
        self, suspects: list[LoadedLibrary], experiment: Experiment, mirror: Mirror, seconds: float
    ) -> LoadedLibrary | None:
        """Return the first suspect that brings the failure back, with all those before it."""
        passing_count = 0
        failing_count = len(suspects) + 1  # so that a failure that does not recur blames nobody
        while failing_count - passing_count > 1:
            count = (passing_count + failing_count) // 2
            chosen = {library.path for library in suspects[:count]}
            in_load_order = [each for each in self._snapshot.libraries if each.path in chosen]
            if experiment(mirror, HostSnapshot(in_load_order), seconds).passed:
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
        probe(mirror, HostSnapshot(libraries), Plan(plan.candidate), [], seconds)
        replayable = [library for library in libraries if library not in mirror.unreplayed]
        replays = [Check("replay", step) for step in replay.steps_for(replay.in_order(replayable))]
        return probe(mirror, HostSnapshot([]), plan, [*checks, *replays], seconds).passed


def _may_be_the_hosts_fault(cause: Cause) -> bool:
    if isinstance(cause, LoaderRefusal):
        return cause.status in ("undefined-symbol", "load-error")
    return isinstance(cause, ChildDeath | StartupException | UndefinedSymbol)
