"""`IsolatedExecutor`: keeps the processes of `isolated` warm, and replaces each one that dies."""

from __future__ import annotations

import copy
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, ParamSpec, TypeVar

from ..base.errors import ChildDiedError
from ..engine.request import Targets, require_supported
from ..parent import Cancelled
from ..system import process
from .isolated import IsolatedProcess, PickledCall, Recipe

P = ParamSpec("P")
T = TypeVar("T")

_MAX_NEW_WORKERS = 5  # for one call. Another process may kill a worker before it takes the call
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
        self._is_shut_down = False
        self._workers_by_pid: dict[int, _Workers] = {}

    def _own_workers(self) -> _Workers:
        """Return this process's workers. A fork has neither its parent's threads nor its pipes."""
        pid = os.getpid()
        if pid not in self._workers_by_pid:
            workers = self._workers_by_pid.setdefault(
                pid, _Workers(self._recipe, self._max_workers)
            )
            weakref.finalize(self, workers.shut_down, False, False)  # also as the program exits
        return self._workers_by_pid[pid]

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Have a worker call `fn(*args, **kwargs)`. The arguments are pickled at once."""
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        try:
            call = PickledCall.of(fn, args, kwargs)
        except TypeError as error:
            failed: Future[T] = Future()
            failed.set_exception(error)
            return failed
        return self._own_workers().submit(call)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """End the workers once the calls are done. `cancel_futures` drops those that wait."""
        self._is_shut_down = True
        try:
            self._own_workers().shut_down(wait, cancel_futures)
        except KeyboardInterrupt:
            self._own_workers().abort()
            raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Wait for the calls, except after Ctrl-C. That does not reach the workers by itself."""
        if kind is KeyboardInterrupt:
            self._own_workers().abort()
        self.shutdown()


class _Workers:
    """The worker processes of one host. A thread waits for each call that is running."""

    def __init__(self, recipe: Recipe, count: int) -> None:
        self._recipe = recipe
        self._threads = ThreadPoolExecutor(count, "safeload")
        self._pid = os.getpid()
        self._lock = threading.RLock()  # the executor's finalizer may run on any thread
        self._idle: list[IsolatedProcess] = []
        self._unfinished_count = 0
        self._is_shut_down = self._is_aborted = False
        self._has_closed = threading.Event()
        self._reader: threading.Thread | None = None  # of the idle workers' output
        self._failed_start: tuple[float, Exception] | None = None  # when, and why

    def submit(self, call: PickledCall) -> Future[Any]:
        future = self._threads.submit(self._run, call, time.perf_counter())
        with self._lock:
            self._unfinished_count += 1
        future.add_done_callback(self._note_finished)
        return future

    def shut_down(self, wait: bool, cancel_futures: bool) -> None:
        if os.getpid() != self._pid:  # a fork has inherited the finalizer
            return
        self._is_shut_down = True
        self._threads.shutdown(wait, cancel_futures=cancel_futures)
        self._close_if_done()
        if wait and self._has_closed.is_set() and self._reader and self._reader.is_alive():
            self._reader.join()

    def abort(self) -> None:
        self._is_aborted = True
        self.shut_down(wait=False, cancel_futures=True)

    def _note_finished(self, _: object) -> None:
        with self._lock:
            self._unfinished_count -= 1
        self._close_if_done()

    def _close_if_done(self) -> None:
        with self._lock:
            if not self._is_shut_down or self._unfinished_count:
                return
            self._has_closed.set()
            while self._idle:
                with self._idle.pop() as worker, suppress(Cancelled):
                    worker.child.exit(_EXIT_SECONDS)  # so that its files are flushed

    def _read_idle_output(self) -> None:
        while not self._has_closed.wait(_IDLE_READ_SECONDS):
            with self._lock:
                for worker in self._idle:
                    worker.child.pass_output_on()

    def _run(self, call: PickledCall, submitted_at: float) -> Any:
        """Make a call in one worker. If that worker died before it took the call, use another."""
        new_workers = 0
        while True:
            with self._lock:
                worker = self._idle.pop() if self._idle else None
            if worker is None:
                worker, new_workers = self._start(submitted_at), new_workers + 1
            try:
                return worker.call(call, self._recipe.timeout)
            except Cancelled:
                raise ChildDiedError(
                    f"Ctrl-C has ended the process for {call.description}"
                ) from None
            except ChildDiedError as error:
                # A worker that is usable has passed on the exception of its own function.
                if error._has_run or worker.is_usable or new_workers == _MAX_NEW_WORKERS:
                    raise
            finally:
                self._put_back(worker)

    def _put_back(self, worker: IsolatedProcess) -> None:
        if worker.is_usable:
            with self._lock:
                self._idle.append(worker)
                if self._reader is None:
                    self._reader = threading.Thread(target=self._read_idle_output, daemon=True)
                    with suppress(RuntimeError):  # the program is exiting
                        self._reader.start()
        else:
            worker.close()

    def _start(self, submitted_at: float) -> IsolatedProcess:
        """Start a worker. A failure counts for each call that was waiting, and for no later one."""
        if self._failed_start and self._failed_start[0] > submitted_at:
            raise copy.copy(self._failed_start[1]) from self._failed_start[1].__cause__
        try:
            return self._start_despite_kills()
        except Exception as error:
            self._failed_start = time.perf_counter(), error
            raise

    def _start_despite_kills(self) -> IsolatedProcess:
        for _ in range(_MAX_NEW_WORKERS - 1):
            try:
                return self._recipe.start(lambda: self._is_aborted)
            except ChildDiedError as error:
                if not process.was_killed((error.signal, error.exit_code)):
                    raise
        return self._recipe.start(lambda: self._is_aborted)
