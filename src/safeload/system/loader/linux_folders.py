"""Where this process's loader looks: the folders it fixed at the start, and its cache."""

from __future__ import annotations

import ctypes
import os
import struct
import sys
import time

assert sys.platform != "win32"

from ... import paths
from ...binary.source import BadBinary, stamp_of
from ...record import Record
from ..native.linux import libc, library_of
from .files import try_read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_RTLD_DI_SERINFO, _RTLD_DI_SERINFOSIZE = 4, 5
_IMPORTED = time.time()
_CACHE = "/etc/ld.so.cache"
_CACHE_MAGIC = b"glibc-ld.so.cache1.1"


class Startup(Record):
    program_rpath: tuple[str, ...]
    library_path: tuple[str, ...]
    defaults: tuple[str, ...]
    program_needs: tuple[str, ...]
    time: float


_startup: Startup | None = None
_cache: tuple[object, dict[str, str]] = (None, {})


def expand(entries: Iterable[str], path: str) -> list[str]:
    origin = os.path.dirname(path)
    return [entry.replace("${ORIGIN}", origin).replace("$ORIGIN", origin) for entry in entries]


def startup() -> Startup:
    global _startup
    if _startup is None:
        _startup = _read_startup()
    return _startup


def _read_startup() -> Startup:
    program = try_read("/proc/self/exe")
    needs = program.needed if program else ()
    entries = program.rpath if program and not program.runpath else ()
    rpath = [f.rstrip("/") for f in expand(entries, paths.real("/proc/self/exe"))]
    loader = library_of("_r_debug")[0] or library_of("getpid")[0]
    folders = _search_path(loader)
    if folders is None:
        return Startup(tuple(rpath), *_musl_folders(), needs, _start_time())

    # The list runs three together, unlabelled: the program's RPATH, LD_LIBRARY_PATH and the
    # defaults. The defaults are compiled into ld.so, as one run of "folder/\0".
    image = paths.contents(os.fsdecode(loader))
    spelled = [os.fsencode(folder) + b"/\0" for folder in folders]
    end = next(i for i in range(len(folders) + 1) if b"".join(spelled[i:]) in image)
    rpath = list(dict.fromkeys(rpath))
    start = len(rpath) if folders[: len(rpath)] == rpath else 0
    return Startup(
        tuple(rpath), tuple(folders[start:end]), tuple(folders[end:]), needs, _start_time()
    )


def _start_time() -> float:
    """When the loader began. A fork has its parent's, which the time of our import may show."""
    ticks = int(paths.contents("/proc/self/stat").rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return min(time.time() - age, _IMPORTED)


def _search_path(library: bytes) -> list[str] | None:
    """The folders that glibc would search for a library that names none itself."""
    handle = libc().dlopen(library, os.RTLD_NOLOAD | os.RTLD_LAZY)
    head = ctypes.create_string_buffer(64)  # Dl_serinfo: size, count, then (name, flags) pairs
    if not handle or libc().dlinfo(handle, _RTLD_DI_SERINFOSIZE, head):
        return None
    size, count = struct.unpack_from("NI", head)
    info = ctypes.create_string_buffer(head.raw, size + len(head))
    libc().dlinfo(handle, _RTLD_DI_SERINFO, info)
    names = struct.unpack_from("NI" + "PI" * count, info)[2::2]
    return [os.fsdecode(ctypes.string_at(name)) for name in names]


def _musl_folders() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """musl does not tell, so the starting environment is the best that can be had."""
    at_start = b"\0" + paths.contents("/proc/self/environ")
    user = at_start.partition(b"\0LD_LIBRARY_PATH=")[2].partition(b"\0")[0]
    system = paths.contents(f"/etc/ld-musl-{os.uname().machine}.path").replace(b"\n", b":")

    def split(value: bytes) -> tuple[str, ...]:
        return tuple(filter(None, os.fsdecode(value).split(":")))

    return split(user), split(system or b"/lib:/usr/local/lib:/usr/lib")


def cache() -> dict[str, str]:
    """What `ldconfig -p` prints for this architecture, as the first path of each name."""
    global _cache
    try:
        stamp = stamp_of(_CACHE)
    except BadBinary:
        return {}
    if _cache[0] != stamp:
        _cache = stamp, _parse_cache(paths.contents(_CACHE))
    return _cache[1]


def _parse_cache(data: bytes) -> dict[str, str]:
    """The layout is `struct cache_file_new`, in glibc's dl-cache.h. An older one may precede it."""
    data = data[max(data.find(_CACHE_MAGIC), 0) :]
    if not data.startswith(_CACHE_MAGIC):
        return {}
    count = min(int.from_bytes(data[20:24], sys.byteorder), max(len(data) - 48, 0) // 24)

    letters = data.decode("latin-1")  # at once, and with every offset kept

    def text(offset: int) -> str:
        return letters[offset : letters.find("\0", offset)]

    rows = struct.iter_unpack("=iII4xQ", data[48 : 48 + 24 * count])
    entries = [(flags, text(name), path) for flags, name, path, hwcap in rows if not hwcap]
    ours = {flags for flags, name, path in entries if name == "libc.so.6" and try_read(text(path))}
    found: dict[str, str] = {}
    for flags, name, path in entries:
        if flags in ours and name not in found:
            found[name] = text(path)
    if "".join(found.values()).isascii():
        return found
    return {_spelled(name): _spelled(path) for name, path in found.items()}


def _spelled(letters: str) -> str:
    return os.fsdecode(letters.encode("latin-1"))


def system_identities() -> set[paths.Identity | None]:
    folders = {path.rpartition("/")[0] for path in cache().values()} | set(startup().defaults)
    return set(map(paths.identity, folders)) - {None}
