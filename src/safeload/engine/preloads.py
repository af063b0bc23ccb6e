"""Keeps the libraries in LD_PRELOAD from doing harm in a child.

They run before a child can confine anything. So a watched Python is first started with them. If
they reach outside it, children start without LD_PRELOAD and replay them like other libraries.
"""

from __future__ import annotations

import os

from ..base.causes import ChildDeath
from ..parent import SpawnedChild
from ..system import process

_SECONDS = 5

_reaches_outside: dict[str, bool] = {}  # by the value of LD_PRELOAD


def are_harmful(variables: dict[str, str]) -> bool:
    """Say whether the libraries that some variables preload reach outside a process's start."""
    preloads = variables["LD_PRELOAD"]
    if preloads not in _reaches_outside:
        _reaches_outside[preloads] = _is_start_stopped(variables)
    return _reaches_outside[preloads]


def without(variables: dict[str, str]) -> dict[str, str]:
    """Return some variables without LD_PRELOAD."""
    return {name: value for name, value in variables.items() if name != "LD_PRELOAD"}


def _is_start_stopped(variables: dict[str, str]) -> bool:
    child = SpawnedChild(without(variables))
    try:
        encoded = [tuple(map(os.fsencode, pair)) for pair in variables.items()]
        _, failure = child.run([("start_watched", encoded)], _SECONDS)
        if not isinstance(failure, ChildDeath) or child.take_output().endswith("started"):
            return False  # there is no filter, or nothing was stopped
        return process.was_stopped((failure.signal, failure.exit_code))
    finally:
        child.close()
