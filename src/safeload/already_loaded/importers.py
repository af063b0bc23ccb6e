"""Works out which Python import loaded each of this process's libraries."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from importlib.machinery import ExtensionFileLoader

from ..base import paths
from ..base.modules import MAIN_MODULES, imported_spec, is_being_imported, top_package
from . import libraries
from .library import LoadedLibrary


def importer_of(library: LoadedLibrary) -> str | None:
    """Return the package whose import loaded a library.

    If safeload did not see the import, the package is inferred. A dependency is listed after the
    library that needs it, so a walk back through the load order finds the library that was opened
    directly. The importer is the package whose folder holds that library.
    """
    if library.importer:
        return library.importer
    loaded = libraries()
    identities = [each.identity for each in loaded]
    if library.identity not in identities:
        return None
    opened, keys = library, set(library.provided_names)
    for earlier in reversed(loaded[: identities.index(library.identity)]):
        if not keys.isdisjoint(earlier.needs):
            opened = earlier
            keys.update(earlier.provided_names)
    owners = _Owners().of(opened)
    return _public_name(owners[0]) if owners else None


def finished_importer_of(library: LoadedLibrary | None) -> str | None:
    """Return `importer_of(library)`, or None if that package is still being imported."""
    importer = importer_of(library) if library else None
    return None if importer is None or is_being_imported(importer) else importer


def modules_by_library(loaded: Iterable[LoadedLibrary]) -> dict[str, list[str]]:
    """Map each library's path to the modules that a child imports in order to load it."""
    owners, found = _Owners(), {}
    for library in loaded:
        names = owners.of(library)
        top = names[0].partition(".")[0] if names else None
        if top and top not in MAIN_MODULES and top not in sys.stdlib_module_names:
            found[library.path] = names
    return found


def _public_name(name: str) -> str:
    """Return "sqlite3" for "_sqlite3"."""
    return name[1:] if name.startswith("_") and name[1:] in sys.modules else name


class _Owners:
    """The imported top-level packages and extension modules, by their places on disk."""

    def __init__(self) -> None:
        self._packages: dict[str, str] = {}  # by folder
        self._extensions: dict[str, str] = {}  # by file
        for name in list(sys.modules):
            spec = imported_spec(name)
            if spec is None or not isinstance(spec.origin, str):
                continue
            if isinstance(spec.loader, ExtensionFileLoader):
                self._extensions[_key(spec.origin)] = name
            if spec.submodule_search_locations is not None and top_package(name) == name:
                self._packages[_key(os.path.dirname(spec.origin))] = name

    def of(self, library: LoadedLibrary) -> list[str]:
        """List the package that holds a library, and its module name if it is an extension."""
        path = _key(library.path)
        extension = self._extensions.get(path)
        if extension:
            return list(dict.fromkeys([top_package(extension), extension]))
        while (folder := os.path.dirname(path)) != path:
            if folder in self._packages:
                return [self._packages[folder]]
            path = folder
        return []


def _key(path: str) -> str:
    return os.path.normcase(paths.absolute(path))
