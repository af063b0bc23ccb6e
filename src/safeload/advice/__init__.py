"""Turns verdicts into words: a status, a problem, the facts, and a remedy.

`report` is the entry point, and the only module here that a healthy load imports. `errors` builds
the exception of a failed load. `messages` words each cause, except for the two that need more: a
`missing` library, and undefined `symbols`. `packages` says which packages have a part in a failure.

A remedy that a child can try is offered only if `diagnose` has seen it work, and `remedies` words
those. Every installer's command comes from `catalog/installers.py`.
"""

from __future__ import annotations

from ..base.record import Record
from ..base.results import Status


class Explanation(Record):
    """A verdict in words."""

    status: Status
    problem: str
    remedy: str | None = None
    facts: tuple[str, ...] = ()  # sentences on the culprit, the packages and the experiments

    @property
    def conclusions(self) -> list[str]:
        """The lines that follow the problem."""
        return [*self.facts, f"Fix: {self.remedy}."] if self.remedy else list(self.facts)
