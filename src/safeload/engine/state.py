"""Everything that loads share within one process."""

from __future__ import annotations

import _thread

from ..base import forks
from ..base.files import Identity
from ..base.results import Library

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .concurrency import PendingLoad
    from .openings import Opening


class LoadState:
    """What earlier loads found out, and what keeps concurrent loads apart."""

    def __init__(self) -> None:
        # A library stays loaded, even in a fork, so these stay true.
        self.met_requests: dict[object, Library] = {}
        self.releases: dict[Identity, tuple[str | None, int | None]] = {}  # version, CUDA major
        self.opened_files: set[Identity] = set()  # by a commit, dependencies included
        self.commit_count = 0
        self.forget_threads()

    def forget_threads(self) -> None:
        """Drop what other threads were doing. They do not exist in a fork."""
        # Real locks even under gevent and eventlet, whose thread pools may load too.
        self.commit_lock = _thread.RLock()
        self.pending_lock = _thread.RLock()
        self.pending: list[PendingLoad] = []
        self.openings: set[Opening] = set()
        self.turn_holder: object = None  # see `retry_turn`
        self.turn_ends = 0.0


state = LoadState()
forks.on_fork(state.forget_threads)
