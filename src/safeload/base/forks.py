"""Resets safeload's state in a fork, which has neither its parent's threads nor its children.

`os.fork` resets the state at once. A fork made by C code runs none of Python's fork handlers, so
code that is about to use the state calls `reset_if_forked`.
"""

import os
from collections.abc import Callable

_handlers: list[Callable[[], None]] = []
_owner_pid = os.getpid()


def on_fork(handler: Callable[[], None]) -> None:
    """Register a function that resets some state in a new fork."""
    _handlers.append(handler)


def reset_if_forked() -> None:
    """Run the handlers if this process is a fork in which they have not run."""
    if os.getpid() != _owner_pid:
        _reset()


def _reset() -> None:
    global _owner_pid
    _owner_pid = os.getpid()
    for handler in _handlers:
        handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)
