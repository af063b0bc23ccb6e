"""Keeps concurrent loads from repeating each other's work.

Nothing here is needed for safety: the commit checks that a verdict covers what others have loaded.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..base.errors import SafeloadError
from ..base.results import Library
from ..parent import Cancelled
from .mirror import Mirror
from .request import Request
from .state import state

_POLL_SECONDS = 0.005


class PendingLoad:
    """A call that is in progress on some thread."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.targets = {(request.target.name, request.target.file) for request in requests}
        self.thread = threading.get_ident()
        self.is_done = False
        self.result: list[Library] | SafeloadError | None = None  # None if it was interrupted


def share(
    requests: Sequence[Request], work: Callable[[], list[Library]], is_cancelled: Callable[[], bool]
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
    with state.pending_lock:
        _drop_finished_loads()
        for other in state.pending:
            if other.thread != own.thread and not other.targets.isdisjoint(own.targets):
                return other
        state.pending.append(own)
        return None


def _drop_finished_loads() -> None:
    with state.pending_lock:
        state.pending = [load for load in state.pending if not load.is_done]


def _result_of(result: list[Library] | SafeloadError) -> list[Library]:
    if isinstance(result, SafeloadError):
        import copy

        raise copy.copy(result)  # a traceback belongs to one thread
    return result


@contextmanager
def retry_turn(seconds: float, mirror: Mirror) -> Iterator[None]:
    """Wait for the turn to probe again, and keep that turn for at most `seconds`.

    Each commit voids every other probe in progress. If all of those started over at once, N loads
    would take N²/2 children. In turns they take 2N. The limit keeps a hang from holding others up.
    """
    while state.turn_holder is not mirror:
        await_turn(mirror)
        with state.pending_lock:
            if _is_turn_free():
                state.turn_holder, state.turn_ends = mirror, time.monotonic() + seconds
    try:
        yield
    finally:
        with state.pending_lock:
            if state.turn_holder is mirror:
                state.turn_holder = None


def await_turn(mirror: Mirror) -> None:
    """Wait while another load has the turn. Quick loads would otherwise starve a slow one."""
    while state.turn_holder is not mirror and not _is_turn_free():
        _pause(mirror.is_cancelled)


def _is_turn_free() -> bool:
    return state.turn_holder is None or time.monotonic() >= state.turn_ends


def _pause(is_cancelled: Callable[[], bool]) -> None:
    # Not an Event: under eventlet, one cannot be shared between threads and greenlets.
    if is_cancelled():
        raise Cancelled
    time.sleep(_POLL_SECONDS)
