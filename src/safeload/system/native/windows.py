from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform == "win32"

import msvcrt

from ...paths import long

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
    "CloseHandle": (_bool, _pointer),
    "CreateJobObjectW": (_pointer, _pointer, _text),
    "SetInformationJobObject": (_bool, _pointer, _dword, _pointer, _dword),
    "QueryInformationJobObject": (_bool, _pointer, _dword, _pointer, _dword, _pointer),
    "AssignProcessToJobObject": (_bool, _pointer, _pointer),
    "TerminateJobObject": (_bool, _pointer, _dword),
}
# Our own, since `ctypes.windll` shares its prototypes with every other package.
kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
for _name, (_result, *_arguments) in _SIGNATURES.items():
    getattr(kernel32, _name).restype, getattr(kernel32, _name).argtypes = _result, _arguments

THIS_PROCESS = -1
LIST_MODULES_ALL = 3
# LOAD_LIBRARY_SEARCH_DEFAULT_DIRS and _DLL_LOAD_DIR: neither PATH nor the working directory.
_SAFE_SEARCH = 0x1000 | 0x100
_PIN = 1
_NO_DIALOGS = 0x8003
_PROCESS_DUP_HANDLE, _SAME_ACCESS = 0x40, 2


def last_error() -> OSError:
    return ctypes.WinError(ctypes.get_last_error())


def open_library(path: bytes, is_global: bool, deepbind: bool = False, lazy: bool = False) -> int:
    """Windows has no scopes and no lazy binding. The error's text starts with its code."""
    handle: int | None = kernel32.LoadLibraryExW(long(os.fsdecode(path)), None, _SAFE_SEARCH)
    if not handle:
        code = ctypes.get_last_error()
        raise OSError(f"error {code & 0xFFFFFFFF}: {ctypes.FormatError(code).strip()}")
    return handle


def close_library(handle: int) -> None:
    kernel32.FreeLibrary(handle)


def pin(name: str, is_global: bool) -> int | None:
    handle = _pointer()
    kernel32.GetModuleHandleExW(_PIN, long(name), ctypes.byref(handle))
    return handle.value


def has_global_symbol(name: str) -> bool:
    return False


def become_child(arguments: list[str]) -> tuple[int, int]:
    """`arguments` are the host's id, its two handles for us, and its DLL directories."""
    kernel32.SetErrorMode(_NO_DIALOGS)
    for folder in arguments[3:]:
        kernel32.AddDllDirectory(folder)
    # We take the handles from the host. Inherited ones would not get past a venv's launcher.
    host = kernel32.OpenProcess(_PROCESS_DUP_HANDLE, False, int(arguments[0]))
    descriptors = []
    for theirs in map(int, arguments[1:3]):
        ours = _pointer()
        where = ctypes.byref(ours)
        if not kernel32.DuplicateHandle(host, theirs, THIS_PROCESS, where, 0, False, _SAME_ACCESS):
            raise last_error()
        descriptors.append(msvcrt.open_osfhandle(ours.value or 0, os.O_NOINHERIT))
    kernel32.CloseHandle(host)
    return descriptors[0], descriptors[1]


def footprint() -> tuple[int, int]:
    size, handles, first = _dword(), _dword(), _pointer()
    kernel32.K32EnumProcessModulesEx(
        THIS_PROCESS, ctypes.byref(first), 0, ctypes.byref(size), LIST_MODULES_ALL
    )
    kernel32.GetProcessHandleCount(THIS_PROCESS, ctypes.byref(handles))
    return size.value // ctypes.sizeof(_pointer), handles.value


def leave() -> None:
    kernel32.TerminateProcess(THIS_PROCESS, 0)  # os._exit would wait for every DllMain
