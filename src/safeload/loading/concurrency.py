"""Concurrent loads of one library share one probe. Loads of different libraries do not wait."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from ..errors import SafeloadError
from ..parent import TICK, Cancelled
from ..request import Request
from ..results import Library
from .state import state


class PendingLoad:
    """A call that is in progress on some thread."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.targets = {(request.target.name, request.target.file) for request in requests}
        self.thread = threading.get_ident()
        self.is_done = threading.Event()
        self.result: list[Library] | SafeloadError | None = None  # None if it was interrupted


def share(
    requests: Sequence[Request], work: Callable[[], list[Library]], is_cancelled: Callable[[], bool]
) -> list[Library]:
    """Call `work` once no other thread is loading these targets, or take that thread's result."""
    own = PendingLoad(requests)
    try:
        while other := _register_unless_taken(own):
            while not other.is_done.wait(TICK):
                if is_cancelled():
                    raise Cancelled
            if other.requests == requests and other.result is not None:
                return _result_of(other.result)
        libraries = own.result = work()
        return libraries
    except SafeloadError as error:
        own.result = error
        raise
    finally:
        with state.pending_lock:
            if own in state.pending:
                state.pending.remove(own)
        own.is_done.set()


def _register_unless_taken(own: PendingLoad) -> PendingLoad | None:
    """Register a load, or return the other thread's load that it must wait for."""
    with state.pending_lock:
        for other in state.pending:
            if other.thread != own.thread and not other.targets.isdisjoint(own.targets):
                return other
        state.pending.append(own)
        return None


def _result_of(result: list[Library] | SafeloadError) -> list[Library]:
    if isinstance(result, SafeloadError):
        import copy

        raise copy.copy(result)  # a traceback belongs to one thread
    return result
