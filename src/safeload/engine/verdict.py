"""What was found out about one candidate."""

from __future__ import annotations

from collections.abc import Sequence

from ..already_loaded import LoadedLibrary
from ..base.causes import Cause, Hazardous, Interference, StepError, Unproven
from ..base.record import Record
from ..base.results import Candidate
from .plan import Plan


class Verdict(Record):
    """A pass, or a failure with its cause. Callers see it as an `Attempt`."""

    candidate: Candidate
    cause: Cause | None = None  # None for a pass
    culprit: LoadedLibrary | None = None  # the loaded library that is to blame

    # From a child
    plan: Plan | None = None  # the plan that passed
    answers: tuple[object, ...] = ()  # the value of each check
    output: str = ""
    hazards: tuple[str, ...] = ()
    failed_file: str | None = None  # the file of the plan that did not open, unless it hung
    suspects: tuple[str, ...] = ()  # the dependencies that came with an open that crashed
    refusal: StepError | None = None  # the system loader's error, if it refused `failed_file`
    added: tuple[str, ...] = ()  # the files that the plan's opens brought in
    events: Sequence[object] = ()  # what the child reported while it imported a module

    # From the load
    version: str | None = None
    cuda: int | None = None
    loaded_copy: LoadedLibrary | None = None  # set if the snapshot already has the candidate
    skipped_preload: str | None = None  # a dependency that failed, before another plan passed

    @property
    def passed(self) -> bool:
        """Whether the host may load the candidate."""
        return self.cause is None

    @property
    def symptom(self) -> Cause | None:
        """The failure as it showed, before a culprit was found for it."""
        return self.cause.symptom if isinstance(self.cause, Interference) else self.cause

    @property
    def is_unproven(self) -> bool:
        """Whether the child could not be made enough like the host to tell."""
        return isinstance(self.cause, Unproven)

    @property
    def reused_copy(self) -> LoadedLibrary | None:
        """The candidate as the host has it, unless only an earlier member's plan brings it in."""
        return self.loaded_copy if self.candidate.found_via == "loaded" else None

    def under_strict(self) -> Verdict:
        """Return the verdict for a strict caller, to whom a hazard is a failure."""
        if self.passed and self.hazards:
            return self._replace(cause=Hazardous(self.hazards), plan=None)
        return self


def passing(verdicts: Sequence[Verdict]) -> Verdict | None:
    """Return the pass among one target's verdicts. A pass ends the search, so it is the last."""
    return verdicts[-1] if verdicts and verdicts[-1].passed else None
