"""On Windows the list comes from EnumProcessModulesEx.

That call takes no lock, so modules may come and go while the list is read.
"""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform == "win32"

from .._util import files, paths
from ..errors import ProbeUnavailableError
from ..results import Module
from ..system import loader
from ..system.native.windows import LIST_MODULES_ALL, THIS_PROCESS, kernel32, last_error
from .loaded_library import LoadedLibrary

_MAX_TRIES = 100
_LONGEST_PATH = 32768
_QUERY_AND_READ = 0x400 | 0x10
_STILL_ACTIVE = 259
_INVALID_PARAMETER = 87


def libraries() -> list[LoadedLibrary]:
    """List this process's libraries in load order."""
    found = []
    for name in _module_names(THIS_PROCESS):
        path = paths.short(name)
        binary = loader.try_read(path)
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
    buffer = ctypes.create_unicode_buffer(_LONGEST_PATH)
    names = []
    # The first module is the program. The handles are borrowed, and must not be closed.
    for module in _module_handles(process)[1:]:
        if process == THIS_PROCESS:
            length = kernel32.GetModuleFileNameW(module, buffer, _LONGEST_PATH)
        else:
            length = kernel32.K32GetModuleFileNameExW(process, module, buffer, _LONGEST_PATH)
        if length:  # else the module has been unloaded since
            names.append(buffer.value)
    return names


def _module_handles(process: int) -> list[int]:
    capacity, size = 256, ctypes.c_uint32()
    for _ in range(_MAX_TRIES):
        handles = (ctypes.c_void_p * capacity)()
        if kernel32.K32EnumProcessModulesEx(
            process, handles, ctypes.sizeof(handles), ctypes.byref(size), LIST_MODULES_ALL
        ):
            count = size.value // ctypes.sizeof(ctypes.c_void_p)
            if count <= capacity:
                return [handle for handle in handles[:count] if handle]
            capacity = 2 * count
    raise ProbeUnavailableError(f"cannot list a process's libraries: {last_error().strerror}")
