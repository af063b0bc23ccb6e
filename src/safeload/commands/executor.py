"""`IsolatedExecutor`: keeps the processes of `isolated` warm, and replaces each one that dies."""

from __future__ import annotations

import copy
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from .. import system
from ..base.errors import ChildDiedError
from ..engine.request import Targets, require_supported
from ..parent import Cancelled
from .isolated import IsolatedProcess, PickledCall, Recipe

P = ParamSpec("P")
T = TypeVar("T")

_MAX_ATTEMPTS = 5  # for one call. Another process may kill a worker before it takes the call
_EXIT_SECONDS = 5
_IDLE_READ_SECONDS = 0.1


class IsolatedExecutor(Executor):
    """A `concurrent.futures.Executor` whose worker processes may crash.

    Workers start on demand. Each starts with the variables `env`, then loads `load` as `load_all`
    would, and then calls `initializer(*initargs)`. A crash, an exit, or a call that outlasts
    `timeout` fails that one call with ChildDiedError. No call is ever run twice.
    """

    __module__ = "safeload"

    def __init__(
        self,
        max_workers: int = 1,
        *,
        load: Targets = (),
        env: Mapping[str, str | os.PathLike[str] | None] | None = None,
        timeout: float | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[object] = (),
    ) -> None:
        require_supported()
        if type(max_workers) is not int or max_workers < 1:
            raise ValueError(f"max_workers must be a whole number from 1, not {max_workers!r}")
        recipe = Recipe.parse(load, timeout, env)
        if initializer is not None:
            recipe = replace(recipe, initializer=PickledCall.of(initializer, initargs, {}))
        self._recipe = recipe
        self._max_workers = max_workers  # Dask reads this name
        self._threads_by_pid: dict[int, ThreadPoolExecutor] = {}
        self._workers: dict[threading.Thread, _Worker] = {}
        self._is_aborted = threading.Event()
        self._failed_start: tuple[float, Exception] | None = None  # when, and why

    def _own_threads(self) -> ThreadPoolExecutor:
        """Return the threads that wait for calls. A fork has none of its parent's."""
        pid = os.getpid()
        if pid not in self._threads_by_pid:
            self._threads_by_pid.setdefault(pid, ThreadPoolExecutor(self._max_workers, "safeload"))
        return self._threads_by_pid[pid]

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Have a worker call `fn(*args, **kwargs)`. The arguments are pickled at once."""
        try:
            call = PickledCall.of(fn, args, kwargs)
        except TypeError as error:
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed
        return self._own_threads().submit(self._run, call, time.perf_counter())

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the workers once the calls are done. `cancel_futures` drops those that wait."""
        try:
            self._own_threads().shutdown(wait, cancel_futures=cancel_futures)
            for worker in list(self._workers.values()):
                if wait and worker.keeper.is_alive():
                    worker.keeper.join()
        except KeyboardInterrupt:
            self._abort()
            raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Wait for the calls, except after Ctrl-C. That does not reach the workers by itself."""
        if kind is KeyboardInterrupt:
            self._abort()
        self.shutdown()

    def _abort(self) -> None:
        self._own_threads().shutdown(wait=False, cancel_futures=True)
        self._is_aborted.set()

    def _run(self, call: PickledCall, submitted_at: float) -> Any:
        """Make a call in this thread's worker. If that dies before it takes the call, try anew."""
        thread = threading.current_thread()
        attempt = 0
        while True:
            attempt += 1
            try:
                if not self._has_worker(thread):
                    self._workers[thread] = _Worker(self._start(submitted_at), thread)
                return self._workers[thread].call(call, self._recipe.timeout)
            except Cancelled:
                message = f"Ctrl-C has ended the process for {call.description}"
                raise ChildDiedError(message) from None
            except ChildDiedError as error:
                # A worker that is still there has passed on the exception of its own function.
                if error._has_run or self._has_worker(thread) or attempt == _MAX_ATTEMPTS:
                    raise

    def _has_worker(self, thread: threading.Thread) -> bool:
        return thread in self._workers and self._workers[thread].process.is_usable

    def _start(self, submitted_at: float) -> IsolatedProcess:
        """Start a worker. A failure counts for each call that was waiting, and for no later one."""
        if self._failed_start and self._failed_start[0] > submitted_at:
            raise copy.copy(self._failed_start[1]) from self._failed_start[1].__cause__
        try:
            return self._recipe.start(self._is_aborted.is_set)
        except Exception as error:
            if isinstance(error, ChildDiedError) and _was_killed(error):
                error._has_run = False  # so another worker is started
            else:
                self._failed_start = time.perf_counter(), error
            raise


def _was_killed(error: ChildDiedError) -> bool:
    return system.process.was_killed((error.signal, error.exit_code))


class _Worker:
    """A process that serves one thread, and ends with that thread.

    Between calls, the thread `keeper` passes the output on, so that the process never blocks.
    """

    def __init__(self, process: IsolatedProcess, owner: threading.Thread) -> None:
        self.process = process
        self._lock = threading.Lock()
        self.keeper = threading.Thread(target=self._keep, args=[owner], daemon=False)
        with suppress(RuntimeError):  # the program is exiting
            self.keeper.start()

    def call(self, call: PickledCall, timeout: float) -> Any:
        with self._lock:
            try:
                return self.process.call(call, timeout)
            finally:
                if not self.process.is_usable:
                    self.process.close()

    def _keep(self, owner: threading.Thread) -> None:
        while owner.is_alive():
            owner.join(_IDLE_READ_SECONDS)
            with self._lock:
                if not self.process.is_usable:
                    return
                self.process.child.pass_output_on()
        with self.process, suppress(Cancelled):
            self.process.child.exit(_EXIT_SECONDS)  # so that its files are flushed
