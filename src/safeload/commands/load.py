"""The loading calls. Each borrows a mirror, runs the engine, and reports the verdicts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..advice.report import CallLog, attempts_for, warn_of_mismatches
from ..base.errors import (
    LoadError,
    NotFoundError,
    ProbeUnavailableError,
    SafeloadError,
    own_errors_as_unavailable,
)
from ..base.log import INFO, WARNING
from ..base.results import Attempt, Candidate, Library, ProbeResult
from ..base.shadows import StandardLibraryFirst
from ..catalog.search import cuda_of_path
from ..engine import load as engine
from ..engine.children.mirror import Mirror
from ..engine.children.pool import Pool as Pool
from ..engine.choice.candidates import Candidates, best_first
from ..engine.host import Host
from ..engine.load import Choice
from ..engine.request import Request
from ..engine.state import state
from ..engine.trial.opinions import Context
from ..engine.turns import share
from ..engine.verdict import Verdict, passing
from ..parent import Waiting, never
from ..system import native

_AS_A_LOAD_DOES = Waiting(counts_time_in_queue=True)


def load(request: Request, pool: Pool) -> Library:
    """Load a library, or raise."""
    return already_met(request) or load_all([request], pool)[0]


def already_met(request: Request) -> Library | None:
    """Return the library that met an equal request earlier. A check is always run again."""
    if request.check:
        return None
    return state.met_requests.get(_key(request))


def load_all(
    requests: Sequence[Request], pool: Pool, is_cancelled: Callable[[], bool] = never
) -> list[Library]:
    """Load one library for each request, or raise."""
    if not requests:
        return []
    waiting = Waiting(is_cancelled, counts_time_in_queue=True)
    with own_errors_as_unavailable(), pool.borrow(waiting) as mirror:
        return share(requests, lambda: _load_and_report(requests, mirror), is_cancelled)


def _load_and_report(requests: Sequence[Request], mirror: Mirror) -> list[Library]:
    log = CallLog(failure=INFO)  # the caller gets an exception, and may well expect one
    with log.if_no_verdict([request.target.name for request in requests]):
        choices, host = engine.load(requests, mirror)
    is_loaded = choices[-1].passed
    if is_loaded:
        log.failure = WARNING  # nothing else tells of a copy that was passed over
        warn_of_mismatches(choices, host)
    for choice in choices:
        log.choice(choice, is_loaded)
    if not is_loaded:
        raise _error_for(choices[-1])
    return list(map(_library_for, choices))


def _library_for(choice: Choice) -> Library:
    """Return the library that a commit has loaded, and keep it for `already_met`."""
    verdict = choice.chosen
    path, reused = verdict.candidate.path, verdict.reused_copy
    handle = native.pin(reused.loaded_as if reused else path, False)
    assert handle, f"{path} is not loaded"
    library = Library(
        name=choice.request.target.name,
        path=path,
        handle=handle,
        version=verdict.selection.version,
        found_via=verdict.candidate.found_via,
        reused=reused is not None,
        attempts=attempts_for(choice.verdicts),
        cdll=native.as_cdll(path, handle),
    )
    state.met_requests[_key(choice.request)] = library._replace(
        found_via="loaded", reused=True, attempts=(Attempt(path, "loaded", "ok"),)
    )
    return library


def load_first(requests: Sequence[Request], pool: Pool) -> Library:
    """Return the first target's library that loads, with the attempts on every target tried."""
    errors: list[SafeloadError] = []
    attempts: tuple[Attempt, ...] = ()
    for request in requests:
        try:
            library = load(request, pool)
        except (LoadError, ProbeUnavailableError) as error:
            errors.append(error)
            attempts += error.attempts if isinstance(error, LoadError) else ()
        else:
            return library._replace(attempts=attempts + library.attempts)

    names = ", ".join(request.target.name for request in requests)
    text = "\n".join([f"cannot load any of {names}", *map(str, errors)])
    if any(isinstance(error, ProbeUnavailableError) for error in errors):
        raise ProbeUnavailableError(text)
    raise LoadError(text, attempts) if attempts else NotFoundError(text)


