"""Loads several targets once all have passed together."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ..base.causes import SpoilsSet
from ..base.results import Candidate
from .choice import Choice
from .commit import commit
from .exits import exit_failure
from .host import HostSnapshot
from .load import load
from .mirror import Mirror
from .request import Request
from .trial import Trial
from .verdict import Verdict


class SetLoad:
    """Chooses a file for each member in turn, and takes back a choice that spoils a later one.

    Each method returns a choice for every member, or else choices that end with a failed one.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        snapshot: HostSnapshot,
        mirror: Mirror,
        ruled_out: Mapping[str, Verdict],
    ) -> None:
        self._requests = requests
        self._snapshot = snapshot
        self._mirror = mirror
        self._ruled_out = ruled_out

    def load(self) -> list[Choice]:
        """Choose the files, and commit them together if every member has one."""
        choices = self._choose_one_major()
        if not choices[-1].passed:
            return choices
        return commit(choices, self._snapshot, self._mirror)

    def _choose_one_major(self) -> list[Choice]:
        choices = self._backtrack(majors=())
        if not choices[-1].passed:
            return choices
        # If a later member had no copy for the first member's CUDA major, try that member's.
        for major in _majors_of(choices)[1:]:
            others = self._backtrack(majors=[major])
            if others[-1].passed and len(_majors_of(others)) == 1:
                return others
        return choices

    def _backtrack(self, majors: Collection[int]) -> list[Choice]:
        ruled_out = dict(self._ruled_out)
        first = choices = self._choose(ruled_out, majors)
        while not choices[-1].passed:
            spoiler = _spoiler(choices, ruled_out)
            if spoiler is None:
                return first  # whose failure names the culprit among the preferred files
            ruled_out[spoiler.candidate.path] = spoiler
            choices = self._choose(ruled_out, majors)
        return choices

    def _choose(self, ruled_out: Mapping[str, Verdict], majors: Collection[int]) -> list[Choice]:
        """Choose with one child for all members. Only if its exit fails does each get its own."""
        choices = self._choose_in_order(ruled_out, majors, checks_exit=False)
        if not choices[-1].passed or self._mirror.keeps_child:
            return choices
        if exit_failure(self._mirror, self._snapshot, self._requests[-1].timeout):
            return self._choose_in_order(ruled_out, majors, checks_exit=True)
        return choices

    def _choose_in_order(
        self, ruled_out: Mapping[str, Verdict], majors: Collection[int], checks_exit: bool
    ) -> list[Choice]:
        choices = []
        snapshot = self._snapshot
        for request in self._requests:
            trial = Trial(request, snapshot, self._mirror, ruled_out, majors, checks_exit)
            choice = load(trial, dry_run=True)
            choices.append(choice)
            if not choice.passed:
                break
            if choice.chosen.plan:
                snapshot = snapshot.after(choice.chosen.plan)
        return choices


def _majors_of(choices: Sequence[Choice]) -> list[int]:
    return list(dict.fromkeys(choice.chosen.cuda for choice in choices if choice.chosen.cuda))


def _spoiler(choices: Sequence[Choice], ruled_out: Collection[str]) -> Verdict | None:
    """Find an earlier member's file that is to blame for the last member's failure."""
    *earlier, failed = choices
    culprits = {verdict.culprit.path for verdict in failed.verdicts if verdict.culprit}
    for choice in earlier:
        candidate, plan = choice.chosen.candidate, choice.chosen.plan
        blamed = [file.path for file in plan.files if file.path in culprits] if plan else []
        if not blamed:
            continue
        # Do without the blamed dependency first, and only then without the member's own file.
        for path in (blamed[0], candidate.path, *blamed[1:]):
            if path not in ruled_out:
                cause = SpoilsSet(failed.request.target.name)
                return Verdict(Candidate(path, candidate.found_via), cause)
    return None
