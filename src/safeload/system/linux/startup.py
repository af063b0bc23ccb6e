"""What this process's loader decided at start-up: its variables, subfolders and search path.

The loader reads its settings once. The program may have changed `os.environ` since then, so the
settings are recovered from /proc and from the loader itself.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import re
import struct
import sys
import time
from collections.abc import Iterable

assert sys.platform != "win32"

from ...base import files, forks, paths
from ...base.record import Record
from ..headers import try_read
from . import process
from .native import environ, libc, loader_path, parse_variables, text_at

_TUNABLES = "GLIBC_TUNABLES"
# The variables that glibc reads once. Those for malloc are other names for tunables.
READ_AT_START = (
    *("LD_", _TUNABLES, "MALLOC_ARENA_", "MALLOC_CHECK_", "MALLOC_MMAP_"),
    *("MALLOC_PERTURB_", "MALLOC_TOP_PAD_", "MALLOC_TRIM_"),
)
_DIAGNOSTICS_SECONDS = 10
_CLOCK_BOOTTIME = 7  # a Python that was built with old kernel headers lacks the name
_RTLD_DI_SERINFO, _RTLD_DI_SERINFOSIZE = 4, 5
_MUSL_DEFAULTS = "/lib:/usr/local/lib:/usr/lib"


# Environment variables


@functools.cache
def variables_at_start() -> dict[str, str]:
    """Return the variables that the process was started with."""
    entries = _rejoin_tunables(files.contents("/proc/self/environ").split(b"\0"))
    # setproctitle wipes that file, and setuid hides it. The present values are then the best guess.
    return parse_variables(entries) or parse_variables(environ())


@functools.cache
def loader_variables() -> dict[str, str]:
    """Return the variables that glibc read when the process started."""
    variables = variables_at_start()
    names = [name for name in variables if name.startswith(READ_AT_START)]
    # A child's own log would fill its output, or the user's folder for logs.
    return {name: variables[name] for name in names if not name.startswith("LD_DEBUG")}


def other_variables() -> dict[str, str]:
    """Return all other variables, as a constructor would see them now."""
    return _other_variables_in(environ())


@functools.lru_cache(maxsize=1)  # the guard asks at every load
def _other_variables_in(entries: tuple[bytes, ...]) -> dict[str, str]:
    variables = parse_variables(entries)
    return {name: value for name, value in variables.items() if not name.startswith(READ_AT_START)}


def _rejoin_tunables(entries: Iterable[bytes]) -> list[bytes]:
    """Rejoin GLIBC_TUNABLES, in which glibc before 2.39 overwrites each colon with a NUL."""
    joined = [b""]
    for entry in entries:
        if joined[-1].startswith(f"{_TUNABLES}=".encode()) and entry.startswith(b"glibc."):
            joined[-1] += b":" + entry
        else:
            joined.append(entry)
    return joined


# Folders that vary by machine: glibc-hwcaps, $LIB and $PLATFORM
#
# Only the loader knows these values. It is run once to ask, when a folder first needs one of them.


def with_variants(folders: Iterable[str]) -> list[str]:
    """Insert before each folder its glibc-hwcaps subfolders for this processor, as ld.so does."""
    expanded: list[str] = []
    for folder in folders:
        parent = os.path.join(folder, "glibc-hwcaps")
        if os.path.isdir(parent):
            expanded += filter(os.path.isdir, [f"{parent}/{name}" for name in _active_hwcaps()])
        expanded.append(folder)
    return expanded


def expand_tokens(path: str, origin: str | None = None) -> str:
    """Replace $ORIGIN, $LIB and $PLATFORM. A token whose value is unknown stays as it is."""
    if "$" not in path:
        return path
    if origin is not None:
        path = _replace_token(path, "ORIGIN", origin)
    for token, key in (("LIB", "dl_dst_lib"), ("PLATFORM", "dl_platform")):
        if _replace_token(path, token, "") != path and key in _diagnostics():
            path = _replace_token(path, token, _diagnostics()[key])
    return path


def _replace_token(path: str, token: str, value: str) -> str:
    """Replace $TOKEN and ${TOKEN}, but not a longer name: $LIBRARY does not hold $LIB."""
    return re.sub(rf"\$({token}\b|\{{{token}\}})", lambda _: value, path)


def _active_hwcaps() -> list[str]:
    """List the glibc-hwcaps subfolders that the loader searches, best first."""
    names = _diagnostics().get("dl_hwcaps_subdirs", "").split(":")
    active = int(_diagnostics().get("dl_hwcaps_subdirs_active", "0"), 16)
    return [name for bit, name in enumerate(names) if active >> bit & 1]


@functools.cache
def _diagnostics() -> dict[str, str]:
    """Run `ld.so --list-diagnostics`. It prints nothing of use before glibc 2.34, or on musl."""
    output = b""
    loader = process.Process()
    try:
        loader.start([loader_path(), "--list-diagnostics"], loader_variables())
        deadline = time.monotonic() + _DIAGNOSTICS_SECONDS
        while time.monotonic() < deadline:
            has_ended = loader.ending()
            _, more, _ = loader.receive(0 if has_ended else 0.01)
            output += more
            if has_ended and not more:
                break
    finally:
        loader.close()
    lines = [line.partition("=") for line in os.fsdecode(output).splitlines()]
    return {key: value.strip('"') for key, _, value in lines}


# The search path


class Startup(Record):
    """The loader's three lists of folders, the program's dependencies, and the start time."""

    program_rpath: tuple[str, ...]
    library_path: tuple[str, ...]
    defaults: tuple[str, ...]
    program_needs: tuple[str, ...]
    time: float


@functools.cache
def startup() -> Startup:
    """Return the loader's search folders, and the other facts that were fixed at start-up."""
    program = try_read("/proc/self/exe")
    rpath: list[str] = []
    if program and not program.runpath:
        origin = os.path.dirname(paths.real("/proc/self/exe"))
        folders = [expand_tokens(folder, origin) for folder in program.rpath]
        rpath = list(dict.fromkeys(folder.rstrip("/") for folder in folders))
    library_path, defaults = _glibc_folders(rpath) or _musl_folders()
    needs = program.needed if program else ()
    return Startup(tuple(rpath), tuple(library_path), tuple(defaults), needs, _start_time())


