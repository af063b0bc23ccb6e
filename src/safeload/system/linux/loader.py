"""A model of how ld.so(8) names libraries and searches for them."""

from __future__ import annotations

import _ctypes
import functools
import os
import re
import shlex
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

assert sys.platform != "win32"

from ...base import files, paths
from ...base.text import numbers_in
from ..binary import BadBinary, Binary, Stamp, stamp_of
from ..headers import Name, acceptable, is_hash, try_read
from .native import glibc_version as glibc_version
from .startup import READ_AT_START, loader_variables, other_variables, startup
from .startup import expand_tokens as expand_tokens
from .startup import variables_at_start as variables_at_start
from .startup import with_variants as with_variants

HAS_SCOPES = True
VARIABLE_PREFIXES = READ_AT_START
HOW_TO_ADD_A_FOLDER = "start the program with its folder in LD_LIBRARY_PATH"
_FILE_NAME = re.compile(r"lib(.*)\.so(?:(\.[.0-9]*)(?:-[0-9a-f]{7,})?)?", re.DOTALL)
_RUNTIMES = ("c", "m", "dl", "rt", "util", "pthread", "gcc_s", "stdc++", "c++", "c++abi")

# glibc's cache. The layout is `struct cache_file_new`, in glibc's dl-cache.h.
_CACHE_PATH = "/etc/ld.so.cache"
_CACHE_MAGIC = b"glibc-ld.so.cache1.1"
_HEADER_SIZE = 48
_ROW = struct.Struct("=iII4xQ")  # flags, offset of the name, offset of the path, hwcap


# Names


def parse_name(file_name: str) -> Name | None:
    """Take apart a name such as libfoo.so.1.2, libfoo-d0da41ae.so.1 or libfoo.so.1-19ae9ff."""
    match = _FILE_NAME.fullmatch(file_name)
    if not match:
        return None
    stem, version = match.groups("")
    # auditwheel makes libcudart-d0da41ae.so.11.0, and PyTorch's scripts libcudart.41118559.so.12
    if is_hash(stem[-8:]) and stem[-9:-8] in ("-", "."):
        return Name((stem, stem[:-9]), numbers_in(version), True)
    return Name((stem,), numbers_in(version), False)


def is_file_name(text: str) -> bool:
    """Say whether a target is a file's name, and not a short name."""
    return text.endswith(".so") or ".so." in text


def pattern(stem: str) -> str:
    """Return, for messages, a glob for the files that a short name matches."""
    return f"lib{stem}.so*"


def name_key(name: str) -> str:
    """Return the name as it is, since ld.so compares names exactly."""
    return name


def is_virtual(name: str) -> bool:
    """Return False, since every dependency is a file."""
    return False


def is_runtime(name: str) -> bool:
    """Say whether a soname is the loader's, or a part of the C or C++ runtime."""
    parsed = parse_name(name)
    return name.startswith("ld-") or (parsed is not None and parsed.stems[0] in _RUNTIMES)


# Folders


def library_path() -> list[str]:
    """List the folders of LD_LIBRARY_PATH, as it was when the process started."""
    # The loader reads an empty entry as ".". safeload never searches the working directory.
    return with_variants(filter(os.path.isabs, startup().library_path))


def system_folders(is_wanted: Callable[[str], bool]) -> list[str]:
    """List the program's RPATH, the cache's folders that hold a wanted name, and the defaults."""
    cached = [os.path.dirname(path) for name, path in _cache().items() if is_wanted(name)]
    return with_variants([*startup().program_rpath, *cached, *startup().defaults])


def own_folders(binary: Binary) -> list[str]:
    """List a library's RUNPATH, or else its RPATH."""
    origin = os.path.dirname(binary.path)
    return [expand_tokens(folder, origin) for folder in binary.runpath or binary.rpath]


def is_system(folder: str) -> bool:
    """Say whether a folder is in the cache, or is one of the defaults."""
    cached = {path.rpartition("/")[0] for path in _cache().values()}
    identity = files.identity(folder)
    return identity is not None and identity in map(files.identity, [*cached, *startup().defaults])


def may_be_cached_as_absent(folder: str) -> bool:
    """Say whether the host's loader may skip a folder that a new child's loader would search.

    glibc never looks again in a folder that it once found absent. That cannot be queried, so this
    returns True for any folder that may have appeared at its path since the process started.
    """
    started = startup().time
    is_new = os.stat(folder).st_ctime > started
    path = folder
    while not is_new and path != os.path.dirname(path):
        # A folder above may have been renamed into place, or a link to one may have been made.
        # A folder that merely gained a file has had its mtime set along with its ctime.
        status = os.lstat(path)
        was_moved = os.path.islink(path) or status.st_ctime_ns != status.st_mtime_ns
        is_new = status.st_ctime > started and was_moved
        path = os.path.dirname(path)
    return is_new and not is_system(folder)


