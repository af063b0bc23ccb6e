"""The orders in which libraries are opened."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import TypeVar

    from ..already_loaded import LoadedLibrary

    T = TypeVar("T")


def needs_first(roots: Iterable[T], needs: Callable[[T], list[T]]) -> list[T]:
    """`roots` and all that they need, each after its dependencies. A cycle is cut anywhere."""
    ordered: list[T] = []
    seen: set[T] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, is_ready = stack.pop()
        if is_ready:
            ordered.append(item)
        elif item not in seen:
            seen.add(item)
            stack += [(item, True), *[(need, False) for need in reversed(needs(item))]]
    return ordered


def replay_order(host: Sequence[LoadedLibrary]) -> list[tuple[LoadedLibrary, bool]]:
    """(library, is global) for each step that gives both the host's load order and its scope's.

    A library that was made global after later ones had loaded is opened twice.
    """
    waiting = sorted((r for r in host if r.is_global), key=lambda r: r.rank)[::-1]
    steps, opened = [], set()
    for resident in host:
        opened.add(resident.path)
        if not waiting or waiting[-1] is not resident:
            steps.append((resident, False))
        while waiting and waiting[-1].path in opened:
            steps.append((waiting.pop(), True))
    return steps
