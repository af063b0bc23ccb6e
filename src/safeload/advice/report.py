"""Reports verdicts: as the public `Attempt`s, and as one log record each."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

from .. import catalog
from ..base import log
from ..base.causes import ChildDeath
from ..base.errors import ProbeUnavailableError, own_errors_as_unavailable
from ..base.problems import Problem
from ..base.results import Attempt, Status
from ..base.shadows import StandardLibraryFirst
from ..base.text import printable_lines
from ..engine.choice import driver
from ..engine.host import Host
from ..engine.load import Choice
from ..engine.verdict import Verdict, passing
from ..parent import never
from . import with_status


def explain(verdict: Verdict) -> Problem:
    """Put a verdict into words. The problem's kind is the status, which may be "ok"."""
    if not (verdict.cause or verdict.hazards or verdict.selection.skipped_preload):
        return with_status("ok", "")
    with StandardLibraryFirst():  # a healthy load does not need it
        from . import messages

    if verdict.cause:
        return messages.explain_failure(verdict)
    return messages.explain_caveats(verdict.hazards, verdict.selection.skipped_preload)


def conclusions(problem: Problem) -> list[str]:
    """Return the lines that follow a headline, as an exception has them."""
    if not (problem.facts or problem.fixes):
        return []
    with StandardLibraryFirst():  # a healthy load does not need it
        from .rendering import Renderer

    return list(Renderer().details(problem.facts, problem.fixes, indent=""))


def attempts_for(verdicts: Iterable[Verdict]) -> tuple[Attempt, ...]:
    """Return the public form of each verdict."""
    return tuple(map(_attempt_for, verdicts))


def _attempt_for(verdict: Verdict) -> Attempt:
    problem = explain(verdict)
    death = verdict.symptom if isinstance(verdict.symptom, ChildDeath) else None
    return Attempt(
        path=verdict.candidate.path,
        found_via=verdict.candidate.found_via,
        status=cast(Status, problem.kind),
        message=printable_lines([problem.headline, *conclusions(problem)]),
        signal=death.signal if death else None,
        exit_code=death.exit_code if death else None,
        output=verdict.trial.output,
        culprit=verdict.culprit.path if verdict.culprit else None,
        hazards=verdict.hazards,
    )


class CallLog:
    """The log of one call, with the level of its routine records and of its failures.

    A failure that the caller hears of anyway is logged at INFO.
    """

    def __init__(self, routine: int = log.INFO, failure: int = log.WARNING) -> None:
        self.routine = routine
        self.failure = failure
        self._started = time.monotonic()

    def choice(self, choice: Choice, is_loaded: bool) -> None:
        """Log the verdict on each of a target's candidates, or that it has none."""
        request = choice.request
        if not choice.verdicts:
            name = request.target.name
            self._write(f"{name}: not found", name, None, "not-found", self.failure)
        # A caller who asks for a release expects other releases to be passed over.
        is_filtering = bool(choice.passed and (request.version or request.cuda))
        self.verdicts(request.target.name, choice.verdicts, is_loaded, is_filtering)

    def verdicts(
        self, target: str, verdicts: Sequence[Verdict], is_loaded: bool, is_filtering: bool = False
    ) -> None:
        """Log each verdict. `is_loaded` says that the host has loaded the one that passed."""
        for verdict in verdicts:
            if verdict.passed:
                self._log_pass(target, verdict, is_loaded)
                continue
            problem = explain(verdict)
            action = "passed over" if passing(verdicts) else "cannot load"
            path = verdict.candidate.path
            text = "" if target == path else f"{target}: "
            text += f"{action} {path} ({problem.kind}): "
            text += " | ".join([problem.headline, *map(str.strip, conclusions(problem))])
            is_expected = is_filtering and problem.kind == "rejected" and not verdict.hazards
            level = self.routine if is_expected else self.failure
            self._write(text, target, verdict, problem.kind, level)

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
        name = f"{target} {verdict.selection.version}" if verdict.selection.version else target
        origin = f"{verdict.candidate.path} ({verdict.candidate.found_via})"
        text = f"{action} {name} from {origin} in {self._seconds() * 1000:.0f} ms"
        caveats = explain(verdict).headline
        if caveats:
            text += f": {caveats}"
        level = log.WARNING if is_loaded and caveats else self.routine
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


def warn_of_mismatches(choices: Sequence[Choice], host: Host) -> None:
    """Warn about libraries that loaded, but that may not be what the caller expects.

    A reused library may have changed on disk since it was loaded. A new library may be for another
    CUDA major than the rest of the process, or for one that the driver cannot run. There is no
    warning about a major that the caller asked for. No child is started to ask the driver.
    """
    majors, ask_no_child = host.cuda_majors(), partial(driver.ask, is_worth_a_child=never)
    for choice in choices:
        name, verdict = choice.request.target.name, choice.chosen
        path, cuda = verdict.candidate.path, verdict.selection.cuda
        if verdict.reused_copy and verdict.reused_copy.deleted:
            log.warn_once(f"{name}: reusing {path} as it was before it changed on disk")
        if cuda is None or verdict.reused_copy or choice.request.cuda:
            continue
        if majors and cuda not in majors:
            log.warn(f"{name}: {path} is for CUDA {cuda}, beside CUDA {max(majors)}")
        elif too_old := catalog.driver_too_old_for(cuda, ask_no_child):
            log.warn(f"{name}: {path} is for CUDA {cuda}, too new for {too_old}")
        majors.add(cuda)
