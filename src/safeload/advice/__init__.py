"""Turns verdicts into words: a status, a problem and a remedy.

`report` is the entry point, and the only module here that a healthy load imports. `errors` builds
the exception of a failed load. `messages` words each cause, except for the two that need an
investigation: a `missing` library, and undefined `symbols`. `remedies` has the advice that these
modules share.
"""

from __future__ import annotations

from ..base.record import Record
from ..base.results import Status


class Explanation(Record):
    """A verdict in words."""

    status: Status
    problem: str
    remedy: str | None = None
    diagnosis: str | None = None  # the result of the search for a culprit, as a sentence

    @property
    def conclusions(self) -> list[str]:
        """The lines that follow the problem."""
        lines = [self.diagnosis] if self.diagnosis else []
        if self.remedy:
            lines.append(f"Fix: {self.remedy}.")
        return lines
