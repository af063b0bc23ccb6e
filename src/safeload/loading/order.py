"""Dependency order."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import TypeVar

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
