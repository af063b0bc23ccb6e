"""The guard's warm child, which all threads share."""

from __future__ import annotations

import atexit
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..base import forks
from ..engine.mirror import Mirror
from ..engine.openings import PATIENCE_SECONDS, POLL_SECONDS

# The child ends by itself, because a timer would need a thread, and servers fork.
IDLE_SECONDS = 10


class SharedMirror:
    """Lends one mirror to one thread at a time."""

    def __init__(self) -> None:
        self.start_afresh()

    def start_afresh(self) -> None:
        """Drop the child without ending it. In a fork, that child is the parent's."""
        # Whoever pops the mirror owns it. A lock could not be shared by threads and greenlets.
        self._free = [Mirror(is_warm=True, idle=IDLE_SECONDS)]

    @contextmanager
    def borrow(self) -> Iterator[Mirror]:
        """Lend the mirror, or a spare one if another thread keeps it for too long."""
        free, mirror = self._free, self._take(PATIENCE_SECONDS)
        if mirror is None:
            with Mirror(is_warm=True) as spare:
                yield spare
            return
        try:
            with ExitStack() as on_failure:
                yield on_failure.enter_context(mirror)
                on_failure.pop_all()
        finally:
            free.append(mirror)

    def end_child(self) -> None:
        """Have the child exit, unless a thread is using it. That child ends once it is idle."""
        mirror = self._take(0)
        if mirror:
            try:
                mirror.end_child()
            finally:
                self._free.append(mirror)

    def _take(self, seconds: float) -> Mirror | None:
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self._free.pop()
            except IndexError:
                if time.monotonic() >= deadline:
                    return None
                time.sleep(POLL_SECONDS)


shared = SharedMirror()
atexit.register(shared.end_child)  # or the child would be killed, with no clean-up
forks.on_fork(shared.start_afresh)
