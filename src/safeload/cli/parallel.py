"""Many probes at once, one for each core."""

from __future__ import annotations

import os
import queue
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from .terminal import Terminal

Item = TypeVar("Item")
T = TypeVar("T")


def run_all(work: Callable[[Item], T], items: Sequence[Item], terminal: Terminal) -> list[T]:
    """Apply `work` to each item, on all cores, and show progress.

    The threads are daemons, unlike a pool's, so that Ctrl-C ends the command at once.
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

    for _ in range(min(len(items), _usable_cores())):
        threading.Thread(target=worker, daemon=True).start()
    results: dict[int, T] = {}
    while len(results) < len(items):
        try:
            index, result = finished.get(timeout=1)
        except queue.Empty:
            pass
        else:
            if isinstance(result, BaseException):
                waiting.clear()
                raise result
            results[index] = result
        terminal.progress(f"probed {len(results)} of {len(items)}")
    return [results[index] for index in range(len(items))]


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
