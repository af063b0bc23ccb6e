"""Probes for a report on many targets. A target with no verdict does not stop the rest."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..advice import explain
from ..base.errors import ProbeUnavailableError
from ..engine import calls
from ..engine.mirror import Mirror
from ..engine.request import Request
from ..engine.verdict import Verdict, passing


@dataclass(frozen=True)
class ProbeReport:
    """The verdicts on one target's candidates, or the reason that there is no verdict."""

    verdicts: tuple[Verdict, ...] = ()
    error: str | None = None

    @property
    def ok(self) -> bool:
        """Whether a candidate passed."""
        return passing(self.verdicts) is not None

    @property
    def main_verdict(self) -> Verdict | None:
        """The verdict on the candidate that passed, or else on the best candidate."""
        if not self.verdicts:
            return None
        return passing(self.verdicts) or self.verdicts[0]

    @property
    def hazards(self) -> tuple[str, ...]:
        """The hazards of the candidate that passed."""
        verdict = passing(self.verdicts)
        return verdict.hazards if verdict else ()

    @property
    def status(self) -> str:
        """One word for a table."""
        if self.main_verdict:
            return explain(self.main_verdict).status
        return "no-verdict" if self.error else "not-found"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of a `ProbeResult`, and the error."""
        return calls.probe_result(self.verdicts).to_dict() | {"error": self.error}


def try_probe(request: Request) -> ProbeReport:
    """Probe a target in a child of its own."""
    try:
        with Mirror() as mirror:
            return ProbeReport(calls.dry_run(request, mirror))
    except ProbeUnavailableError as error:
        return ProbeReport(error=str(error))
