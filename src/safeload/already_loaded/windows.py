"""Lists libraries on Windows, through EnumProcessModulesEx."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform == "win32"

from ..base import files, paths
from ..base.errors import ProbeUnavailableError
from ..base.results import Module
from ..system import headers
from ..system.windows.native import THIS_PROCESS, kernel32, last_error, module_handles, module_names
from .library import LoadedLibrary

_QUERY_AND_READ = 0x400 | 0x10
_STILL_ACTIVE = 259
_INVALID_PARAMETER = 87


def libraries() -> list[LoadedLibrary]:
    """List this process's libraries in load order."""
    found = []
    for name in _module_names(THIS_PROCESS):
        path = paths.short(name)
        binary = headers.try_read(path)
        identity = binary.identity if binary else (0, hash(path))
        deleted = not binary and not files.identity(path)  # a loaded DLL can be renamed
        soname = os.path.basename(path)
        found.append(LoadedLibrary(path, path, name, identity, soname, binary, deleted))
    return found


def modules(pid: int) -> list[Module]:
    """List any process's libraries."""
    process = _open_process(pid)
    try:
        exit_code = ctypes.c_uint32()
        kernel32.GetExitCodeProcess(process, ctypes.byref(exit_code))
        if exit_code.value != _STILL_ACTIVE:
            raise ProcessLookupError(pid)
        names = _module_names(THIS_PROCESS if pid == os.getpid() else process)
    finally:
        kernel32.CloseHandle(process)
    return [
        Module(path, os.path.basename(path), deleted=not files.identity(path))
        for path in map(paths.short, names)
    ]


def _open_process(pid: int) -> int:
    if pid >= 1 << 32:
        raise ProcessLookupError(pid)
    process: int | None = kernel32.OpenProcess(_QUERY_AND_READ, False, pid)
    if process:
        return process
    if ctypes.get_last_error() == _INVALID_PARAMETER:
        raise ProcessLookupError(pid)
    raise last_error()


def _module_names(process: int) -> list[str]:
    try:
        return module_names(process, module_handles(process)[1:])
    except OSError as error:
        reason = error.strerror
        raise ProbeUnavailableError(f"cannot list a process's libraries: {reason}") from None
