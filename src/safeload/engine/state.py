"""Everything that the loads of one process remember and share."""

from __future__ import annotations

import _thread
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from ..base import forks
from ..base.errors import SafeloadError
from ..base.files import Identity
from ..base.results import Library
from .request import Request

File = tuple[str, Identity]  # a path may hold another file later, so both are needed


class PendingLoad:
    """A call that is in progress on some thread."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.targets = {(request.target.name, request.target.file) for request in requests}
        self.thread = threading.get_ident()
        self.is_done = False
        self.result: list[Library] | SafeloadError | None = None  # None if it was interrupted


class ProcessState:
    """What earlier loads have found out, and what keeps concurrent loads apart.

    A library stays loaded in a fork, so only `forget_threads` has anything that a fork must reset.
    """

    def __init__(self) -> None:
        # The libraries that are loaded
        self.met_requests: dict[object, Library] = {}
        self.releases: dict[Identity, tuple[str | None, int | None]] = {}  # version, CUDA major
        self.importers: dict[Identity, str] = {}  # the package whose import loaded each file
        self.preloaded: list[str] | None = None  # LD_PRELOAD's libraries, which never change
        self.commit_count = 0

        # The libraries and packages that die or hang in a replay, as those that insist on a lock
        # do. Value: the timeout that it exceeded (infinity if it crashed). A longer timeout retries
        # it.
        self.unreplayable: dict[File | str, float] = {}
        # The same, for the libraries that also fail after the host's imports have been replayed.
        self.unreplayable_after_imports: dict[File | str, float] = {}
        # A confined call leaves no trace. So a library's first replay is watched, to learn whether
        # its constructor makes any such call. Value: whether it was stopped.
        self.reaches_outside: dict[File, bool] = {}
        self.preloads_reach_outside: dict[str, bool] = {}  # the same, by LD_PRELOAD's value

        # Earlier trials
        self.died_unconfined: set[str] = set()  # the candidates that may have left a lock file
        # Sets of libraries whose destructors crash, hang or reach outside a watched child.
        self.unclean_exits: list[frozenset[File]] = []
        self.driver_versions: dict[object, str | None] = {}  # by the file and its version call
        self.pools: weakref.WeakSet[Any] = weakref.WeakSet()  # whose children end with the process

        # The cache
        self.unwritable_folders: set[str] = set()
        self.incomplete_passes: set[object] = set()  # their loads open files that they do not name
        self.held_markers: set[str] = set()  # a process cannot see its own lock on a file
        self.library_digest: dict[tuple[int, ...], Any] = {}  # the latest, by the loader's counts

        # The guard
        self.diagnosed_refusals: dict[object, Any] = {}  # each verdict, by its call and its cause
        self.reasons_warned_of: set[object] = set()

        self.forget_threads()

    def forget_threads(self) -> None:
        """Drop what other threads were doing. Those threads do not exist in a fork."""
        # These are real locks even under gevent and eventlet, whose thread pools may load too.
        self.commit_lock = _thread.RLock()
        self.guard_lock = _thread.RLock()  # held by the thread that uses the guard's child
        self.lock = _thread.RLock()  # for everything else, and never held for long
        self.guard_heartbeats = 0  # rises while the holder of `guard_lock` waits for a child
        self.pending: list[PendingLoad] = []
        self.threads_in_guard: set[int] = set()  # the guard's own imports must not come back to it
        self.turn_holder: int | None = None  # a thread; see `turns.retry_turn`
        self.turn_ends = 0.0


state = ProcessState()
forks.on_fork(state.forget_threads)