def _glibc_folders(rpath: list[str]) -> tuple[list[str], list[str]] | None:
    """Return LD_LIBRARY_PATH's folders and the default ones, or None if this is not glibc.

    `dlinfo` returns the program's RPATH, LD_LIBRARY_PATH and the defaults as one list, with no mark
    between them. The RPATH is known from the program's file, so it is cut from the front. The
    defaults are compiled into ld.so as consecutive strings, each ending in a slash. So they are the
    longest tail of the list that occurs, in that form, in ld.so's file. What remains in the middle
    is LD_LIBRARY_PATH.
    """
    folders = _search_path(os.fsencode(loader_path()))
    if folders is None:
        return None
    image = files.contents(loader_path())
    as_compiled = [os.fsencode(folder) + b"/\0" for folder in folders]
    defaults_start = 0
    while b"".join(as_compiled[defaults_start:]) not in image:
        defaults_start += 1
    rpath_end = len(rpath) if folders[: len(rpath)] == rpath else 0
    return folders[rpath_end:defaults_start], folders[defaults_start:]


def _search_path(library: bytes) -> list[str] | None:
    """List the folders that glibc searches for a library's dependencies. None on musl."""
    handle = libc.dlopen(library, os.RTLD_NOLOAD | os.RTLD_LAZY)
    head = (ctypes.c_char * 64)()  # Dl_serinfo: size, count, then (name, flags) pairs
    if not handle or libc.dlinfo(handle, _RTLD_DI_SERINFOSIZE, head):
        return None
    size, count = struct.unpack_from("NI", head)
    info = (ctypes.c_char * (size + len(head)))()
    info.raw = head.raw
    libc.dlinfo(handle, _RTLD_DI_SERINFO, info)
    names = struct.unpack_from("NI" + "PI" * count, info)[2::2]
    return [os.fsdecode(text_at(name)) for name in names]


def _musl_folders() -> tuple[list[str], list[str]]:
    """Return LD_LIBRARY_PATH's folders and the default ones. musl has no call to list them."""
    library_path = loader_variables().get("LD_LIBRARY_PATH", "")
    configured = os.fsdecode(files.contents(f"/etc/ld-musl-{os.uname().machine}.path"))
    defaults = configured.replace("\n", ":") or _MUSL_DEFAULTS
    return list(filter(None, library_path.split(":"))), list(filter(None, defaults.split(":")))


def _start_time() -> float:
    """Return when the loader started, on the clock that file times use."""
    fields_after_name = files.contents("/proc/self/stat").rpartition(b")")[2].split()
    if not fields_after_name:
        raise OSError(errno.ENOENT, "/proc is not mounted")
    seconds_after_boot = int(fields_after_name[19]) / os.sysconf("SC_CLK_TCK")
    age = time.clock_gettime(_CLOCK_BOOTTIME) - seconds_after_boot
    # In a fork, /proc gives the time of the fork, but the loader started earlier. If safeload
    # was imported before the fork, the time of that import is closer.
    return min(time.time() - age, forks.IMPORT_TIME)
