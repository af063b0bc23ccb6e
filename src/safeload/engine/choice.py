"""The result of one target's load."""

from __future__ import annotations

from ..base.record import Record
from ..base.results import Library
from .request import Request
from .verdict import Verdict, passing


class Choice(Record):
    """A request, the verdict on each candidate in the order tried, and the library once loaded."""

    request: Request
    verdicts: tuple[Verdict, ...]  # only the last can be a pass
    library: Library | None = None

    @property
    def passed(self) -> bool:
        """Whether a candidate passed."""
        return passing(self.verdicts) is not None

    @property
    def chosen(self) -> Verdict:
        """The verdict on the candidate that passed, given that one did."""
        return self.verdicts[-1]
