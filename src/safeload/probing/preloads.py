"""Keeps a library in LD_PRELOAD from doing harm in a child.

Such a library's constructor runs before the child can confine anything. So each is first opened in
a watched child. One that reaches outside that child is taken out of LD_PRELOAD, and is replayed
like any other global library. It then no longer stands in for functions of the C library.
"""

from __future__ import annotations

import os

from ..causes import ChildDeath
from ..child.protocol import WATCHED
from ..planning.snapshot import Settings
from .replica import Replica

_SECONDS = 2  # a constructor that takes longer is taken to be harmless

_reaches_outside: dict[str, bool] = {}  # by path


def without_harmful_preloads(settings: Settings) -> dict[str, str]:
    """Return the variables to start a child with."""
    variables = dict(settings.environment)
    paths = variables.pop("LD_PRELOAD").split(":")
    for path in paths:
        if path not in _reaches_outside:
            _reaches_outside[path] = _is_stopped(path, settings._replace(environment=variables))
    harmless = [path for path in paths if not _reaches_outside[path]]
    return variables | {"LD_PRELOAD": ":".join(harmless)} if harmless else variables


def _is_stopped(path: str, settings: Settings) -> bool:
    replica = Replica(settings, settings.environment, runs_python=False)
    try:
        if replica.follow(settings, None, _SECONDS) or not replica.can_watch:
            return False
        step = "open", os.fsencode(path), True, False
        failure = replica.run([step], _SECONDS, WATCHED, is_warm=False, is_set=False).failure
        return isinstance(failure, ChildDeath) and failure.is_stopped
    finally:
        replica.child.close()
