"""A model of how LoadLibraryExW names DLLs and searches for them.

The rules are in Microsoft's "Dynamic-link library search order".
"""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

assert sys.platform == "win32"

from ...base import paths
from ...base.text import numbers_in
from ..binary import Binary
from ..headers import Name, acceptable, is_hash
from .native import kernel32

HAS_SCOPES = False
VARIABLE_PREFIXES = ("PATH",)
HOW_TO_ADD_A_FOLDER = "first give its folder to os.add_dll_directory"
_SEARCH_APPLICATION_DIR, _SEARCH_USER_DIRS = 0x200, 0x400
_VERSION_SUFFIX = re.compile(r"(?<=.)([_-]\.*\d[.\d]*)+$")  # "_2026.1.1" in "cupti64_2026.1.1"
_PADDED_VERSION = re.compile(r"(.*[a-z])0(\d)(\d\d)")  # "hiprtc0701" is hiprtc 7.1
_ntdll = ctypes.WinDLL("ntdll")


# Names


def parse_name(file_name: str) -> Name | None:
    """Take apart a name such as cudart64_13.dll, nvJitLink_130_0.dll or libfoo-1.dll."""
    if not file_name.lower().endswith(".dll"):
        return None
    whole = file_name.lower().removesuffix(".dll")
    without_hash, _, last_part = whole.rpartition("-")
    is_private = bool(without_hash) and is_hash(last_part)  # delvewheel adds a hash
    name = without_hash if is_private else whole
    if padded := _PADDED_VERSION.fullmatch(name):
        name = padded.expand(r"\1_\2_\3")
    stem = _VERSION_SUFFIX.sub("", name)
    numbers = numbers_in(name.removeprefix(stem))
    if numbers and 100 <= numbers[0] < 1000:  # 110 is 11.0, which is older than 13
        numbers = (*divmod(numbers[0], 10), *numbers[1:])
    stems = (whole, stem, stem.removesuffix("64"), stem.removeprefix("lib"))
    return Name(tuple(dict.fromkeys(stems)), numbers, is_private)


def is_file_name(text: str) -> bool:
    """Say whether a target is a file's name, and not a short name."""
    return text.lower().endswith((".dll", ".pyd"))


def pattern(stem: str) -> str:
    """Return, for messages, a glob for the files that a short name matches."""
    return f"{stem}*.dll"


def name_key(name: str) -> str:
    """Return the name in lower case, since Windows ignores case."""
    return name.lower()


def is_virtual(name: str) -> bool:
    """Say whether a dependency is an API set."""
    return name.lower().startswith(("api-ms-win-", "ext-ms-"))


def is_runtime(name: str) -> bool:
    """Say whether a DLL is a part of the C or C++ runtime."""
    return name.lower().startswith(("ucrtbase", "msvcrt", "msvcp", "vcruntime"))


def expand_tokens(path: str, origin: str | None = None) -> str:
    """Return the path as it is, since Windows replaces nothing in it."""
    return path


def with_variants(folders: Iterable[str]) -> list[str]:
    """Return the folders as they are, since Windows has no subfolders by processor."""
    return list(folders)


# Folders


def library_path() -> list[str]:
    """List the absolute folders of PATH."""
    entries = map(paths.tidy, os.environ.get("PATH", "").split(os.pathsep))
    return [paths.absolute(entry) for entry in entries if os.path.isabs(entry)]


def system_folders(is_wanted: Callable[[str], bool]) -> list[str]:
    """List the program's folder, those of `os.add_dll_directory`, and System32."""
    return [*_dll_directories(), _system_directory()]


def own_folders(binary: Binary) -> list[str]:
    """List the folder that a DLL is in."""
    return [os.path.dirname(binary.path)]


def is_system(folder: str) -> bool:
    """Say whether a folder is System32."""
    return folder.lower() == _system_directory().lower()


def may_be_cached_as_absent(folder: str) -> bool:
    """Return False, since Windows looks in every folder each time."""
    return False


def _system_directory() -> str:
    buffer = ctypes.create_unicode_buffer(1024)
    kernel32.GetSystemDirectoryW(buffer, len(buffer))
    return buffer.value


def _dll_directories(flags: int = _SEARCH_APPLICATION_DIR | _SEARCH_USER_DIRS) -> list[str]:
    """List the program's folder and those of `os.add_dll_directory`. Only ntdll exposes them."""
    found, unused = ctypes.c_void_p(), ctypes.c_void_p()
    if _ntdll.LdrGetDllPath("any.dll", flags, ctypes.byref(found), ctypes.byref(unused)):
        return [sys.base_prefix]
    folders = ctypes.wstring_at(found).split(";") if found else []
    _ntdll.RtlReleasePath(found)
    return [folder for folder in folders if folder]


# The search


def resolve_all(
    name: str, dependents: Sequence[Binary] = (), is_late: bool = False
) -> Iterator[str]:
    """Yield each file at which Windows would stop its search for a name."""
    if is_late:  # a plain LoadLibrary, which does not look beside its caller
        folders = _dll_directories(_SEARCH_APPLICATION_DIR)
    elif dependents:  # the requested DLL's folder is searched for indirect dependencies too
        folders = [*own_folders(dependents[-1]), *_dll_directories()]
    else:
        folders = _dll_directories()
    folders.append(_system_directory())
    return acceptable([os.path.join(folder, name) for folder in folders])


def resolve(name: str, dependents: Sequence[Binary] = (), is_late: bool = False) -> str | None:
    """Return the file that the loader would open for a name."""
    return next(resolve_all(name, dependents, is_late), None)


def resolve_bare_name(name: str) -> str | None:
    """Return the file that ctypes would open for a name with no folder, in any `winmode`."""
    file_name = name if "." in name else f"{name}.dll"
    on_path = acceptable(os.path.join(folder, file_name) for folder in library_path())
    return next(resolve_all(file_name), None) or next(on_path, None)


# Settings for a child, and facts for messages


def child_settings(preloaded: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Return a child's environment, and the DLL directories, which a child does not inherit."""
    return dict(os.environ), _dll_directories()


def variables_at_start() -> dict[str, str]:
    """Return the present variables, since Python changes none as it starts on Windows."""
    return dict(os.environ)


def how_to_add(folder: str) -> str:
    """Return advice on how to make the loader search one more folder."""
    return f"call os.add_dll_directory({folder!r}) first"


def glibc_version() -> str | None:
    """Return None, since Windows has no glibc."""
    return None
