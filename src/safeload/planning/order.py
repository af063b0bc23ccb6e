"""Sorts libraries by their dependencies."""

from __future__ import annotations

from collections.abc import Callable, Iterable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._hints import T


def dependencies_first(roots: Iterable[T], dependencies_of: Callable[[T], list[T]]) -> list[T]:
    """List `roots` and all that they need, each after its dependencies.

    Unlike `graphlib`, this accepts a cycle, and cuts it where the walk closes it.
    """
    ordered: list[T] = []
    seen: set[T] = set()
    # Each item is pushed twice: first to be visited, and then to be listed.
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, is_visited = stack.pop()
        if is_visited:
            ordered.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack += [(dependency, False) for dependency in reversed(dependencies_of(item))]
    return ordered
