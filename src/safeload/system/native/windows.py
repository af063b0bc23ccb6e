"""LoadLibraryExW and its relatives. The package's docstring has the contract."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform == "win32"

import msvcrt

from ..._util.paths import long
from .error import LoaderError

_pointer, _text, _dword, _bool = ctypes.c_void_p, ctypes.c_wchar_p, ctypes.c_uint32, ctypes.c_int
_SIGNATURES = {
    "LoadLibraryExW": (_pointer, _text, _pointer, _dword),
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
LIST_MODULES_ALL = 3
# LOAD_LIBRARY_SEARCH_DEFAULT_DIRS and _DLL_LOAD_DIR: neither PATH nor the working directory.
_SAFE_SEARCH = 0x1000 | 0x100
_PIN = 1
_NO_DIALOGS = 0x8003
_PROCESS_DUP_HANDLE, _SAME_ACCESS = 0x40, 2


def last_error() -> OSError:
    """Return the error of the last call through `kernel32`."""
    return ctypes.WinError(ctypes.get_last_error())


def open_library(path: bytes, is_global: bool, deepbind: bool = False, lazy: bool = False) -> int:
    """Open a library and return its handle. Windows has no scopes and no lazy binding."""
    handle: int | None = kernel32.LoadLibraryExW(long(os.fsdecode(path)), None, _SAFE_SEARCH)
    if not handle:
        code = ctypes.get_last_error()
        raise LoaderError(ctypes.FormatError(code).strip(), code & 0xFFFFFFFF)
    return handle


def as_cdll(path: str, handle: int) -> ctypes.CDLL:
    """Wrap a handle. Some releases of CPython ignore `handle=`, and would open the path again."""
    library = ctypes.CDLL("kernel32")
    library._name, library._handle = path, handle
    return library


def thread_stack_size() -> int | None:
    """Return None, since a child's stack is the program's default, which threads have too."""
    return None


def close_library(handle: int) -> None:
    """Give a handle back."""
    kernel32.FreeLibrary(_pointer(handle))


def add_alias(handle: int, name: bytes) -> bool:
    """Return False, since a DLL answers to its file's name alone."""
    return False


def pin(name: str, is_global: bool) -> int | None:
    """Keep a loaded library for good, and return its handle. None if it is not loaded."""
    handle = _pointer()
    kernel32.GetModuleHandleExW(_PIN, long(name), ctypes.byref(handle))
    return handle.value


def has_global_symbol(name: str) -> bool:
    """Return False, since Windows has no global scope."""
    return False


def become_child(arguments: list[str]) -> tuple[int, int]:
    """Prepare this process to be a child, and return the descriptors for requests and replies."""
    host_id, requests, replies, *dll_directories = arguments
    kernel32.SetErrorMode(_NO_DIALOGS)
    for folder in dll_directories:
        kernel32.AddDllDirectory(folder)
    # The handles are copied from the host. Inherited ones would not get past a venv's launcher.
    host = kernel32.OpenProcess(_PROCESS_DUP_HANDLE, False, int(host_id))
    descriptors = _copy_handle(host, int(requests)), _copy_handle(host, int(replies))
    kernel32.CloseHandle(host)
    return descriptors


def _copy_handle(process: int, handle: int) -> int:
    """Open another process's handle as a descriptor of this process."""
    copy = _pointer()
    if not kernel32.DuplicateHandle(
        process, handle, THIS_PROCESS, ctypes.byref(copy), 0, False, _SAME_ACCESS
    ):
        raise last_error()
    return msvcrt.open_osfhandle(copy.value or 0, os.O_NOINHERIT)


def footprint() -> tuple[int, int]:
    """Count this process's libraries and handles."""
    size, handles, first = _dword(), _dword(), _pointer()
    kernel32.K32EnumProcessModulesEx(
        THIS_PROCESS, ctypes.byref(first), 0, ctypes.byref(size), LIST_MODULES_ALL
    )
    kernel32.GetProcessHandleCount(THIS_PROCESS, ctypes.byref(handles))
    return size.value // ctypes.sizeof(_pointer), handles.value


def write_at_exit(descriptor: int, data: bytes) -> None:
    """Do nothing, since Windows never loses an exit status."""


def leave() -> None:
    """End this process without running destructors."""
    kernel32.TerminateProcess(THIS_PROCESS, 0)  # os._exit would wait for every DllMain
