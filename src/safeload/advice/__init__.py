"""Turns verdicts into words: a status, a problem, the facts, and fixes.

`report` is the entry point, and the only module here that a healthy load imports. `errors` builds
the exception of a failed load. `messages` words each cause, except for the two that need more: a
`missing` library, and undefined `symbols`. `packages` says which packages have a part in a failure.

A remedy that a child can try is offered only if `diagnose` has seen it work, and `remedies` words
those. Every installer's command comes from `catalog/installers.py`. `rendering` lays it all out.
"""

from __future__ import annotations

from ..base.problems import Fixes
from ..base.record import Record
from ..base.results import Status


class Explanation(Record):
    """A verdict in words."""

    status: Status
    problem: str
    fixes: Fixes = ()
    facts: tuple[str, ...] = ()  # sentences on the culprit, the packages and the experiments

    @property
    def conclusions(self) -> list[str]:
        """The lines that follow the problem, as an exception has them."""
        if not (self.facts or self.fixes):
            return []
        from .rendering import Layout  # a healthy load does not need it

        return list(Layout().details(self.facts, self.fixes, indent=""))
