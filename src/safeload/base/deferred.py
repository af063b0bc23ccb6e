"""Imports a part of safeload on its first use, which may be long after `import safeload`.

Each function raises ProbeUnavailableError if the import is no longer possible, as after a `setuid`.
"""

from __future__ import annotations

from . import forks, shadows
from .errors import own_errors_as_unavailable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def import_part(name: str) -> Any:
    """Import one of safeload's modules."""
    with own_errors_as_unavailable():
        return shadows.import_module(f"safeload.{name}")


def import_core(name: str) -> Any:
    """Import a module that every load needs, and have other threads wait with their forks.

    A fork would inherit a half-imported module, and its own loads would wait for that for ever.
    """
    with forks.lock:
        return import_part(name)


class CoreModule:
    """Stands for a module that `import_core` imports when one of its names is first needed."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        value = getattr(import_core(self._name), attribute)
        setattr(self, attribute, value)
        return value
