"""What a successful load writes to the log."""

from __future__ import annotations

from collections.abc import Sequence

from .. import catalog
from .._util import log
from ..explain import explain
from ..planning.snapshot import HostSnapshot
from .choice import Choice


def log_load(choices: Sequence[Choice], snapshot: HostSnapshot, seconds: float) -> None:
    """Log each library that was loaded, what was passed over for it, and any doubt about it."""
    majors = snapshot.cuda_majors()
    for choice in choices:
        _log_passed_over(choice)
        _warn_of_doubts(choice, majors)

        name, verdict = choice.request.target.name, choice.chosen
        if verdict.version:
            name += f" {verdict.version}"
        action = "reused" if verdict.reused_copy else "loaded"
        origin = f"{verdict.candidate.path} ({verdict.candidate.found_via})"
        log.info(f"{action} {name} from {origin} in {seconds * 1000:.0f} ms")


def _log_passed_over(choice: Choice) -> None:
    request = choice.request
    for verdict in choice.verdicts[:-1]:
        explanation = explain(verdict)
        # A caller who asks for a release expects other releases to be passed over.
        is_expected = explanation.status == "rejected" and (request.version or request.cuda)
        write = log.info if is_expected else log.warn
        write(
            f"{request.target.name}: passed over {verdict.candidate.path} "
            f"({explanation.status}): {explanation.problem}"
        )


def _warn_of_doubts(choice: Choice, majors: set[int]) -> None:
    """Warn about the chosen library, and add its CUDA major to those that are loaded."""
    name, verdict = choice.request.target.name, choice.chosen
    path, cuda = verdict.candidate.path, verdict.cuda
    if verdict.skipped_preload:
        log.warn(f"{name}: {explain(verdict).problem}")
    if verdict.reused_copy and verdict.reused_copy.deleted:
        log.warn_once(f"{name}: reusing {path} as it was before it changed on disk")
    if cuda is None or verdict.reused_copy or choice.request.cuda:
        return
    if majors and cuda not in majors:
        log.warn(f"{name}: {path} is for CUDA {cuda}, beside CUDA {max(majors)}")
    elif driver := catalog.driver_too_old_for(cuda):
        log.warn(f"{name}: {path} is for CUDA {cuda}, too new for driver {driver}")
    majors.add(cuda)
