"""Keeps a program's own `datetime.py`, say, from standing in for the standard library's.

Such a file comes before the standard library on `sys.path`. safeload's imports must get the
standard module, and the program's imports must still get the program's file.
"""

from __future__ import annotations

import os
import sys
from _frozen_importlib_external import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_STANDARD_FOLDER = os.path.dirname(os.__file__)
_imported: dict[str, ModuleType] = {}  # `sys.modules` may have the program's own under that name


def _is_shadowed(name: str) -> bool:
    """Say whether an import would take a file of the program's in place of a standard module."""
    spec = PathFinder.find_spec(name, _programs_folders())
    return bool(spec and spec.origin)  # a bare folder loses to the standard module


def _programs_folders() -> list[str]:
    """List the entries of `sys.path` that come before the standard library."""
    if _STANDARD_FOLDER not in sys.path:
        return []
    earlier = sys.path[: sys.path.index(_STANDARD_FOLDER)]
    # Windows has the standard extension modules in an earlier folder, beside the standard one.
    installation = os.path.dirname(_STANDARD_FOLDER)
    return [
        entry
        for entry in earlier
        if isinstance(entry, str) and os.path.dirname(entry) != installation
    ]


def _shadowed_names() -> set[str]:
    names = set()
    for folder in _programs_folders():
        try:
            names.update([file.partition(".")[0] for file in os.listdir(folder or os.curdir)])
        except (OSError, ValueError):
            continue
    standard = names & sys.stdlib_module_names
    return set(filter(_is_shadowed, standard.difference(sys.builtin_module_names)))


class StandardLibraryFirst:
    """Within a `with` block, imports get the standard modules that the program's files shadow.

    The change is seen by every thread, so the block should do nothing but import.
    A program that shadows no module is not affected at all.
    """

    def __enter__(self) -> None:
        self._names = _shadowed_names()
        self._programs_modules = self._take_modules()
        if self._names:
            sys.meta_path = [self, *sys.meta_path]  # a new list: an import may be using the old one

    def __exit__(self, *_: object) -> None:
        if self._names:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            self._take_modules()
            sys.modules.update(self._programs_modules)

    def _take_modules(self) -> dict[str, ModuleType]:
        """Remove the modules that have a shadowed name from `sys.modules`, and return them."""
        names = [name for name in list(sys.modules) if name.partition(".")[0] in self._names]
        return {name: sys.modules.pop(name) for name in names}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Find a shadowed module in the standard library."""
        if name not in self._names:
            return None
        hidden = _programs_folders()
        return PathFinder.find_spec(name, [entry for entry in sys.path if entry not in hidden])


def import_module(name: str) -> Any:
    """Import a module that safeload needs only now, with the standard library first."""
    if name not in _imported:
        with StandardLibraryFirst():
            __import__(name)
            _imported[name] = sys.modules[name]
    return _imported[name]
