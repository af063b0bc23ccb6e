"""Which of the host's libraries makes the difference, found by replaying fewer of them."""

from __future__ import annotations

import os
import time

from .. import catalog
from ..parent import Cancelled
from ..results import Candidate
from . import remedies
from .mirror import Mirror
from .order import replay_order
from .scene import Scene
from .trial import Trial

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from ..already_loaded import LoadedLibrary
    from ..parent import Step
    from ..request import Request
    from ..results import Attempt
    from .verdict import Verdict

    # Given libraries to replay and a timeout: the steps that then pass, or None if they fail.
    Experiment = Callable[[Mirror, Sequence[LoadedLibrary], float], Sequence[Step] | None]

_MAY_BE_THE_HOSTS_FAULT = ("crashed", "exited", "timeout", "undefined-symbol", "load-error")


class Inquiry:
    """Every search for a culprit after one failed call, which together get one more `timeout`."""

    def __init__(self, scene: Scene, timeout: float, cancelled: Callable[[], bool]) -> None:
        self._scene = scene
        self._deadline = time.monotonic() + timeout
        self._cancelled = cancelled

    def of_load(self, request: Request, verdict: Verdict) -> Verdict:
        attempt = verdict.attempt
        candidate = Candidate(attempt.path, attempt.found_via)
        check = request.check if verdict.needs_check else None
        bare = request._replace(version=None, cuda=None, symbols=(), check=check)

        def load(
            mirror: Mirror, host: Sequence[LoadedLibrary], seconds: float
        ) -> list[Step] | None:
            plan = Trial(bare._replace(timeout=seconds), Scene(host), mirror).run(candidate).plan
            return [("open", *each) for each in plan.opens] if plan else None

        if attempt.found_via == "loaded":
            return verdict
        return verdict._replace(attempt=self.explain(attempt, load, "load it"))

    def explain(self, attempt: Attempt, experiment: Experiment, action: str) -> Attempt:
        """`attempt`, with its culprit and a remedy if a library of the host's is to blame."""
        if attempt.culprit or attempt.status not in _MAY_BE_THE_HOSTS_FAULT:
            return attempt
        mirror = Mirror()
        mirror.cancelled = lambda: self._cancelled() or time.monotonic() > self._deadline
        culprit = helps = None
        try:
            suspects = self._scene.closure(self._scene.residents)
            # A hang uses up all the time that it is given, so each run gets only a share.
            runs = len(suspects).bit_length() + 3 if attempt.status == "timeout" else 1
            seconds = (self._deadline - time.monotonic()) / runs
            if seconds > 0 and (alone := experiment(mirror, [], seconds)):
                culprit = self._bisect(suspects, lambda host: not experiment(mirror, host, seconds))
                helps = self._going_first_helps(mirror, alone, seconds) if culprit else None
        except Cancelled:
            if self._cancelled():
                raise
        finally:
            mirror.close()
        return _accuse(attempt, culprit, action, helps) if culprit else attempt

    def _bisect(
        self, suspects: list[LoadedLibrary], fails: Callable[[list[LoadedLibrary]], bool]
    ) -> LoadedLibrary | None:
        """The first suspect that brings the failure back. Each comes after its dependencies."""
        passing, failing = 0, len(suspects) + 1  # so a failure that does not recur blames nobody
        while failing - passing > 1:
            middle = (passing + failing) // 2
            chosen = {resident.path for resident in suspects[:middle]}
            if fails([resident for resident in self._scene.residents if resident.path in chosen]):
                failing = middle
            else:
                passing = middle
        return suspects[failing - 1] if failing <= len(suspects) else None

    def _going_first_helps(self, mirror: Mirror, steps: Sequence[Step], seconds: float) -> bool:
        mirror.follow(self._scene.residents, seconds)
        host = [r for r in self._scene.residents if r not in mirror.absent]
        replay = [("replay", os.fsencode(r.path), scope) for r, scope in replay_order(host)]
        return mirror.run([], [*steps, *replay], seconds).failure is None


def _accuse(attempt: Attempt, culprit: LoadedLibrary, action: str, helps: bool | None) -> Attempt:
    apart = "use it in a process of its own, as with safeload.run_isolated"
    if helps:
        fix = f"{action} before whatever loads {culprit.path}"
    else:
        fix = apart if helps is None else f"they fail in either order, so {apart}"
    named = catalog.describe(culprit.intact) if culprit.intact else culprit.path
    finding = remedies.with_fix(f"It works in an empty process, but not beside {named}", fix)
    symptom = attempt.message.partition(remedies.FIX)[0]
    return attempt._replace(culprit=culprit.path, message=f"{symptom}\n{finding}")
