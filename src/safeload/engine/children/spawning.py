"""Starts a probe's child. The first child of a process starts before the engine is imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ... import already_loaded
from ...base.errors import ignoring_own_errors
from ...parent import Child, withhold
from ...steps import RUN_VARIABLE
from ...system import EXPLAIN_VARIABLE, loader
from ..request import CACHE_VARIABLE, Request


def without_guard(variables: Mapping[str, str]) -> dict[str, str]:
    """Prepare a child's variables. A guard there would hide each crash, and `explain` report it."""
    variables = dict(variables)
    withhold(variables, [RUN_VARIABLE, EXPLAIN_VARIABLE])
    return variables


@contextmanager
def head_start(request: Request) -> Iterator[Child | None]:
    """Start the child for a request, so that the child starts up while the engine is imported.

    The `with` block is given None if the engine is imported already, or if only the engine can tell
    whether a child is needed, and of which kind.
    """
    child = None
    try:
        if "safeload.engine.load" not in sys.modules:
            with ignoring_own_errors():  # the engine will try again, and say why that fails
                if _needs_plain_child(request):
                    variables, _ = loader.child_settings(preloaded=())
                    child = Child.spawn(without_guard(variables))
        yield child
    finally:
        if child:
            child.close()


def _needs_plain_child(request: Request) -> bool:
    if request.check or os.environ.get(CACHE_VARIABLE):
        return False
    libraries = already_loaded.libraries()
    return not any(each.preloaded or request.is_answered_by(each) for each in libraries)
