"""Lends a mirror to one call at a time, and keeps its child warm between calls."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ...base import forks
from ...base.errors import ignoring_own_errors
from ...parent import Child, Waiting
from ..state import state
from .mirror import Mirror


class Pool:
    """Keeps a child for `idle` seconds after each call. With `idle=0`, every call has its own.

    A call that finds the mirror in use gets another.
    With `has_timer`, a thread ends an idle child. Without, the child exits by itself, and is reaped
    by the next call. That suits a server that forks, and so must not have threads.
    """

    def __init__(
        self, idle: float = 0, has_timer: bool = True, first_child: Child | None = None
    ) -> None:
        self._first_child = first_child
        self._idle = min(idle, threading.TIMEOUT_MAX)
        self._has_timer = has_timer
        self._timer: threading.Timer | None = None
        # The mirror that is not lent out, by process id, since a fork must not use its parent's.
        # Whoever pops the mirror owns it. A lock could not be shared by threads and greenlets.
        self._free: dict[int, list[Mirror]] = {}
        state.pools.add(self)

    @contextmanager
    def borrow(self, waiting: Waiting, keeps_child: bool = True) -> Iterator[Mirror]:
        """Lend a mirror for one call. Its child is kept for the next, unless this call fails."""
        mirror = self._take() or Mirror()
        mirror.waiting, mirror.is_warm = waiting, keeps_child and self._idle > 0
        mirror.idle_seconds = None if self._has_timer else self._idle
        mirror.first_child, self._first_child = self._first_child, None
        try:  # with no ExitStack, which imports `inspect` from Python 3.15
            yield mirror
        except BaseException:
            with mirror:  # which ends the child
                raise
        else:
            if not mirror.keeps_child:
                mirror.end_child()
        finally:
            mirror.waiting = Waiting()
            self._give_back(mirror)

    def end_child(self) -> None:
        """End the child, unless a call is using it."""
        mirror = self._take()
        if mirror:
            try:
                mirror.end_child()
            finally:
                self._give_back(mirror)

    def close(self) -> None:
        """End the child, and keep none from now on."""
        self._idle = 0
        self.end_child()

    def _take(self) -> Mirror | None:
        forks.reset_if_forked()
        if os.getpid() not in self._free:
            self._free, self._timer = {os.getpid(): [Mirror()]}, None
        try:
            mirror = self._free[os.getpid()].pop()
        except IndexError:
            return None
        if self._timer:
            self._timer.cancel()
        return mirror

    def _give_back(self, mirror: Mirror) -> None:
        free = self._free.get(os.getpid())
        if free is None or free:  # another call's mirror got there first
            mirror.end_child()
            return
        has_child = mirror.child_pid is not None
        free.append(mirror)
        if has_child and not (self._idle > 0 and self._start_timer()):
            self.end_child()

    def _start_timer(self) -> bool:
        """Arrange for an idle child to end. Return False if that cannot be done."""
        if self._has_timer:
            self._timer = timer = threading.Timer(self._idle, self.end_child)
            timer.daemon = True
            try:
                timer.start()
            except RuntimeError:  # out of threads
                return False
        return True


@atexit.register
def _end_children() -> None:
    """Let the children exit normally. They would otherwise be killed, with no clean-up."""
    for pool in list(state.pools):
        with ignoring_own_errors():
            pool.end_child()
