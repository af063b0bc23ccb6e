"""What the loads of one process share, and how concurrent loads take turns.

The turns are not needed for safety: the commit checks that a verdict covers every other load.
"""

from __future__ import annotations

import _thread
import copy
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..base import forks
from ..base.errors import SafeloadError
from ..base.files import Identity
from ..base.results import Library
from ..parent import Cancelled
from .request import Request

_POLL_SECONDS = 0.005

IsCancelled = Callable[[], bool]


class PendingLoad:
    """A call that is in progress on some thread."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.targets = {(request.target.name, request.target.file) for request in requests}
        self.thread = threading.get_ident()
        self.is_done = False
        self.result: list[Library] | SafeloadError | None = None  # None if it was interrupted


class ProcessState:
    """What earlier loads have found out, and what keeps concurrent loads apart."""

    def __init__(self) -> None:
        # A library stays loaded, even in a fork, so these stay true.
        self.met_requests: dict[object, Library] = {}
        self.releases: dict[Identity, tuple[str | None, int | None]] = {}  # version, CUDA major
        self.importers: dict[Identity, str] = {}  # the package whose import loaded each file
        self.commit_count = 0
        self.forget_threads()

    def forget_threads(self) -> None:
        """Drop what other threads were doing. Those threads do not exist in a fork."""
        # These are real locks even under gevent and eventlet, whose thread pools may load too.
        self.commit_lock = _thread.RLock()
        self.lock = _thread.RLock()  # for everything else, and never held for long
        self.pending: list[PendingLoad] = []
        self.threads_in_guard: set[int] = set()  # the guard's own imports must not come back to it
        self.turn_holder: int | None = None  # a thread; see `retry_turn`
        self.turn_ends = 0.0


state = ProcessState()
forks.on_fork(state.forget_threads)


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


def _is_turn_free() -> bool:
    return state.turn_holder is None or time.monotonic() >= state.turn_ends


def _pause(is_cancelled: IsCancelled) -> None:
    # Not an Event: under eventlet, one cannot be shared between threads and greenlets.
    if is_cancelled():
        raise Cancelled
    time.sleep(_POLL_SECONDS)
