"""Looks at modules without importing them, or their parents."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from . import paths, shadows

MAIN_MODULES = ("__main__", "__mp_main__")  # the second is multiprocessing's copy of the first
# A module that each dependency has, and that a program's own package of that name would not.
_TELLTALE_MODULES = {"msgpack": "fallback", "packaging": "specifiers", "psutil": "_pslinux"}
_OWN_SITE = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def find_spec(name: str, folders: list[str] | None = None) -> ModuleSpec | None:
    """Ask each finder for a module. `folders` are those of its parent package, if it has one."""
    for finder in sys.meta_path:
        spec = finder.find_spec(name, folders) if hasattr(finder, "find_spec") else None
        if spec:
            return spec
    return None


def import_privately(package: str, module: str) -> Any:
    """Import one module of a dependency under a name of safeload's. Its `__init__` does not run.

    The program's own import of that package is unaffected, even if it finds another version.
    """
    name = f"_safeload_{package}"
    if name not in sys.modules:
        stand_in = ModuleType(name)
        stand_in.__path__ = [folder_of(package)]
        sys.modules.setdefault(name, stand_in)
    return shadows.import_module(f"{name}.{module}")


def folder_of(package: str) -> str:
    """Return the folder of a dependency, which may be lent by another environment."""
    if stand_in := sys.modules.get(f"_safeload_{package}"):
        return stand_in.__path__[0]
    spec = find_spec(package)
    folders = list(spec.submodule_search_locations or ()) if spec else []
    # The first module of that name may be the program's own. And a program may have had safeload's
    # folder on `sys.path` only for `import safeload`.
    folders += [os.path.join(entry, package) for entry in (*module_path(), _OWN_SITE)]
    for folder in folders:
        if PathFinder.find_spec(_TELLTALE_MODULES[package], [folder]):
            return paths.absolute(folder)
    raise ModuleNotFoundError(f"safeload needs the package {package}", name=package)


def folder_above(package: str) -> str | None:
    """Return the entry of `sys.path` that has a package, if the package is installed."""
    spec = find_spec(package)
    return os.path.dirname(os.path.dirname(spec.origin)) if spec and spec.origin else None


def module_path() -> Iterator[str]:
    """Yield the folders of sys.path. `site` would miss PYTHONPATH and `pip install --target`."""
    for entry in list(sys.path):
        if isinstance(entry, str) and "\0" not in entry:
            try:
                folder = paths.absolute(entry)
            except FileNotFoundError:  # the working directory was deleted
                continue
            yield folder


def imported_spec(name: str) -> ModuleSpec | None:
    """Return the spec of a module in `sys.modules`. `getattr` would make a lazy module load."""
    try:
        spec: ModuleSpec = object.__getattribute__(sys.modules[name], "__dict__")["__spec__"]
        return spec if spec.name == name else None
    except (KeyError, AttributeError):
        return None


def with_parents(name: str) -> list[str]:
    """Return ["a", "a.b"] for "a.b"."""
    parts = name.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def top_package(name: str) -> str:
    """Return the outermost package of a module, skipping a namespace such as `google`."""
    for package in with_parents(name):
        spec = imported_spec(package)
        if spec is None or spec.origin:
            return package
    return name


def is_imported_within(inner: str, outer: str) -> bool:
    """Say whether `inner` was imported during the import of `outer`, which is still running."""
    # A module enters `sys.modules` when its import starts, and moves to the end when that ends.
    names = list(sys.modules)
    is_known = is_being_imported(outer) and inner in names and outer in names
    return is_known and names.index(outer) < names.index(inner)


def is_being_imported(name: str) -> bool:
    """Say whether a module, or a package above it, has begun to run and not yet finished."""
    return any(getattr(imported_spec(each), "_initializing", False) for each in with_parents(name))
