"""The rules of LoadLibraryExW ("Dynamic-link library search order")."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform == "win32"

from ... import paths
from ..native.windows import kernel32
from .files import Name, first_acceptable, is_hash

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from ...binary import Binary

HAS_SCOPES = False
_SEARCH_APPLICATION_DIR, _SEARCH_USER_DIRS = 0x200, 0x400
_ntdll = ctypes.WinDLL("ntdll")


def parse_name(file_name: str) -> Name | None:
    """cudart64_13.dll, cupti64_2026.1.1.dll, nvJitLink_130_0.dll, libfoo-1.dll, sqlite3.dll."""
    whole = file_name.lower().removesuffix(".dll")
    if len(whole) == len(file_name):
        return None
    stem, _, last = whole.rpartition("-")
    is_private = bool(stem) and is_hash(last)  # delvewheel's doing
    stem = stem if is_private else whole
    version = ""
    while (cut := max(stem.rfind("_"), stem.rfind("-"))) > 0:
        if not stem[cut + 1 :].replace(".", "").isdecimal():
            break
        stem, version = stem[:cut], stem[cut:] + version
    numbers = paths.numbers_in(version)
    if numbers and 100 <= numbers[0] < 1000:  # 110 is 11.0, which is older than 13
        numbers = (*divmod(numbers[0], 10), *numbers[1:])
    stems = (whole, stem, stem.removesuffix("64"), stem.removeprefix("lib"))
    return Name(tuple(dict.fromkeys(stems)), numbers, is_private)


def is_file_name(text: str) -> bool:
    return text.lower().endswith((".dll", ".pyd"))


def pattern(stem: str) -> str:
    return f"{stem}*.dll"


def name_key(name: str) -> str:
    return name.lower()


def is_virtual(name: str) -> bool:
    return name.lower().startswith(("api-ms-win-", "ext-ms-"))  # API sets


def library_path() -> list[str]:
    entries = map(paths.tidy, os.environ.get("PATH", "").split(os.pathsep))
    return [paths.absolute(entry) for entry in entries if os.path.isabs(entry)]


def system_folders(wanted: Callable[[str], bool]) -> list[str]:
    return [*_dll_directories(), _system_directory()]


def own_folders(binary: Binary) -> list[str]:
    return [os.path.dirname(binary.path)]


def is_system(folder: str) -> bool:
    return folder.lower() == _system_directory().lower()


def may_be_overlooked(folder: str) -> bool:
    return False


def resolve(name: str, users: Sequence[Binary] = (), late: bool = False) -> str | None:
    if late:  # a plain LoadLibrary, which does not look beside its caller
        folders = [*_dll_directories(_SEARCH_APPLICATION_DIR), _system_directory()]
    else:  # the folder of the DLL that was asked for serves all that it brings in
        folders = [*(own_folders(users[-1]) if users else []), *system_folders(bool)]
    return first_acceptable([os.path.join(folder, name) for folder in folders])


def child_setting(preloaded: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    return dict(os.environ), _dll_directories()


def _system_directory() -> str:
    buffer = ctypes.create_unicode_buffer(1024)
    kernel32.GetSystemDirectoryW(buffer, len(buffer))
    return buffer.value


def _dll_directories(flags: int = _SEARCH_APPLICATION_DIR | _SEARCH_USER_DIRS) -> list[str]:
    """The program's folder, then those of `os.add_dll_directory`. Only ntdll can list them."""
    found, unused = ctypes.c_void_p(), ctypes.c_void_p()
    if _ntdll.LdrGetDllPath("any.dll", flags, ctypes.byref(found), ctypes.byref(unused)):
        return [sys.base_prefix]
    folders = ctypes.wstring_at(found).split(";") if found else []
    _ntdll.RtlReleasePath(found)
    return [folder for folder in folders if folder]
