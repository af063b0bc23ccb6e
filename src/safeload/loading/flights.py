"""Concurrent loads of one library share one probe. Loads of different ones do not wait."""

from __future__ import annotations

import _thread
import os

from ..errors import SafeloadError
from ..parent import TICK, Cancelled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from ..request import Request
    from ..results import Library


class _Flight:
    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.names = {(r.target.name, r.target.file) for r in requests}
        self.thread = _thread.get_ident()
        self.outcome: list[Library] | SafeloadError | None = None  # None if it was interrupted
        self.in_the_air = _thread.allocate_lock()
        self.in_the_air.acquire()


_lock = _thread.RLock()
_flights: list[_Flight] = []


def share(
    requests: Sequence[Request], work: Callable[[], list[Library]], cancelled: Callable[[], bool]
) -> list[Library]:
    ours = _Flight(requests)
    try:
        while theirs := _take_off(ours):
            while not theirs.in_the_air.acquire(timeout=TICK):
                if cancelled():
                    raise Cancelled
            theirs.in_the_air.release()
            if theirs.requests == requests and theirs.outcome is not None:
                if isinstance(theirs.outcome, SafeloadError):
                    import copy

                    raise copy.copy(theirs.outcome)  # a traceback belongs to one thread
                return theirs.outcome
        ours.outcome = libraries = work()
        return libraries
    except SafeloadError as error:
        ours.outcome = error
        raise
    finally:
        with _lock:
            if ours in _flights:
                _flights.remove(ours)
        ours.in_the_air.release()


def _take_off(ours: _Flight) -> _Flight | None:
    """Register our flight, unless there is one to wait for. A thread never waits for itself."""
    with _lock:
        for flight in _flights:
            if flight.thread != ours.thread and not flight.names.isdisjoint(ours.names):
                return flight
        _flights.append(ours)
        return None


def _after_fork() -> None:
    global _lock
    _lock = _thread.RLock()
    _flights.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
