"""Finds modules without importing them, or their parents."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec


def find_spec(name: str, folders: list[str] | None = None) -> ModuleSpec | None:
    """Ask each finder for a module. `folders` are those of its parent package, if it has one."""
    for finder in sys.meta_path:
        spec = finder.find_spec(name, folders) if hasattr(finder, "find_spec") else None
        if spec:
            return spec
    return None
