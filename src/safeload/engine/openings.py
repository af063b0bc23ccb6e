"""The loads that the guard has let through, and that their threads are about to make.

The guard cannot hold the commit lock during such a load, since a module's init function imports
other modules. So the next probe or commit waits until the load shows in the process.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable

from ..base.files import Identity
from ..system import native
from .state import state

# A thread that waits may hold an import lock which the other thread needs, so it gives up soon.
PATIENCE_SECONDS = 2
POLL_SECONDS = 0.001


class Opening:
    """One guarded load. It ends with the `with` block, if the library has not shown before."""

    def __init__(self, arguments: tuple[bytes, int]) -> None:
        self.arguments = arguments
        self.thread = threading.get_ident()

    def __enter__(self) -> Opening:
        return self

    def __exit__(self, *_: object) -> None:
        state.openings.discard(self)

    def begin(self, identities: Iterable[Identity], commit_count: int) -> bool:
        """Count as a commit of some files, unless there has been one since `commit_count`."""
        lock = state.commit_lock
        if not lock.acquire(timeout=PATIENCE_SECONDS):  # a slow commit is under way
            return False
        try:
            if state.commit_count != commit_count:
                return False
            state.openings.add(self)
            state.opened_files.update(identities)
            state.commit_count += 1
            return True
        finally:
            lock.release()


def await_others() -> None:
    """Wait until the libraries that other threads are about to open are in the process."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    for opening in tuple(state.openings):
        while opening.thread != threading.get_ident() and opening in state.openings:
            if native.runs_no_code(*opening.arguments) or time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)
