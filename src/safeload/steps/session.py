"""What a child keeps from one step to the next, and the threads on which it runs libraries.

On Linux a thread can never leave its mode, so each mode needs a thread of its own. The main thread
serves one mode, since the host most often loads on its main thread. Workers serve the others.
"""

from __future__ import annotations

import _thread
import os
import sys

from ..system import CONFINED, CONFINED_PYTHON, FREE, WATCHED, child, confinement, native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

_MAX_STACK = 64 << 20  # unlike the main thread's, a worker's stack is mapped whole


class Session:
    """The state of a child. `send` writes a reply, and `receive` waits for the host's steps."""

    def __init__(
        self, replies: int, send: Callable[[Any], None], receive: Callable[[], Any]
    ) -> None:
        self.replies = replies  # the descriptor that `send` writes to
        self.send, self.receive = send, receive
        self.pid = os.getpid()

        # What the host has set
        self.mode = FREE  # for the libraries that are not the host's
        self.stack_size: int | None = None  # that of the thread on which the host will load
        self.idle_seconds: float | None = None  # if set, the child ends after so long a silence
        self.variables: dict[str, str] | None = None  # the host's, if this child is a mirror
        self.runs_python = False
        self.hosts_modules: frozenset[str] = frozenset()  # their code is confined if it runs again
        self.scratch_folder: str | None = None  # the one folder that such code may change

        # What one step leaves for a later one
        self.replay_effects: child.SavedState | None = None
        self.missing_aliases: list[tuple[int, bytes]] = []  # each with its library's handle
        self.cpp_runtimes: set[int] = set()  # the copies that the opened libraries have or need
        self.dumps_stacks = False  # faulthandler is on
        self.initializers_globals: dict[str, Any] = {}
        self.check: Callable[[Any], object] | None = None

        self.can_watch = False
        self.is_repeating = False  # the code of one of `hosts_modules` is running
        self._is_confined = False  # where one thread enters that mode and leaves it
        self._main_mode = FREE
        self._workers: dict[tuple[str, int | None], _Worker] = {}  # by mode and stack size

    @property
    def is_mirror(self) -> bool:
        """Whether the child follows the host, and so may hold the host's libraries."""
        return self.variables is not None

    def library_thread_count(self) -> int:
        """Count the threads that libraries have started."""
        return max(child.thread_count() - len(self._workers) - 1, 0)

    def forget_threads(self) -> None:
        """Carry on in a fork of the child, which has only the main thread."""
        self.pid, self._workers = os.getpid(), {}

    def start_confined_worker(self) -> None:
        """Start the thread for replays. Started after `watch_main`, it would be watched too."""
        if not self._workers and confinement.release_thread is None:
            worker = self._workers[CONFINED, None] = _Worker(None)
            self.can_watch = worker.call(confinement.confine_thread)

    def watch_main(self) -> None:
        """Watch the main thread for good. That covers the child's exit too."""
        if self._main_mode != WATCHED:
            sys.dont_write_bytecode = True
            confinement.watch_thread()
            self._main_mode = WATCHED

    def call(self, function: Callable[[], T], mode: str, stack_size: int | None = None) -> T:
        """Call a function in a mode. Without `stack_size`, it has a main thread's stack."""
        if self.is_mirror and (mode == FREE or not self.can_watch):
            child.skip_loaded_destructors()  # in case the code calls `exit`
        if confinement.release_thread is not None and mode in (CONFINED, CONFINED_PYTHON):
            was_confined, self._is_confined = self._is_confined, True
            confinement.confine_thread()
            try:
                return function()
            finally:
                self._is_confined = was_confined
                if not was_confined:
                    confinement.release_thread()
        if (mode, stack_size) == (self._main_mode, None) or self._must_stay_on_this_thread():
            return function()
        worker = self._workers.get((mode, stack_size))
        if worker is None:
            worker = _Worker(stack_size)
            if mode == CONFINED:
                worker.call(confinement.confine_thread)
            elif mode == CONFINED_PYTHON:
                worker.call(lambda: confinement.confine_thread(self.scratch_folder))
            elif mode == WATCHED:
                worker.call(confinement.watch_thread)
            self._workers[mode, stack_size] = worker
        return worker.call(function)

    def _must_stay_on_this_thread(self) -> bool:
        """Recognise a call from a constructor on a worker, or from a fork, which has no workers."""
        workers = [worker.thread for worker in list(self._workers.values())]
        return _thread.get_ident() in workers or os.getpid() != self.pid


class _Worker:
    """A thread that makes one call at a time.

    It never ends, because a thread's end runs the destructors of its thread-local data.
    """

    def __init__(self, stack_size: int | None) -> None:
        self._function: Callable[[], Any] = int
        self._result: Any = None
        self._error: BaseException | None = None
        self._one_caller = _thread.allocate_lock()
        # These two are signals: one thread releases each, and the other acquires it.
        self._has_work, self._has_finished = _thread.allocate_lock(), _thread.allocate_lock()
        self._has_work.acquire()
        self._has_finished.acquire()

        usual_size = _thread.stack_size(stack_size or min(native.main_stack_size(), _MAX_STACK))
        try:
            self.thread = _thread.start_new_thread(self._serve, ())
        finally:
            _thread.stack_size(usual_size)

    def call(self, function: Callable[[], T]) -> T:
        with self._one_caller:
            self._function = function
            self._has_work.release()
            self._has_finished.acquire()
            if self._error:
                raise self._error
            result: T = self._result
            return result

    def _serve(self) -> None:
        while self._has_work.acquire():
            try:
                self._result, self._error = self._function(), None
            except BaseException as error:
                self._error = error
            self._has_finished.release()
