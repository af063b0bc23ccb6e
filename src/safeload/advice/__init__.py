"""Turns verdicts into words: a status, a problem and a remedy.

`report` is the way in, and all that a healthy load imports. `messages` words each cause, and
`errors` builds a failed load's exception.
"""

from __future__ import annotations

from ..base.record import Record
from ..base.results import Status


class Explanation(Record):
    """A verdict in words."""

    status: Status
    problem: str
    remedy: str | None = None
    diagnosis: str | None = None  # what the search for a culprit added

    @property
    def conclusions(self) -> list[str]:
        """The lines that follow the problem."""
        lines = [self.diagnosis] if self.diagnosis else []
        if self.remedy:
            lines.append(f"Fix: {self.remedy}.")
        return lines
