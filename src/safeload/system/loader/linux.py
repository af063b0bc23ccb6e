"""The rules of ld.so(8)."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform != "win32"

from ... import paths
from ..native.linux import libc
from . import linux_folders
from .files import Name, first_acceptable, is_hash

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from ...binary import Binary

HAS_SCOPES = True
_READ_AT_START = ("LD_", "GLIBC_TUNABLES")


def parse_name(file_name: str) -> Name | None:
    stem, so, version = file_name.rpartition(".so")
    if not (so and stem.startswith("lib")) or version.strip(".0123456789"):
        return None
    if version and not version.startswith("."):
        return None
    stem = stem[3:]
    # auditwheel makes libcudart-d0da41ae.so.11.0, and PyTorch's scripts libcudart.41118559.so.12
    if is_hash(stem[-8:]) and stem[-9:-8] in ("-", "."):
        return Name((stem, stem[:-9]), paths.numbers_in(version), True)
    return Name((stem,), paths.numbers_in(version), False)


def is_file_name(text: str) -> bool:
    return text.endswith(".so") or ".so." in text


def pattern(stem: str) -> str:
    return f"lib{stem}.so*"


def name_key(name: str) -> str:
    return name


def is_virtual(name: str) -> bool:
    return False


def library_path() -> list[str]:
    # The loader reads an empty entry as ".". We never search the working directory.
    return [folder for folder in linux_folders.startup().library_path if os.path.isabs(folder)]


def system_folders(wanted: Callable[[str], bool]) -> list[str]:
    startup = linux_folders.startup()
    cached = [os.path.dirname(path) for name, path in linux_folders.cache().items() if wanted(name)]
    return [*startup.program_rpath, *cached, *startup.defaults]


def own_folders(binary: Binary) -> list[str]:
    return linux_folders.expand(binary.runpath or binary.rpath, binary.path)


def is_system(folder: str) -> bool:
    return paths.identity(folder) in linux_folders.system_identities()


def may_be_overlooked(folder: str) -> bool:
    """glibc never looks again in a folder that it once found absent, though a child's would."""
    return os.stat(folder).st_ctime > linux_folders.startup().time and not is_system(folder)


def resolve(name: str, users: Sequence[Binary] = (), late: bool = False) -> str | None:
    if "/" in name:
        return first_acceptable([paths.absolute(name)])
    startup = linux_folders.startup()
    if users and users[0].runpath:
        folders = [*startup.library_path, *own_folders(users[0])]
    else:  # unlike RUNPATH, RPATH comes first, and is inherited
        folders = [folder for user in users if not user.runpath for folder in own_folders(user)]
        folders += [*startup.program_rpath, *startup.library_path]
    if found := first_acceptable([paths.absolute(os.path.join(f, name)) for f in folders]):
        return found
    cached = linux_folders.cache().get(name)
    defaults = [os.path.join(folder, name) for folder in startup.defaults]
    return first_acceptable([cached, *defaults] if cached else defaults)


def child_setting(preloaded: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Constructors see the environment as it is now. The loader saw it once, at the start."""
    now = {k: v for k, v in _variables(_c_environment()) if not k.startswith(_READ_AT_START)}
    at_start = _variables(paths.contents("/proc/self/environ").split(b"\0"))
    now.update((k, v) for k, v in at_start if k.startswith(_READ_AT_START))
    # That file is wiped by setproctitle and closed by setuid, so these two come from the loader.
    exact = {
        "LD_LIBRARY_PATH": linux_folders.startup().library_path,
        "LD_PRELOAD": [path for path in preloaded if " " not in path and ":" not in path],
    }
    for variable, entries in exact.items():
        now.pop(variable, None)
        if entries:
            now[variable] = ":".join(entries)
    return now, []


def _c_environment() -> list[bytes]:
    """Unlike `os.environ`, this has what native code has set."""
    pointers = ctypes.POINTER(ctypes.c_char_p).in_dll(libc(), "environ")
    entries: list[bytes] = []
    while pointers and (entry := pointers[len(entries)]) is not None:
        entries.append(entry)
    return entries


def _variables(entries: list[bytes]) -> list[tuple[str, str]]:
    parts = [os.fsdecode(entry).partition("=") for entry in entries]
    return [(name, value) for name, equals, value in parts if name and equals]