# The search


def resolve_all(
    name: str, dependents: Sequence[Binary] = (), is_late: bool = False
) -> Iterator[str]:
    """Yield each file at which ld.so would stop its search for a name.

    A name with a slash is a path, and is not searched for. Otherwise the order is RPATH,
    LD_LIBRARY_PATH, RUNPATH, the cache, and the default folders.
    """
    name = expand_tokens(name, os.path.dirname(dependents[0].path) if dependents else None)
    if "/" in name:
        yield from acceptable([paths.absolute(name)])
        return
    folders = with_variants(_folders_before_cache(dependents))
    yield from acceptable(paths.absolute(os.path.join(folder, name)) for folder in folders)
    cached = _cache().get(name)
    folders = [os.path.dirname(cached)] if cached else []
    folders += startup().defaults
    yield from acceptable(os.path.join(folder, name) for folder in with_variants(folders))


def resolve(name: str, dependents: Sequence[Binary] = (), is_late: bool = False) -> str | None:
    """Return the file that the loader would open for a name."""
    return next(resolve_all(name, dependents, is_late), None)


def resolve_bare_name(name: str) -> str | None:
    """Return the file that ctypes would open for a name with no folder."""
    caller = try_read(getattr(_ctypes, "__file__", ""))  # it may be built into Python
    return next(resolve_all(name, [caller] if caller else []), None)


def _folders_before_cache(dependents: Sequence[Binary]) -> list[str]:
    if not glibc_version():  # musl treats RPATH and RUNPATH alike: inherited, and searched second
        inherited = [folder for dependent in dependents for folder in own_folders(dependent)]
        return [*startup().library_path, *inherited, *startup().program_rpath]
    if dependents and dependents[0].runpath:
        return [*startup().library_path, *own_folders(dependents[0])]
    # Unlike RUNPATH, RPATH comes before LD_LIBRARY_PATH, and is inherited.
    folders = []
    for dependent in dependents:
        if not dependent.runpath:
            folders += own_folders(dependent)
    return [*folders, *startup().program_rpath, *startup().library_path]


# Settings for a child, and facts for messages


def child_settings(preloaded: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Return a child's environment, and an empty list of DLL directories.

    Constructors in the host see the variables as they are now, but the host's loader read its
    variables once, at the start. So the child gets the loader's variables as they were then.
    """
    environment = other_variables() | loader_variables()

    # setproctitle wipes the starting environment, and setuid hides it. So these two variables are
    # rebuilt from the loader's own state.
    from_loader = {
        "LD_LIBRARY_PATH": startup().library_path,
        "LD_PRELOAD": [path for path in preloaded if " " not in path and ":" not in path],
    }
    for name, entries in from_loader.items():
        environment.pop(name, None)
        if entries:
            environment[name] = ":".join(entries)
    return environment, []


def how_to_add(folder: str) -> str:
    """Return advice on how to make the loader search one more folder."""
    value = ":".join([folder, *startup().library_path])
    return f"start the program with LD_LIBRARY_PATH={shlex.quote(value)}"


# glibc's /etc/ld.so.cache


def _cache() -> dict[str, str]:
    """Map each name to its first path, as `ldconfig -p` does, for this architecture."""
    if not glibc_version():
        return {}  # musl never reads it
    try:
        return _read_cache(stamp_of(_CACHE_PATH))
    except BadBinary:
        return {}


@functools.lru_cache(maxsize=1)
def _read_cache(stamp: Stamp) -> dict[str, str]:
    """Parse the cache. `stamp` is only the key for `lru_cache`, so a changed file is read again."""
    data = files.contents(_CACHE_PATH)
    if _CACHE_MAGIC not in data:
        return {}
    data = data[data.index(_CACHE_MAGIC) :]  # a table in an older format may come first
    declared_count = int.from_bytes(data[20:24], sys.byteorder)
    count = min(declared_count, max(len(data) - _HEADER_SIZE, 0) // _ROW.size)

    # One decoding is much quicker than thousands, and Latin-1 keeps every offset.
    characters = data.decode("latin-1")

    def text(offset: int) -> str:
        found = characters[offset : characters.find("\0", offset)]
        return found if found.isascii() else os.fsdecode(found.encode("latin-1"))

    rows = _ROW.iter_unpack(data[_HEADER_SIZE : _HEADER_SIZE + _ROW.size * count])
    entries = [(flags, text(name), path) for flags, name, path, hwcap in rows if not hwcap]
    # The flags encode an architecture. To learn this process's flags, find a libc that it can load.
    own_flags = {
        flags for flags, name, path in entries if name == "libc.so.6" and try_read(text(path))
    }
    found: dict[str, str] = {}
    for flags, name, path in entries:
        if flags in own_flags and name not in found:
            found[name] = text(path)
    return found
