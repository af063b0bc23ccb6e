"""How concurrent loads take turns.

The turns are not needed for safety: the commit checks that a verdict covers every other load.
"""

from __future__ import annotations

import copy
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..base.errors import SafeloadError
from ..base.results import Library
from ..parent import Cancelled
from .request import Request
from .state import PendingLoad, state

_POLL_SECONDS = 0.005
_MAX_SILENT_SECONDS = 3

IsCancelled = Callable[[], bool]


def share(
    requests: Sequence[Request], work: Callable[[], list[Library]], is_cancelled: IsCancelled
) -> list[Library]:
    """Call `work` once no other thread is loading these targets, or take that thread's result."""
    own = PendingLoad(requests)
    try:
        while other := _register_unless_taken(own):
            while not other.is_done:
                _pause(is_cancelled)
            if other.requests == requests and other.result is not None:
                return _result_of(other.result)
        libraries = own.result = work()
        return libraries
    except SafeloadError as error:
        own.result = error
        raise
    finally:
        own.is_done = True
        _drop_finished_loads()


def _register_unless_taken(own: PendingLoad) -> PendingLoad | None:
    """Register a load, or return the other thread's load that it must wait for."""
    with state.lock:
        _drop_finished_loads()
        for other in state.pending:
            if other.thread != own.thread and not other.targets.isdisjoint(own.targets):
                return other
        state.pending.append(own)
        return None


def _drop_finished_loads() -> None:
    with state.lock:
        state.pending = [load for load in state.pending if not load.is_done]


def _result_of(result: list[Library] | SafeloadError) -> list[Library]:
    if isinstance(result, SafeloadError):
        raise copy.copy(result)  # a traceback belongs to one thread
    return result


@contextmanager
def retry_turn(seconds: float, is_cancelled: IsCancelled) -> Iterator[None]:
    """Wait for the turn to probe again, and keep that turn for at most `seconds`.

    Each commit invalidates every other probe in progress. If all of those started over at once,
    N loads would take N²/2 children. In turns they take 2N. The time limit keeps a hanging library
    from holding the other loads up.
    """
    thread = threading.get_ident()
    while state.turn_holder != thread:
        await_turn(is_cancelled)
        with state.lock:
            if _is_turn_free():
                state.turn_holder, state.turn_ends = thread, time.monotonic() + seconds
    try:
        yield
    finally:
        with state.lock:
            if state.turn_holder == thread:
                state.turn_holder = None


def await_turn(is_cancelled: IsCancelled) -> None:
    """Wait while another thread has the turn. Quick loads would otherwise starve a slow one."""
    while state.turn_holder != threading.get_ident() and not _is_turn_free():
        _pause(is_cancelled)


@contextmanager
def guards_turn() -> Iterator[IsCancelled]:
    """Wait for the guard's child, as a thread would wait for the system loader's lock.

    This yields the function that the holder must call while it waits for a child. A holder that
    stays silent may be waiting for an import lock of this thread's. This thread then goes on
    without the turn, and so with a child of its own.
    """

    def beat() -> bool:
        state.guard_heartbeats += 1
        return False

    lock, silent_seconds = state.guard_lock, 0
    try:  # before the lock is taken, so that Ctrl-C cannot leave it held
        while silent_seconds < _MAX_SILENT_SECONDS:
            heartbeats = state.guard_heartbeats
            if lock.acquire(timeout=1):
                beat()
                break
            # Polls are counted, and not the clock: a slow constructor holds the GIL all the while.
            silent_seconds = silent_seconds + 1 if heartbeats == state.guard_heartbeats else 0
        yield beat
    finally:
        try:  # noqa: SIM105  # `suppress` would run Python code first, which Ctrl-C can interrupt
            lock.release()
        except RuntimeError:
            pass  # the lock was not taken


def _is_turn_free() -> bool:
    return state.turn_holder is None or time.monotonic() >= state.turn_ends


def _pause(is_cancelled: IsCancelled) -> None:
    # Not an Event: under eventlet, one cannot be shared between threads and greenlets.
    if is_cancelled():
        raise Cancelled
    time.sleep(_POLL_SECONDS)
