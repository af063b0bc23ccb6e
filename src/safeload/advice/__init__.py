"""Turns verdicts into words. A healthy load imports only this file of the package."""

from __future__ import annotations

from collections.abc import Iterable

from ..base.causes import ChildDeath
from ..base.record import Record
from ..base.results import Attempt
from ..base.text import printable_lines
from ..engine.verdict import Verdict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..base.hints import Status


class Explanation(Record):
    """A verdict in words."""

    status: Status
    problem: str
    remedy: str | None = None
    finding: str | None = None  # what the search for a culprit added

    @property
    def conclusions(self) -> list[str]:
        """The lines that follow the problem."""
        lines = [self.finding] if self.finding else []
        if self.remedy:
            lines.append(f"Fix: {self.remedy}.")
        return lines


def explain(verdict: Verdict) -> Explanation:
    """Return the status, the problem and the remedy for a verdict."""
    if verdict.cause:
        from .messages import explain_cause

        return explain_cause(verdict.cause, verdict.candidate.path, verdict.culprit)
    if verdict.hazards or verdict.skipped_preload:
        from .messages import explain_doubts

        return explain_doubts(verdict.hazards, verdict.skipped_preload)
    return Explanation("ok", "")


def attempts_for(verdicts: Iterable[Verdict]) -> tuple[Attempt, ...]:
    """Return the public form of each verdict."""
    return tuple(map(_attempt_for, verdicts))


def _attempt_for(verdict: Verdict) -> Attempt:
    explanation = explain(verdict)
    death = verdict.symptom if isinstance(verdict.symptom, ChildDeath) else None
    return Attempt(
        path=verdict.candidate.path,
        found_via=verdict.candidate.found_via,
        status=explanation.status,
        message=printable_lines([explanation.problem, *explanation.conclusions]),
        signal=death.signal if death else None,
        exit_code=death.exit_code if death else None,
        output=verdict.output,
        culprit=verdict.culprit.path if verdict.culprit else None,
        hazards=verdict.hazards,
    )
