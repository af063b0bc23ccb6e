"""Ends the processes that imports have started, and that have left their child's process group."""

from __future__ import annotations

import uuid
from contextlib import suppress

import psutil

_MARK_VARIABLE = "_SAFELOAD_STARTED_BY"


class Leftovers:
    """Tracks such processes until its `with` block ends.

    A daemon that has forked twice is nobody's descendant, but it still has the child's variables.
    """

    def __init__(self) -> None:
        self.variables = {_MARK_VARIABLE: uuid.uuid4().hex}  # for each child to start with
        self._descendants: set[psutil.Process] = set()

    def __enter__(self) -> Leftovers:
        return self

    def __exit__(self, *_: object) -> None:
        for process in {*self._descendants, *filter(self._has_mark, psutil.process_iter())}:
            with suppress(psutil.Error):  # psutil makes sure that the id has not been reused
                process.kill()

    def note_descendants(self, pid: int) -> None:
        """Remember what a child has started. Call this before the child ends."""
        with suppress(psutil.Error):
            self._descendants.update(psutil.Process(pid).children(recursive=True))

    def _has_mark(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError):
            return process.environ().get(_MARK_VARIABLE) == self.variables[_MARK_VARIABLE]
        return False
