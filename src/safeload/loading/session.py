"""One call from start to end: look at the host, choose, look again, load."""

from __future__ import annotations

import _thread
import os
import time

from .. import already_loaded, catalog
from .._util.log import info, warn, warn_once
from .._util.shortages import os_errors_as_unavailable
from ..errors import ProbeUnavailableError
from ..parent import Cancelled
from ..results import Attempt, Candidate, ProbeResult
from . import commit, flights, report
from .dependencies import Dependencies
from .mirror import Mirror
from .scene import Scene
from .selection import select
from .verdict import Judge, Verdict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..request import Request
    from ..results import Library
    from .choice import Choice

MAX_ROUNDS = 4

_commit_lock = _thread.RLock()
_commits = 0
_settled: dict[object, Library] = {}  # a library stays loaded, so a request stays met


def already_met(request: Request) -> Library | None:
    return None if request.check else _settled.get(_key(request))


def _key(request: Request) -> object:
    target = request.target
    file = target.file.path if target.file else None
    return target.name, file, request.version, request.cuda, request.symbols, request.is_global


def probe(request: Request, mirror: Mirror) -> ProbeResult:
    with os_errors_as_unavailable():
        try:
            (choice,) = select([request], Scene(already_loaded.libraries()), mirror, {})
        finally:
            mirror.close()  # it holds a library that the host does not
        if verdict := choice.passed:
            return ProbeResult(True, verdict.attempt.path, verdict.version, choice.attempts)
        if any(verdict.is_unproven for verdict in choice.verdicts):
            raise report.error_for(choice)
        return ProbeResult(False, None, None, choice.attempts)


def load(requests: Sequence[Request], mirror: Mirror) -> list[Library]:
    """Afterwards the mirror is closed, unless it is warm and all went well."""

    def work() -> list[Library]:
        libraries = _load(requests, mirror)
        for request, library in zip(requests, libraries, strict=True):
            attempts = (Attempt(library.path, "loaded", "ok"),)
            again = library._replace(found_via="loaded", reused=True, attempts=attempts)
            _settled[_key(request)] = again
        return libraries

    try:
        with os_errors_as_unavailable():
            return flights.share(requests, work, mirror.cancelled) if requests else []
    except BaseException:
        mirror.close()
        raise


def _load(requests: Sequence[Request], mirror: Mirror) -> list[Library]:
    global _commits
    started, rounds = time.monotonic(), 0
    banned: dict[str, Verdict] = {}
    while rounds < MAX_ROUNDS:
        commits, scene = _commits, Scene(already_loaded.libraries())
        choices = select(requests, scene, mirror, banned)
        if not choices[-1].passed:
            raise report.error_for(choices[-1])
        if not mirror.is_warm:
            mirror.close()  # first, so that it has let go of any lock that the library takes
        with _commit_lock:
            if mirror.cancelled():
                raise Cancelled
            try:
                holds = commit.still_holds(choices, scene, already_loaded.libraries())
                libraries = commit.commit(choices) if holds else None
            except commit.HostRefused as refused:
                verdict = _verdict_of_host(refused, scene)
                banned[verdict.attempt.path] = verdict
                mirror.close()
                continue
            # Losing a round to another thread's load is progress, and there are only so many.
            rounds += commits == _commits
            _commits += libraries is not None
        if libraries:
            _log(choices, scene, time.monotonic() - started)
            return libraries
        mirror.close()
    names = ", ".join(request.target.name for request in requests)
    raise ProbeUnavailableError(
        f"no verdict on {names}: its files, or this process's libraries, "
        f"changed during each of {MAX_ROUNDS} probes"
    )


def _verdict_of_host(refused: commit.HostRefused, scene: Scene) -> Verdict:
    passed = refused.choice.passed
    assert passed and passed.plan
    candidate = Candidate(passed.attempt.path, passed.attempt.found_via)
    judge = Judge(candidate, passed.plan, scene, Dependencies(refused.choice.request.search))
    return judge.refused(str(refused.error), refused.path)


def _log(choices: Sequence[Choice], scene: Scene, seconds: float) -> None:
    majors = scene.cuda_majors()
    for choice in choices:
        assert choice.passed
        request, (*skipped, chosen) = choice.request, choice.attempts
        name, version, cuda = request.target.name, choice.passed.version, choice.passed.cuda
        for attempt in skipped:
            is_filtered = attempt.status == "rejected" and (request.version or request.cuda)
            reason = attempt.message.partition("\n")[0]
            log = info if is_filtered else warn
            log(f"{name}: passed over {attempt.path} ({attempt.status}): {reason}")
        if chosen.message:
            warn(f"{name}: {chosen.message}")
        if choice.resident and choice.resident.deleted:
            warn_once(f"{name}: reusing {chosen.path} as it was before it changed on disk")
        if cuda and not choice.resident and not request.cuda:
            if majors and cuda not in majors:
                warn(f"{name}: {chosen.path} is for CUDA {cuda}, beside CUDA {max(majors)}")
            elif known := catalog.driver_too_old_for(cuda):
                warn(f"{name}: {chosen.path} is for CUDA {cuda}, too new for driver {known}")
            majors.add(cuda)
        info(
            f"{'reused' if choice.resident else 'loaded'} {name}{f' {version}' if version else ''} "
            f"from {chosen.path} ({chosen.found_via}) in {seconds * 1000:.0f} ms"
        )


def _after_fork() -> None:
    global _commit_lock
    _commit_lock = _thread.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
