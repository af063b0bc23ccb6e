"""The rules of ld.so(8). The package's docstring has the contract."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterable, Sequence

assert sys.platform != "win32"

from ..._util import files, paths
from ..._util.versions import numbers_in
from ...binary import Binary
from ..native.linux import libc
from . import linux_cache
from .binaries import Name, first_acceptable, is_hash
from .linux_startup import expand_origin, parse_environment, starting_environment, startup

HAS_SCOPES = True
_READ_AT_START = ("LD_", "GLIBC_TUNABLES")


def parse_name(file_name: str) -> Name | None:
    """Take apart a name such as libfoo.so, libfoo.so.1.2 or libfoo-d0da41ae.so.1."""
    stem, extension, version = file_name.rpartition(".so")
    if not extension or not stem.startswith("lib"):
        return None
    if version and (not version.startswith(".") or version.strip(".0123456789")):
        return None
    stem = stem.removeprefix("lib")
    # auditwheel makes libcudart-d0da41ae.so.11.0, and PyTorch's scripts libcudart.41118559.so.12
    if is_hash(stem[-8:]) and stem[-9:-8] in ("-", "."):
        return Name((stem, stem[:-9]), numbers_in(version), True)
    return Name((stem,), numbers_in(version), False)


def is_file_name(text: str) -> bool:
    """Say whether a target is a file's name, and not a short name."""
    return text.endswith(".so") or ".so." in text


def pattern(stem: str) -> str:
    """Show which files a short name stands for."""
    return f"lib{stem}.so*"


def name_key(name: str) -> str:
    """Return the name as it is, since ld.so compares names exactly."""
    return name


def is_virtual(name: str) -> bool:
    """Return False, since every dependency is a file."""
    return False


def library_path() -> list[str]:
    """List the folders of LD_LIBRARY_PATH, as it was when the process started."""
    # The loader reads an empty entry as ".". safeload never searches the working directory.
    return [folder for folder in startup().library_path if os.path.isabs(folder)]


def system_folders(is_wanted: Callable[[str], bool]) -> list[str]:
    """List the program's RPATH, the cache's folders that hold a wanted name, and the defaults."""
    cached = [os.path.dirname(path) for name, path in linux_cache.read().items() if is_wanted(name)]
    return [*startup().program_rpath, *cached, *startup().defaults]


def own_folders(binary: Binary) -> list[str]:
    """List a library's RUNPATH, or else its RPATH."""
    return expand_origin(binary.runpath or binary.rpath, binary.path)


def is_system(folder: str) -> bool:
    """Say whether a folder is in the cache, or is one of the defaults."""
    cached = {path.rpartition("/")[0] for path in linux_cache.read().values()}
    identity = files.identity(folder)
    return identity is not None and identity in map(files.identity, [*cached, *startup().defaults])


def may_be_overlooked(folder: str) -> bool:
    """Say whether a folder has changed since the process started.

    glibc never looks again in a folder that it once found absent. A new child's loader would.
    """
    return os.stat(folder).st_ctime > startup().time and not is_system(folder)


def resolve(name: str, dependents: Sequence[Binary] = (), is_late: bool = False) -> str | None:
    """Return the file that ld.so would open for a name."""
    if "/" in name:
        return first_acceptable([paths.absolute(name)])
    folders = _folders_before_cache(dependents)
    found = first_acceptable([paths.absolute(os.path.join(folder, name)) for folder in folders])
    if found:
        return found
    remaining = [os.path.join(folder, name) for folder in startup().defaults]
    cached = linux_cache.read().get(name)
    if cached:
        remaining.insert(0, cached)
    return first_acceptable(remaining)


def _folders_before_cache(dependents: Sequence[Binary]) -> list[str]:
    if dependents and dependents[0].runpath:
        return [*startup().library_path, *own_folders(dependents[0])]
    # Unlike RUNPATH, RPATH comes before LD_LIBRARY_PATH, and is inherited.
    folders = []
    for dependent in dependents:
        if not dependent.runpath:
            folders += own_folders(dependent)
    return [*folders, *startup().program_rpath, *startup().library_path]


def child_settings(preloaded: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Return a child's environment, and no arguments.

    Constructors see the variables as they are now. The loader read its own once, at the start.
    """
    environment = {}
    for name, value in parse_environment(_c_environment()).items():
        if not name.startswith(_READ_AT_START):
            environment[name] = value
    for name, value in starting_environment().items():
        if name.startswith(_READ_AT_START):
            environment[name] = value

    # setproctitle wipes the starting environment, and setuid hides it. The loader knows these two.
    from_loader = {
        "LD_LIBRARY_PATH": startup().library_path,
        "LD_PRELOAD": [path for path in preloaded if " " not in path and ":" not in path],
    }
    for name, entries in from_loader.items():
        environment.pop(name, None)
        if entries:
            environment[name] = ":".join(entries)
    return environment, []


def _c_environment() -> list[bytes]:
    """Read libc's `environ`. Unlike `os.environ`, it has what native code has set."""
    pointers = ctypes.POINTER(ctypes.c_char_p).in_dll(libc(), "environ")
    entries: list[bytes] = []
    while pointers and (entry := pointers[len(entries)]) is not None:
        entries.append(entry)
    return entries
