"""Many probes at once, one for each core."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
T = TypeVar("T")


def run_all(
    work: Callable[[Item], T],
    items: Sequence[Item],
    on_progress: Callable[[int], None],
    max_threads: int | None = None,
) -> list[T]:
    """Apply `work` to each item, on all cores. `on_progress` is told how many have finished.

    The threads are daemons, unlike a pool's, so that Ctrl-C ends a command at once.
    """
    waiting = list(reversed(list(enumerate(items))))
    finished: queue.SimpleQueue[tuple[int, T | BaseException]] = queue.SimpleQueue()

    def worker() -> None:
        while True:
            try:
                index, item = waiting.pop()
            except IndexError:
                return
            try:
                finished.put((index, work(item)))
            except BaseException as error:
                finished.put((index, error))

    for _ in range(min(len(items), _usable_cores(), max_threads or len(items))):
        threading.Thread(target=worker, daemon=True).start()
    results: dict[int, T] = {}
    try:
        while len(results) < len(items):
            try:
                index, result = finished.get(timeout=1)
            except queue.Empty:
                pass
            else:
                if isinstance(result, BaseException):
                    raise result
                results[index] = result
            on_progress(len(results))
    finally:
        waiting.clear()
    return [results[index] for index in range(len(items))]


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
