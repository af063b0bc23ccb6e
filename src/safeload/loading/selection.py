"""Choosing files for several requests, so that they work together."""

from __future__ import annotations

from ..results import Attempt
from .blame import Inquiry
from .choice import Choice, Chooser
from .verdict import Verdict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Mapping, Sequence

    from ..request import Request
    from .mirror import Mirror
    from .scene import Scene


def select(
    requests: Sequence[Request], scene: Scene, mirror: Mirror, banned: Mapping[str, Verdict]
) -> list[Choice]:
    """A passing choice for each request, or else choices that end with a failed one."""
    choices = _backtrack(requests, scene, mirror, dict(banned), ())
    majors = _majors(choices)
    if len(majors) > 1 and choices[-1].passed:
        for major in majors[1:]:  # a later member had no copy for the first one's CUDA
            other = _backtrack(requests, scene, mirror, dict(banned), [major])
            if other[-1].passed and len(_majors(other)) == 1:
                return other
    return choices


def _majors(choices: list[Choice]) -> list[int]:
    return list(dict.fromkeys(c.passed.cuda for c in choices if c.passed and c.passed.cuda))


def _backtrack(
    requests: Sequence[Request],
    scene: Scene,
    mirror: Mirror,
    banned: dict[str, Verdict],
    majors: Collection[int],
) -> list[Choice]:
    """When an earlier member's file is to blame for a later one's failure, do without it."""
    first_failure = None
    while True:
        choices = _in_order(requests, scene, mirror, banned, majors)
        if choices[-1].passed:
            return choices
        first_failure = first_failure or choices
        culprits = {attempt.culprit for attempt in choices[-1].attempts}
        blamed = [
            (path, verdict)
            for verdict in (choice.passed for choice in choices[:-1])
            if verdict and verdict.plan
            for file in verdict.plan.files
            if file.path in culprits
            for path in (file.path, verdict.attempt.path)  # a dependency first, then its user
            if path not in banned
        ]
        if not blamed:
            return first_failure
        path, verdict = blamed[0]
        reason = f"loads, but {choices[-1].request.target.name} does not load beside it"
        banned[path] = Verdict(Attempt(path, verdict.attempt.found_via, "rejected", reason))


def _in_order(
    requests: Sequence[Request],
    scene: Scene,
    mirror: Mirror,
    banned: Mapping[str, Verdict],
    majors: Collection[int],
) -> list[Choice]:
    choices: list[Choice] = []
    for request in requests:
        choice = Chooser(request, scene, mirror, banned).choose(majors)
        if not choice.passed:
            inquiry = Inquiry(scene, request.timeout, mirror.cancelled)
            verdicts = [inquiry.of_load(request, verdict) for verdict in choice.verdicts]
            return [*choices, choice._replace(verdicts=tuple(verdicts))]
        choices.append(choice)
        if choice.passed.plan:
            scene = scene.then(choice.passed.plan)
    return choices
