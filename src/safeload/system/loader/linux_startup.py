"""What this process's loader decided when the process started."""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import struct
import sys
import time

assert sys.platform != "win32"

from ..._util import files, paths
from ..._util.record import Record
from ..native.linux import libc, loader_path, text_at
from .binaries import try_read
from .linux_environment import loader_variables
from .linux_variants import expand_tokens

_RTLD_DI_SERINFO, _RTLD_DI_SERINFOSIZE = 4, 5
_MUSL_DEFAULTS = "/lib:/usr/local/lib:/usr/lib"
_IMPORT_TIME = time.time()


class Startup(Record):
    """The loader's three lists of folders, the program's dependencies, and the start time."""

    program_rpath: tuple[str, ...]
    library_path: tuple[str, ...]
    defaults: tuple[str, ...]
    program_needs: tuple[str, ...]
    time: float


@functools.cache
def startup() -> Startup:
    """Ask the loader for its folders."""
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
    """Return LD_LIBRARY_PATH's folders and the default ones, or None if this is not glibc."""
    folders = _search_path(os.fsencode(loader_path()))
    if folders is None:
        return None
    # The list joins three, unlabelled: the program's RPATH, LD_LIBRARY_PATH and the defaults.
    # The defaults are compiled into ld.so, as one run of "folder/\0".
    image = files.contents(loader_path())
    as_compiled = [os.fsencode(folder) + b"/\0" for folder in folders]
    defaults_start = 0
    while b"".join(as_compiled[defaults_start:]) not in image:
        defaults_start += 1
    rpath_end = len(rpath) if folders[: len(rpath)] == rpath else 0
    return folders[rpath_end:defaults_start], folders[defaults_start:]


def _search_path(library: bytes) -> list[str] | None:
    """List the folders that glibc would search for a library that names none itself."""
    handle = libc().dlopen(library, os.RTLD_NOLOAD | os.RTLD_LAZY)
    head = (ctypes.c_char * 64)()  # Dl_serinfo: size, count, then (name, flags) pairs
    if not handle or libc().dlinfo(handle, _RTLD_DI_SERINFOSIZE, head):
        return None
    size, count = struct.unpack_from("NI", head)
    info = (ctypes.c_char * (size + len(head)))()
    info.raw = head.raw
    libc().dlinfo(handle, _RTLD_DI_SERINFO, info)
    names = struct.unpack_from("NI" + "PI" * count, info)[2::2]
    return [os.fsdecode(text_at(name)) for name in names]


def _musl_folders() -> tuple[list[str], list[str]]:
    """Return the same two lists for musl, which has no call that tells them."""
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
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - seconds_after_boot
    # A fork's loader is older than the fork. The time of this module's import may show that.
    return min(time.time() - age, _IMPORT_TIME)
