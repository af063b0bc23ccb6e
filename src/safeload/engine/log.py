"""Writes one log record for each verdict of a call, and warnings about what was loaded."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .. import catalog
from ..advice import explain
from ..base import log
from ..base.errors import ProbeUnavailableError, own_errors_as_unavailable
from .choice import Choice
from .host import HostSnapshot
from .verdict import Verdict, passing


class CallLog:
    """The log of one call, with the level of its routine records and of its failures.

    A call that only asks a question logs its failures at INFO, since its caller gets the answer.
    """

    def __init__(self, routine: int = log.INFO, failure: int = log.WARNING) -> None:
        self.routine = routine
        self.failure = failure
        self._started = time.monotonic()

    def choice(self, choice: Choice) -> None:
        """Log the verdict on each of a target's candidates, or that it has none."""
        request = choice.request
        if not choice.verdicts:
            name = request.target.name
            self._write(f"{name}: not found", name, None, "not-found", self.failure)
        # A caller who asks for a release expects other releases to be passed over.
        is_filtering = bool(choice.passed and (request.version or request.cuda))
        is_loaded = choice.library is not None
        self.verdicts(request.target.name, choice.verdicts, is_loaded, is_filtering)

    def verdicts(
        self, target: str, verdicts: Sequence[Verdict], is_loaded: bool, is_filtering: bool = False
    ) -> None:
        """Log each verdict. `is_loaded` says that the host has loaded the one that passed."""
        for verdict in verdicts:
            if verdict.passed:
                self._log_pass(target, verdict, is_loaded)
                continue
            explanation = explain(verdict)
            action = "passed over" if passing(verdicts) else "cannot load"
            text = f"{target}: {action} {verdict.candidate.path} ({explanation.status}): "
            text += ". ".join([explanation.problem, *explanation.conclusions])
            is_expected = is_filtering and explanation.status == "rejected" and not verdict.hazards
            level = self.routine if is_expected else self.failure
            self._write(text, target, verdict, explanation.status, level)

    @contextmanager
    def if_no_verdict(self, targets: Sequence[str]) -> Iterator[None]:
        """Log a record for each target if the `with` block cannot reach a verdict."""
        try:
            with own_errors_as_unavailable():
                yield
        except ProbeUnavailableError as error:
            for target in targets:
                self.no_verdict(target, str(error), self.failure)
            raise

    def no_verdict(self, target: str, reason: str, level: int) -> None:
        """Log that a target has no verdict."""
        self._write(f"{target}: {reason}", target, None, "no-verdict", level)

    def _log_pass(self, target: str, verdict: Verdict, is_loaded: bool) -> None:
        if not is_loaded:
            action = "would load"
        elif verdict.reused_copy:
            action = "reused"
        else:
            action = "loaded"
        name = f"{target} {verdict.version}" if verdict.version else target
        origin = f"{verdict.candidate.path} ({verdict.candidate.found_via})"
        text = f"{action} {name} from {origin} in {self._seconds() * 1000:.0f} ms"
        doubts = explain(verdict).problem
        if doubts:
            text += f": {doubts}"
        level = log.WARNING if is_loaded and doubts else self.routine
        self._write(text, target, verdict, "ok", level)

    def _write(
        self, message: str, target: str, verdict: Verdict | None, status: str, level: int
    ) -> None:
        facts = {
            "target": target,
            "path": verdict.candidate.path if verdict else None,
            "status": status,
            "hazards": verdict.hazards if verdict else (),
            "seconds": self._seconds(),
        }
        log.write(level, message, safeload=facts)

    def _seconds(self) -> float:
        return time.monotonic() - self._started


def warn_of_doubts(choices: Sequence[Choice], snapshot: HostSnapshot) -> None:
    """Warn of a loaded library whose file has changed, or whose CUDA major does not fit."""
    majors = snapshot.cuda_majors()
    for choice in choices:
        name, verdict = choice.request.target.name, choice.chosen
        path, cuda = verdict.candidate.path, verdict.cuda
        if verdict.reused_copy and verdict.reused_copy.deleted:
            log.warn_once(f"{name}: reusing {path} as it was before it changed on disk")
        if cuda is None or verdict.reused_copy or choice.request.cuda:
            continue
        if majors and cuda not in majors:
            log.warn(f"{name}: {path} is for CUDA {cuda}, beside CUDA {max(majors)}")
        elif driver := catalog.driver_too_old_for(cuda):
            log.warn(f"{name}: {path} is for CUDA {cuda}, too new for {driver}")
        majors.add(cuda)
