"""Calls into the Windows loader and the C runtime: LoadLibraryExW and its relatives."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform == "win32"

from ...base.paths import long

_pointer, _text, _dword, _bool = ctypes.c_void_p, ctypes.c_wchar_p, ctypes.c_uint32, ctypes.c_int
_SIGNATURES = {
    "LoadLibraryExW": (_pointer, _text, _pointer, _dword),
    "FreeLibrary": (_bool, _pointer),
    "GetModuleHandleExW": (_bool, _dword, _text, _pointer),
    "AddDllDirectory": (_pointer, _text),
    "GetSystemDirectoryW": (_dword, _pointer, _dword),
    "K32EnumProcessModulesEx": (_bool, _pointer, _pointer, _dword, _pointer, _dword),
    "K32GetModuleFileNameExW": (_dword, _pointer, _pointer, _pointer, _dword),
    "GetModuleFileNameW": (_dword, _pointer, _pointer, _dword),
    "GetProcessHandleCount": (_bool, _pointer, _pointer),
    "GetExitCodeProcess": (_bool, _pointer, _pointer),
    "OpenProcess": (_pointer, _dword, _bool, _dword),
    "TerminateProcess": (_bool, _pointer, _dword),
    "DuplicateHandle": (_bool, _pointer, _pointer, _pointer, _pointer, _dword, _bool, _dword),
    "GetStdHandle": (_pointer, ctypes.c_int32),
    "CloseHandle": (_bool, _pointer),
    "CreateJobObjectW": (_pointer, _pointer, _text),
    "SetInformationJobObject": (_bool, _pointer, _dword, _pointer, _dword),
    "QueryInformationJobObject": (_bool, _pointer, _dword, _pointer, _dword, _pointer),
    "AssignProcessToJobObject": (_bool, _pointer, _pointer),
    "TerminateJobObject": (_bool, _pointer, _dword),
}
# A private copy, since `ctypes.windll` shares its prototypes with every other package.
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
for _name, (_result, *_arguments) in _SIGNATURES.items():
    getattr(kernel32, _name).restype, getattr(kernel32, _name).argtypes = _result, _arguments

c_runtime = ctypes.CDLL("ucrtbase")
c_runtime.signal.restype = _pointer

THIS_PROCESS = -1
# LOAD_LIBRARY_SEARCH_DEFAULT_DIRS and _DLL_LOAD_DIR: neither PATH nor the working directory.
_SAFE_SEARCH = 0x1000 | 0x100
_PIN, _UNCHANGED_REFCOUNT = 1, 2
_LIST_MODULES_ALL = 3
_MAX_TRIES = 100
_LONGEST_PATH = 32768
_MODE_BITS = 0x03000000 | 0x0008001F | 0x00000300  # _MCW_DN, _MCW_EM and _MCW_RC

_NO_ACCESS = 998  # the loader's own error for an access violation


class LoaderError(OSError):
    """The system loader refused a library. `code` is the number of the error."""

    def __init__(self, text: str, code: int) -> None:
        super().__init__(text)
        self.code = code


def last_error() -> OSError:
    """Return the error of the last call through `kernel32`."""
    return ctypes.WinError(ctypes.get_last_error())


# Opening and closing libraries


def open_flags(is_global: bool, deepbind: bool = False, lazy: bool = False) -> int:
    """Return the flags for safeload's own loads. Windows has no scopes and no lazy binding."""
    return _SAFE_SEARCH


def close_library(handle: int) -> None:
    """Release a handle."""
    kernel32.FreeLibrary(handle)


def open_library(name: bytes, flags: int) -> int:
    """Open a library, and return its handle."""
    try:
        handle: int | None = kernel32.LoadLibraryExW(os.fsdecode(name), None, flags)
    except OSError as error:  # ctypes has caught a crash in the loader itself
        raise LoaderError(str(error), _NO_ACCESS) from None
    if not handle:
        code = ctypes.get_last_error()
        raise LoaderError(ctypes.FormatError(code).strip(), code & 0xFFFFFFFF)
    return handle


def is_already_loaded(name: bytes, flags: int) -> bool:
    """Say whether `open_library` could only give back a library that is already loaded."""
    handle = ctypes.byref(_pointer())
    return bool(kernel32.GetModuleHandleExW(_UNCHANGED_REFCOUNT, os.fsdecode(name), handle))


def flags_for(caller: str, name: str, flags: int | None) -> int:
    """Return the flags that reach LoadLibraryExW when `caller` gets `flags`."""
    if caller == "import" or (caller == "cffi" and not flags and os.path.dirname(name)):
        return _SAFE_SEARCH
    return flags or 0


def has_global_flag(flags: int) -> bool:
    """Return False, since Windows has no global scope."""
    return False


def as_cdll(path: str, handle: int) -> ctypes.CDLL:
    """Wrap a handle. Some releases of CPython ignore `handle=`, and would open the path again."""
    library = ctypes.CDLL("kernel32")
    library._name, library._handle = path, handle
    return library


def add_alias(handle: int, name: bytes) -> bool:
    """Return False, since Windows knows a DLL only by its file name."""
    return False


def pin(name: str, is_global: bool) -> int | None:
    """Prevent a library from being unloaded, and return its handle. None if it is not loaded."""
    handle = _pointer()
    kernel32.GetModuleHandleExW(_PIN, long(name), ctypes.byref(handle))
    return handle.value


def has_global_symbol(name: str) -> bool:
    """Return False, since Windows has no global scope."""
    return False


def cpp_runtimes(names: tuple[bytes, ...]) -> set[int]:
    """Return nothing, since a DLL's own copy of the C++ runtime shares no variables."""
    return set()


# Listing a process's libraries, and detecting changes to the list


def change_counts() -> list[int]:
    """Count the libraries. Windows keeps no count of loads and unloads."""
    return [len(module_handles(THIS_PROCESS))]


def library_names() -> list[bytes]:
    """List this process's libraries."""
    return list(map(os.fsencode, module_names(THIS_PROCESS, module_handles(THIS_PROCESS)[1:])))


class NewLibraries:
    """Finds the libraries that one open adds to this process. Create it before the open."""

    def __init__(self) -> None:
        self._before = set(module_handles(THIS_PROCESS))

    def names(self, handle: int) -> list[bytes]:
        """List the opened library, and then its new dependencies. Empty if nothing was added."""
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


# The calling thread's floating-point control word


class KeepFloatMode:
    """Restores the floating-point mode after a `with` block. `changed` says whether it had to."""

    changed = False

    def __enter__(self) -> KeepFloatMode:
        self._saved = c_runtime._controlfp(0, 0) & _MODE_BITS
        return self

    def __exit__(self, *_: object) -> None:
        self.changed = c_runtime._controlfp(0, 0) & _MODE_BITS != self._saved
        if self.changed:
            c_runtime._controlfp(self._saved, _MODE_BITS)


# Stack sizes


def thread_stack_size() -> int | None:
    """Return None, since a thread's default stack is as large as the main thread's."""
    return None


def main_stack_size() -> int:
    """Return 0, which gives a new thread the program's default, as the main thread has."""
    return 0
