"""The engine's entry points. Each is given a mirror, which stays its caller's to end."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from ..advice import attempts_for
from ..base.errors import ProbeUnavailableError, SafeloadError, own_errors_as_unavailable
from ..base.log import INFO
from ..base.results import Attempt, Library, ProbeResult
from . import concurrency
from .choice import Choice
from .commit import HostChanged, HostRefused
from .host import HostSnapshot
from .load import load
from .log import CallLog, warn_of_doubts
from .mirror import Mirror
from .request import Request
from .state import state
from .trial import Trial
from .verdict import Verdict, passing

MAX_ROUNDS = 4


def already_met(request: Request) -> Library | None:
    """Return the library that met an equal request earlier. A check is always run again."""
    if request.check:
        return None
    return state.met_requests.get(_key(request))


def load_all(requests: Sequence[Request], mirror: Mirror) -> list[Library]:
    """Load one library for each request, or raise."""
    if not requests:
        return []

    def work() -> list[Library]:
        choices = _logged(requests, lambda: _load_in_rounds(requests, mirror), CallLog())
        if not choices[-1].passed:
            raise _error_for(choices[-1])
        return [_remember(choice) for choice in choices]

    with own_errors_as_unavailable():
        return concurrency.share(requests, work, mirror.is_cancelled)


def dry_run(request: Request, mirror: Mirror) -> tuple[Verdict, ...]:
    """Return the verdicts that a load would reach. The child is then unfit for another call."""

    def work() -> list[Choice]:
        return [load(Trial(request, HostSnapshot.take(), mirror, {}), dry_run=True)]

    with own_errors_as_unavailable():
        (choice,) = _logged([request], work, CallLog(failure=INFO))
        if not choice.passed and any(verdict.is_unproven for verdict in choice.verdicts):
            raise _error_for(choice)
        return choice.verdicts


def probe_result(verdicts: Sequence[Verdict]) -> ProbeResult:
    """Turn a dry run's verdicts into what `safeload.probe` returns."""
    with own_errors_as_unavailable():
        attempts = attempts_for(verdicts)
    chosen = passing(verdicts)
    if chosen:
        return ProbeResult(True, chosen.candidate.path, chosen.version, attempts)
    return ProbeResult(False, None, None, attempts)


def _logged(
    requests: Sequence[Request], choose: Callable[[], list[Choice]], log: CallLog
) -> list[Choice]:
    """Call `choose`, and log its verdicts, or that it reached none."""
    with log.if_no_verdict([request.target.name for request in requests]):
        choices = choose()
    for choice in choices:
        log.choice(choice)
    return choices


def _load_in_rounds(requests: Sequence[Request], mirror: Mirror) -> list[Choice]:
    """Load, and start over with a new snapshot whenever the commit cannot go ahead."""
    ruled_out: dict[str, Verdict] = {}
    turn: AbstractContextManager[None] = nullcontext()  # the first round waits for no other load
    rounds = 0
    while rounds < MAX_ROUNDS:
        with turn:
            started, commits_before = time.monotonic(), state.commit_count
            snapshot = HostSnapshot.take()
            try:
                choices = _load_once(requests, snapshot, mirror, ruled_out)
            except HostRefused as refusal:
                ruled_out[refusal.verdict.candidate.path] = refusal.verdict
            except HostChanged:
                # Don't count retries caused by another thread's successful load.
                if state.commit_count == commits_before:
                    rounds += 1
            else:
                if choices[-1].passed:
                    warn_of_doubts(choices, snapshot)
                return choices
        mirror.end_child()
        # The next round should take about as long as this one.
        turn = concurrency.retry_turn(1 + 2 * (time.monotonic() - started), mirror)

    names = ", ".join(request.target.name for request in requests)
    raise ProbeUnavailableError(
        f"no verdict on {names}: its files, or this process's libraries, "
        f"changed during each of {MAX_ROUNDS} probes"
    )


def _load_once(
    requests: Sequence[Request],
    snapshot: HostSnapshot,
    mirror: Mirror,
    ruled_out: Mapping[str, Verdict],
) -> list[Choice]:
    if len(requests) == 1:
        return [load(Trial(requests[0], snapshot, mirror, ruled_out))]

    from .sets import SetLoad

    return SetLoad(requests, snapshot, mirror, ruled_out).load()


def _error_for(choice: Choice) -> SafeloadError:
    from ..advice.errors import error_for

    return error_for(choice.request, choice.verdicts)


def _remember(choice: Choice) -> Library:
    """Keep a committed choice for `already_met`, and return its library."""
    library = choice.library
    assert library is not None
    attempts = (Attempt(library.path, "loaded", "ok"),)
    reused = library._replace(found_via="loaded", reused=True, attempts=attempts)
    state.met_requests[_key(choice.request)] = reused
    return library


def _key(request: Request) -> object:
    target = request.target
    path = target.file.path if target.file else None
    return target.name, path, request.version, request.cuda, request.symbols, request.is_global
