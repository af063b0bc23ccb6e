"""The interface of cuda-pathfinder 1.10.2, served by safeload. It works without that package."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import warnings
from dataclasses import dataclass, fields
from typing import Any, Literal

from . import api
from .base import paths
from .base.errors import NotFoundError, SafeloadError
from .base.results import Candidate
from .catalog.vendors.nvidia import layouts, libraries
from .catalog.vendors.nvidia.layouts import LAYOUT

__all__ = [
    "SUPPORTED_BINARY_UTILITIES",
    "SUPPORTED_BITCODE_LIBS",
    "SUPPORTED_HEADERS_CTK",
    "SUPPORTED_NVIDIA_LIBNAMES",
    "SUPPORTED_STATIC_LIBS",
    "BitcodeLibNotFoundError",
    "DynamicLibNotAvailableError",
    "DynamicLibNotFoundError",
    "DynamicLibUnknownError",
    "LoadedDL",
    "LocatedBitcodeLib",
    "LocatedHeaderDir",
    "LocatedStaticLib",
    "StaticLibNotFoundError",
    "UnsupportedArchError",
    "find_bitcode_lib",
    "find_nvidia_binary_utility",
    "find_nvidia_header_directory",
    "find_static_lib",
    "get_cuda_path_or_home",
    "install",
    "load_nvidia_dynamic_lib",
    "locate_bitcode_lib",
    "locate_nvidia_header_directory",
    "locate_static_lib",
]

_AVAILABLE = [
    entry for entry in libraries.LIBRARIES if sys.platform != "win32" or not entry.linux_only
]
SUPPORTED_NVIDIA_LIBNAMES = tuple(entry.name for entry in _AVAILABLE if entry.in_toolkit)
SUPPORTED_HEADERS_CTK = dict(layouts.TOOLKIT_HEADERS)
SUPPORTED_BINARY_UTILITIES = tuple(layouts.FILES["binary"])
SUPPORTED_STATIC_LIBS = tuple(layouts.FILES["static"])
SUPPORTED_BITCODE_LIBS = tuple(layouts.FILES["bitcode"])


class DynamicLibNotFoundError(SafeloadError, RuntimeError):
    """No copy could be loaded. `__cause__` is safeload's own error."""


class DynamicLibNotAvailableError(DynamicLibNotFoundError):
    """NVIDIA does not ship the library for this system."""


class DynamicLibUnknownError(DynamicLibNotFoundError):
    """The name is not one of NVIDIA's."""


class StaticLibNotFoundError(SafeloadError, RuntimeError):
    """The static library is not installed."""


class BitcodeLibNotFoundError(SafeloadError, RuntimeError):
    """The bitcode library is not installed."""


class UnsupportedArchError(SafeloadError, RuntimeError):
    """Never raised here: a DLL for another processor is passed over like any other bad file."""

    def __init__(self, platform_tag: str) -> None:
        super().__init__(platform_tag)
        self.platform_tag = platform_tag


class UnsupportedBinaryError(SafeloadError, ValueError):
    """The name is not one of NVIDIA's tools."""


class _PeerAbsentError(SafeloadError, ModuleNotFoundError):
    """cuda-pathfinder is not installed."""


@dataclass
class LoadedDL:
    """A loaded library."""

    abs_path: str | None
    was_already_loaded_from_elsewhere: bool
    _handle_uint: int
    found_via: str


@dataclass
class LocatedHeaderDir:
    """A folder of headers."""

    abs_path: str | None
    found_via: str


@dataclass(frozen=True)
class _LocatedFile:
    name: str
    abs_path: str
    filename: str
    found_via: str


class LocatedStaticLib(_LocatedFile):
    """A static library's file."""


class LocatedBitcodeLib(_LocatedFile):
    """A bitcode library's file."""


@functools.cache
def load_nvidia_dynamic_lib(libname: str) -> LoadedDL:
    """Load one of NVIDIA's libraries in the global scope, once it has passed in a child."""
    loaded: LoadedDL = _load(libname, sys.modules[__name__])
    return loaded


def _load(libname: str, interface: Any) -> Any:
    """Load a library, and return or raise the classes of the module `interface`.

    That module is this one, or the real `cuda.pathfinder` after `install`.
    """
    entry = libraries.by_name(libname) if isinstance(libname, str) else None
    if entry is None:
        known = ", ".join(entry.name for entry in _AVAILABLE)
        unknown = _error_class(interface, "DynamicLibUnknownError")
        raise unknown(f"{libname!r} is not an NVIDIA library. These are: {known}")
    if entry not in _AVAILABLE:
        unavailable = _error_class(interface, "DynamicLibNotAvailableError")
        raise unavailable(f"NVIDIA ships {entry.name} for Linux only")
    try:
        library = api.load(entry.name, scope="local" if entry.interposes else "global")
    except SafeloadError as error:
        raise interface.DynamicLibNotFoundError(str(error)) from error
    label = _found_via(Candidate(library.path, library.found_via), entry.name)
    values = library.path, library.reused, library.handle, label
    return interface.LoadedDL(*values[: len(fields(interface.LoadedDL))])  # 1.1 has no `found_via`


