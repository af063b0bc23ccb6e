"""Finds the requirement that a library does not meet, although the library loads."""

from __future__ import annotations

import ctypes
import os

from .. import catalog
from ..already_loaded import LoadedLibrary
from ..base.causes import Impostor, MissingExports, Unmet, WrongCuda, WrongVersion
from ..system import native
from ..system.binary import Binary
from .request import Request


def unmet_by_package(request: Request, binary: Binary) -> Unmet | None:
    """Check what is known before a probe. An unknown version may yet be reported by the library."""
    if request.version is None and request.cuda is None:
        return None
    version = catalog.packaged_version(binary, request.target.entry)
    if version is None:
        request = request._replace(version=None)
    return unmet_by_release(request, version, catalog.cuda_of(binary))


def unmet_by_release(request: Request, version: str | None, cuda: int | None) -> Unmet | None:
    """Check `version` and `cuda`. An unknown version fails, and an unknown major passes."""
    if request.cuda and cuda and cuda != request.cuda:
        return WrongCuda(cuda, request.cuda)
    if request.version and not (version and _satisfies(version, request.version)):
        return WrongVersion(version, request.version)
    return None


def _satisfies(version: str, specifier: str) -> bool:
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion, Version

    try:
        return SpecifierSet(specifier).contains(Version(version), prereleases=True)
    except InvalidVersion:
        return False


def unmet_by_exports(request: Request, binary: Binary, entry: catalog.Entry | None) -> Unmet | None:
    """Check that a file is the library that it is named for, and has the requested symbols."""
    if entry and entry.symbol_prefix:
        is_renamed = binary.soname not in (None, os.path.basename(binary.path))
        if is_renamed and catalog.entry_of(binary) != entry:
            return Impostor(entry.name, soname=binary.soname)
        if not any(map(entry.owns, binary.exports())):
            return Impostor(entry.name, symbol_prefix=entry.symbol_prefix)
    missing = binary.lacking(request.symbols, current_only=True)
    return MissingExports(tuple(missing)) if missing else None


def unmet_in_memory(request: Request, library: LoadedLibrary) -> Unmet | None:
    """Check the requested symbols of a loaded library whose file is gone.

    Only the system loader can still tell, and it also counts the library's dependencies.
    """
    if not request.symbols:
        return None
    handle = native.pin(library.loaded_as, False)
    in_memory = native.as_cdll(library.loaded_as, handle) if handle else None
    missing = [name for name in request.symbols if not (in_memory and _has(in_memory, name))]
    return MissingExports(tuple(missing)) if missing else None


def _has(library: ctypes.CDLL, symbol: str) -> bool:
    try:
        library[symbol]  # `hasattr` would also find ctypes' own attributes
    except AttributeError:
        return False
    return True