def dry_run(
    request: Request, pool: Pool, waiting: Waiting = _AS_A_LOAD_DOES
) -> tuple[Verdict, ...]:
    """Return the verdicts that a load would reach, and load nothing."""
    log = CallLog(failure=INFO)
    # The child ends up with more than the host, so it is not kept.
    with own_errors_as_unavailable(), pool.borrow(waiting, keeps_child=False) as mirror:
        with log.if_no_verdict([request.target.name]):
            context = Context(Host.this_process(), mirror, request.timeout)
            choice = engine.choose(Candidates(request, context, ruled_out={}))
        log.choice(choice, is_loaded=False)
        if not choice.passed and any(verdict.is_unproven for verdict in choice.verdicts):
            raise _error_for(choice)
        return choice.verdicts


def probe_result(verdicts: Sequence[Verdict]) -> ProbeResult:
    """Turn a dry run's verdicts into what `safeload.probe` returns."""
    with own_errors_as_unavailable():
        attempts = attempts_for(verdicts)
    chosen = passing(verdicts)
    if chosen:
        return ProbeResult(True, chosen.candidate.path, chosen.selection.version, attempts)
    return ProbeResult(False, None, None, attempts)


def find(request: Request) -> list[Candidate]:
    """List the files that a load would try, best first."""
    with own_errors_as_unavailable():
        if request.cuda is None:
            loaded_majors = Host.this_process().cuda_majors()
            return list(best_first(request.target, request.search, loaded_majors))
        found = best_first(request.target, request.search, [request.cuda])
        return [each for each in found if cuda_of_path(each.path) in (None, request.cuda)]


def _error_for(choice: Choice) -> SafeloadError:
    with StandardLibraryFirst():  # a healthy load does not need it
        from ..advice.errors import error_for

    return error_for(choice.request, choice.verdicts)


def _key(request: Request) -> object:
    target = request.target
    path = target.file.path if target.file else None
    return target.name, path, request.version, request.cuda, request.symbols, request.is_global


class _NotInAsyncioError(SafeloadError, RuntimeError):
    """`aload` is being run by another event loop, or by none."""


async def aload(request: Request, pool: Pool) -> Library:
    """Load on a thread of its own, so that neither the event loop nor its executor is blocked.

    The thread borrows the mirror, and so ends the child even if this coroutine is never resumed.
    """
    if library := already_met(request):
        return library
    with own_errors_as_unavailable(), StandardLibraryFirst():  # only `aload` needs these
        import asyncio
        from concurrent.futures import Future
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        raise _NotInAsyncioError(
            "aload needs a running asyncio loop. Elsewhere, call safeload.load on a worker thread."
        ) from None
    is_cancelled = threading.Event()
    # An error travels as the result, because asyncio gives some kinds of error other meanings.
    done: Future[Library | BaseException] = Future()

    def work() -> None:
        try:
            (library,) = load_all([request], pool, is_cancelled.is_set)
        except BaseException as error:
            done.set_result(error)
        else:
            done.set_result(library)

    done.set_running_or_notify_cancel()
    try:
        with full_stacks():  # since constructors run on the thread
            threading.Thread(target=work, name="safeload", daemon=True).start()
    except RuntimeError as error:
        raise ProbeUnavailableError(f"no verdict: {error}") from error
    try:
        result = await asyncio.wrap_future(done)
    except asyncio.CancelledError:
        is_cancelled.set()
        await asyncio.wrap_future(done)  # this takes a moment, after which the child is gone
        raise
    if isinstance(result, BaseException):
        raise result
    return result


@contextmanager
def full_stacks() -> Iterator[None]:
    """Give the threads that a `with` block starts as much stack as the main thread has."""
    with state.lock:  # the size is one setting for the whole process
        usual_size = threading.stack_size(native.main_stack_size())
        try:
            yield
        finally:
            threading.stack_size(usual_size)
