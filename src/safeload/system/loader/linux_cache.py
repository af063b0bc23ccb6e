"""glibc's /etc/ld.so.cache. The layout is `struct cache_file_new`, in its dl-cache.h."""

from __future__ import annotations

import functools
import os
import struct
import sys

assert sys.platform != "win32"

from ..._util import files
from ...binary.source import BadBinary, Stamp, stamp_of
from .binaries import try_read

_PATH = "/etc/ld.so.cache"
_MAGIC = b"glibc-ld.so.cache1.1"
_HEADER_SIZE = 48
_ROW = struct.Struct("=iII4xQ")  # flags, offset of the name, offset of the path, hwcap


def read() -> dict[str, str]:
    """Map each name to its first path, as `ldconfig -p` does, for this architecture."""
    try:
        return _read_version(stamp_of(_PATH))
    except BadBinary:
        return {}


@functools.lru_cache(maxsize=1)
def _read_version(stamp: Stamp) -> dict[str, str]:
    data = files.contents(_PATH)
    if _MAGIC not in data:
        return {}
    data = data[data.index(_MAGIC) :]  # a table in an older format may come first
    declared_count = int.from_bytes(data[20:24], sys.byteorder)
    count = min(declared_count, max(len(data) - _HEADER_SIZE, 0) // _ROW.size)

    # One decoding is much quicker than thousands, and Latin-1 keeps every offset.
    characters = data.decode("latin-1")

    def text(offset: int) -> str:
        found = characters[offset : characters.find("\0", offset)]
        return found if found.isascii() else os.fsdecode(found.encode("latin-1"))

    rows = _ROW.iter_unpack(data[_HEADER_SIZE : _HEADER_SIZE + _ROW.size * count])
    entries = [(flags, text(name), path) for flags, name, path, hwcap in rows if not hwcap]
    # The flags stand for an architecture. This process's is that of a libc that it could load.
    own_flags = {
        flags for flags, name, path in entries if name == "libc.so.6" and try_read(text(path))
    }
    found: dict[str, str] = {}
    for flags, name, path in entries:
        if flags in own_flags and name not in found:
            found[name] = text(path)
    return found