def _error_class(interface: Any, name: str) -> Any:
    """Return an error class by name. Before 1.4, cuda-pathfinder has only the base class."""
    return getattr(interface, name, interface.DynamicLibNotFoundError)


def locate_nvidia_header_directory(libname: str) -> LocatedHeaderDir | None:
    """Return the folder of a library's headers and how it was found, or None."""
    if libname.lower() not in map(str.lower, layouts.FILES["headers"]):
        raise RuntimeError(f"no headers are known by the name {libname!r}")
    try:
        found = api.locate("headers", libname)
    except NotFoundError:
        return None
    label = "supported_install_dir" if found.found_via == "system" else _found_via(found, libname)
    return LocatedHeaderDir(paths.real(found.path), label)


def find_nvidia_header_directory(libname: str) -> str | None:
    """Return the folder of a library's headers, or None."""
    located = locate_nvidia_header_directory(libname)
    return located.abs_path if located else None


def find_nvidia_binary_utility(utility_name: str) -> str | None:
    """Return the path of one of NVIDIA's tools, or None."""
    if utility_name not in SUPPORTED_BINARY_UTILITIES:
        known = ", ".join(SUPPORTED_BINARY_UTILITIES)
        raise UnsupportedBinaryError(f"{utility_name!r} is not a known tool. These are: {known}")
    try:
        return paths.real(api.locate("binary", utility_name).path)
    except NotFoundError:
        return None


def _locate(
    kind: Literal["static", "bitcode"], name: str, absent: type[Exception]
) -> tuple[str, str, str, str]:
    if name not in layouts.FILES[kind]:
        known = ", ".join(layouts.FILES[kind])
        raise ValueError(f"{name!r} is not a known {kind} library. These are: {known}")
    try:
        found = api.locate(kind, name)
    except NotFoundError as error:
        raise absent(str(error)) from error
    return name, paths.real(found.path), os.path.basename(found.path), _found_via(found, name)


def locate_static_lib(name: str) -> LocatedStaticLib:
    """Return a static library and how it was found, or raise StaticLibNotFoundError."""
    return LocatedStaticLib(*_locate("static", name, StaticLibNotFoundError))


def find_static_lib(name: str) -> str:
    """Return a static library's path, or raise StaticLibNotFoundError."""
    return locate_static_lib(name).abs_path


def locate_bitcode_lib(name: str) -> LocatedBitcodeLib:
    """Return a bitcode library and how it was found, or raise BitcodeLibNotFoundError."""
    return LocatedBitcodeLib(*_locate("bitcode", name, BitcodeLibNotFoundError))


def find_bitcode_lib(name: str) -> str:
    """Return a bitcode library's path, or raise BitcodeLibNotFoundError."""
    return locate_bitcode_lib(name).abs_path


def get_cuda_path_or_home() -> str | None:
    """Return CUDA_PATH, or else CUDA_HOME. Warn if both are set and differ."""
    roots = [os.environ[name] for name in LAYOUT.variables if os.environ.get(name)]
    if len({os.path.normcase(paths.real(root)) for root in roots}) > 1:
        warnings.warn("CUDA_PATH and CUDA_HOME differ, so CUDA_PATH is used", stacklevel=2)
    return roots[0] if roots else None


def install() -> None:
    """Make the real package's `load_nvidia_dynamic_lib` go through safeload.

    Its results and errors keep their own classes, which is how its users recognise them.
    """
    try:
        package: Any = importlib.import_module("cuda.pathfinder")
    except ModuleNotFoundError as error:
        raise _PeerAbsentError(
            "cuda-pathfinder is not installed, so there is nothing to patch. "
            "The functions of safeload.pathfinder work without it.",
            name="cuda.pathfinder",
        ) from error
    original = package.load_nvidia_dynamic_lib
    if original.__module__ == __name__:
        return

    @functools.cache
    def load_nvidia_dynamic_lib(libname: str) -> Any:
        return _load(libname, package)

    defining_module: Any = sys.modules[original.__module__]
    package.load_nvidia_dynamic_lib = load_nvidia_dynamic_lib
    defining_module.load_nvidia_dynamic_lib = load_nvidia_dynamic_lib
    # Modules that have already imported the original function keep it, so patch what it calls.
    defining_module._load_lib_no_cache = load_nvidia_dynamic_lib.__wrapped__


def _found_via(found: Candidate, name: str) -> str:
    """Translate a candidate's `found_via` into cuda-pathfinder's term."""
    if found.found_via == "toolkit":
        entry = libraries.by_name(layouts.library_of(name))
        product = [entry.variable] if entry and entry.variable else []
        for variable in (*product, *LAYOUT.variables):
            if any(found.path.startswith(root + os.sep) for root in paths.from_variable(variable)):
                return variable if variable in product else "CUDA_PATH"
        return "system-ctk-root"
    return {
        "wheel": "site-packages",
        "conda": "conda",
        "loaded": "was-already-loaded-from-elsewhere",
    }.get(found.found_via, "system-search")
