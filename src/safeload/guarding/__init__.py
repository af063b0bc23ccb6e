"""The guard: every native load that Python code makes is first made in a child.

`guard` has the active guards, and what happens at each load. `reporting` words the result.
`imports` is `import_module`. `launch` and `startup/` start a program under the guard.
None of those is imported before a guard starts.
"""

from __future__ import annotations

from collections.abc import Callable


class Guard:
    """An active guard, as `safeload.guard` returns it. A `with` block closes it."""

    __module__ = "safeload"

    def __init__(self, close: Callable[[], None]) -> None:
        self._close = close

    def __enter__(self) -> Guard:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End this guard. The last one to close puts back what was replaced, and ends the child."""
        self._close()
