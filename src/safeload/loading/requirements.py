"""Why a library that loads is still not the one that was asked for."""

from __future__ import annotations

import ctypes
import os

from .. import catalog
from ..system import native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..already_loaded import LoadedLibrary
    from ..binary import Binary
    from ..request import Request


def unmet(request: Request, version: str | None, cuda: int | None, is_final: bool) -> str | None:
    """Until `is_final`, the library may yet report a version that is unknown so far."""
    if request.cuda and cuda and cuda != request.cuda:
        return f"is for CUDA {cuda}, and CUDA {request.cuda} was asked for"
    if request.version is None:
        return None
    if version is None:
        return f"has no known version, and {request.version} was asked for" if is_final else None

    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion, Version

    try:
        if SpecifierSet(request.version).contains(Version(version), prereleases=True):
            return None
    except InvalidVersion:
        pass
    return f"is version {version}, and {request.version} was asked for"


def lacking(request: Request, binary: Binary, entry: catalog.Entry | None) -> str | None:
    if entry and (reason := _impostor(binary, entry)):
        return reason
    return _not_exported(binary.lacking(request.symbols))


def lacking_in_memory(request: Request, resident: LoadedLibrary) -> str | None:
    """For a loaded library whose file is gone."""
    if not request.symbols:
        return None
    handle = native.pin(resident.loaded_as, False)
    library = ctypes.CDLL(resident.loaded_as, handle=handle) if handle else None
    return _not_exported([name for name in request.symbols if not hasattr(library, name)])


def _not_exported(symbols: list[str]) -> str | None:
    return f"does not export {', '.join(symbols)}" if symbols else None


def _impostor(binary: Binary, entry: catalog.Entry) -> str | None:
    if entry.symbol_prefix is None:
        return None
    renamed = binary.soname not in (None, os.path.basename(binary.path))
    if renamed and catalog.entry_of(binary) is not entry:
        return f"is not {entry.name}: it calls itself {binary.soname}"
    if not any(map(entry.owns, binary.exports())):
        return f"is not {entry.name}: it exports no {entry.symbol_prefix}* function"
    return None
