"""Resets safeload's state in a fork, which has neither its parent's threads nor its children.

`os.fork` resets the state at once. A fork made by C code runs none of Python's fork handlers, so
code that is about to use the state calls `reset_if_forked`.
"""

from __future__ import annotations

import _thread
import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

IMPORT_TIME = time.time()  # a fork keeps this, and so knows that its loader is no younger
lock = _thread.RLock()  # `os.fork` waits while another thread holds this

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
    global _owner_pid, lock
    _owner_pid, lock = os.getpid(), _thread.RLock()
    for handler in _handlers:
        handler()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: lock.acquire(), after_in_parent=lambda: lock.release(), after_in_child=_reset
    )
