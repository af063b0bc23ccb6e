"""Tells whether this process's libraries have changed, and lists a process's modules."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform == "win32"

from .windows import THIS_PROCESS, kernel32, last_error

_LIST_MODULES_ALL = 3
_MAX_TRIES = 100
_LONGEST_PATH = 32768


def change_counts() -> list[int]:
    """Count the libraries. Windows keeps no count of loads and unloads."""
    return [len(module_handles(THIS_PROCESS))]


def library_names() -> list[bytes]:
    """List this process's libraries."""
    return list(map(os.fsencode, module_names(THIS_PROCESS, module_handles(THIS_PROCESS)[1:])))


class Additions:
    """Names what one open adds to this process. Make this before the open."""

    def __init__(self) -> None:
        self._before = set(module_handles(THIS_PROCESS))

    def names(self, handle: int) -> list[bytes]:
        """List the library that was opened, and then what came with it. None may be new."""
        added = [each for each in module_handles(THIS_PROCESS) if each not in self._before]
        added.sort(key=lambda each: each != handle)
        return list(map(os.fsencode, module_names(THIS_PROCESS, added)))


def module_handles(process: int) -> list[int]:
    """List a process's modules, the program first. The handles must not be closed.

    EnumProcessModulesEx takes no lock, so modules may come and go while the list is read.
    """
    capacity, size = 256, ctypes.c_uint32()
    for _ in range(_MAX_TRIES):
        handles = (ctypes.c_void_p * capacity)()
        if kernel32.K32EnumProcessModulesEx(
            process, handles, ctypes.sizeof(handles), ctypes.byref(size), _LIST_MODULES_ALL
        ):
            count = size.value // ctypes.sizeof(ctypes.c_void_p)
            if count <= capacity:
                return [handle for handle in handles[:count] if handle]
            capacity = 2 * count
    raise last_error()


def module_names(process: int, modules: list[int]) -> list[str]:
    """Return the path of each module that is still loaded."""
    buffer = ctypes.create_unicode_buffer(_LONGEST_PATH)
    names = []
    for module in modules:
        if process == THIS_PROCESS:
            length = kernel32.GetModuleFileNameW(module, buffer, _LONGEST_PATH)
        else:
            length = kernel32.K32GetModuleFileNameExW(process, module, buffer, _LONGEST_PATH)
        if length:
            names.append(buffer.value)
    return names
