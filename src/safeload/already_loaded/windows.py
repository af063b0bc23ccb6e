"""EnumProcessModulesEx takes no lock, so modules may come and go while it reads."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform == "win32"

from .. import paths
from ..errors import ProbeUnavailableError
from ..results import Module
from ..system import loader
from ..system.native.windows import LIST_MODULES_ALL, THIS_PROCESS, kernel32, last_error
from .resident import Resident

_TRIES = 100
_LONGEST_PATH = 32768
_QUERY_AND_READ = 0x400 | 0x10
_STILL_ACTIVE = 259
_INVALID_PARAMETER = 87


def residents() -> list[Resident]:
    found = []
    for name in _names(THIS_PROCESS):
        path = _plain(name)
        binary = loader.try_read(path)
        identity = binary.identity if binary else (0, hash(path))
        gone = not binary and not paths.identity(path)  # a loaded DLL can be renamed
        found.append(Resident(path, path, name, identity, os.path.basename(path), binary, gone))
    return found


def modules(pid: int) -> list[Module]:
    process = kernel32.OpenProcess(_QUERY_AND_READ, False, pid) if pid < 1 << 32 else None
    if not process:
        absent = pid >= 1 << 32 or ctypes.get_last_error() == _INVALID_PARAMETER
        raise ProcessLookupError(pid) if absent else last_error()
    try:
        code = ctypes.c_uint32()
        kernel32.GetExitCodeProcess(process, ctypes.byref(code))
        if code.value != _STILL_ACTIVE:
            raise ProcessLookupError(pid)
        files = map(_plain, _names(THIS_PROCESS if pid == os.getpid() else process))
        return [Module(path, os.path.basename(path), not paths.identity(path)) for path in files]
    finally:
        kernel32.CloseHandle(process)


def _names(process: int) -> list[str]:
    buffer = ctypes.create_unicode_buffer(_LONGEST_PATH)
    names = []
    for module in _handles(process)[1:]:  # the handles are not ours to close
        if process == THIS_PROCESS:
            length = kernel32.GetModuleFileNameW(module, buffer, _LONGEST_PATH)
        else:
            length = kernel32.K32GetModuleFileNameExW(process, module, buffer, _LONGEST_PATH)
        if length:  # else it has been unloaded since
            names.append(buffer.value)
    return names


def _handles(process: int) -> list[int]:
    capacity, size = 256, ctypes.c_uint32()
    for _ in range(_TRIES):
        handles = (ctypes.c_void_p * capacity)()
        if kernel32.K32EnumProcessModulesEx(
            process, handles, ctypes.sizeof(handles), ctypes.byref(size), LIST_MODULES_ALL
        ):
            count = size.value // ctypes.sizeof(ctypes.c_void_p)
            if count <= capacity:
                return [handle for handle in handles[:count] if handle]
            capacity = 2 * count
    raise ProbeUnavailableError(f"cannot list a process's libraries: {last_error().strerror}")


def _plain(name: str) -> str:
    return "\\" + name[7:] if name.startswith("\\\\?\\UNC\\") else name.removeprefix("\\\\?\\")
