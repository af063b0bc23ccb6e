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
    """`map`, with progress. Daemon threads, unlike a pool's, let Ctrl-C end the command at once."""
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

    affinity = getattr(os, "sched_getaffinity", None)
    for _ in range(min(len(items), len(affinity(0)) if affinity else os.cpu_count() or 1)):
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
