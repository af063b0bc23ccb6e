"""What can be learned about a library from its file, whatever the format.

`Binary` is the interface that `elf` and `pe` implement, and `Source` is how they read. A file may
hold anything, so every read is bounded. A file is never mapped, so its truncation cannot raise
SIGBUS.
"""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import Any

from ..base import c_calls
from ..base.causes import BadFile, Defect, Unusable
from ..base.errors import SHORTAGES
from ..base.paths import long

Stamp = tuple[int, int, int, int, int]  # device, inode, size, mtime, ctime

MAX_ENTRIES = 4096  # segments, sections, dynamic tags or needed libraries; real files have dozens
MAX_SYMBOLS = 2_000_000  # the largest real libraries have a few hundred thousand
MAX_NAME = 1 << 20
MAX_NAMES = 256 << 20  # all the names read in one pass
_BLOCK = 4096
# Non-blocking, in case a FIFO has taken the file's place since it was checked.
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)

# By the first bytes of the file.
_OTHER_FORMATS = {
    b"\x7fELF": "a Linux library",
    b"MZ": "a Windows DLL",
    b"\xcf\xfa\xed\xfe": "a macOS library",
    b"PK\x03\x04": "a zip archive",
    b"!<arch>": "a static archive",
    b"version https://git-lfs": "a Git LFS pointer",
    bytes(16): "zeroed at its start",
}


class BadBinary(Unusable):
    """The file is not a library that this process could load."""

    cause: BadFile

    def __init__(self, path: str, detail: str, defect: Defect = "damaged") -> None:
        super().__init__(BadFile(path, defect, detail))


def stamp_of(path: str) -> Stamp:
    """Return a value that changes when a regular file is replaced or rewritten."""
    try:
        status = os.stat(long(path))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and os.path.islink(path):
            detail = f"is a dangling link to {os.readlink(path)}"
            raise BadBinary(path, detail, "not-a-file") from None
        raise _unreadable(path, error) from None
    if not stat.S_ISREG(status.st_mode):  # merely opening a FIFO or a device can hang
        kinds = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a FIFO", stat.S_IFSOCK: "a socket"}
        kind = kinds.get(stat.S_IFMT(status.st_mode), "a device")
        raise BadBinary(path, f"is {kind}, not a library", "not-a-file")
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _unreadable(path: str, error: OSError) -> Exception:
    if error.errno in SHORTAGES:
        return error
    detail = f"is unreadable: {error.strerror}"
    if isinstance(error, PermissionError):
        return BadBinary(path, detail, "forbidden")
    return BadBinary(path, detail, "damaged" if os.path.isfile(path) else "not-a-file")


class Source:
    """An open file, read by offset. Any read outside it raises BadBinary."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._file = c_calls.open_file(partial(os.open, long(path), _OPEN_FLAGS), "r")
        except OSError as error:
            raise _unreadable(self.path, error) from None
        self.size = os.fstat(self._file.fileno()).st_size
        self._blocks: dict[int, bytes] = {}
        self._name_bytes = 0

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def require(self, end: int) -> None:
        """Raise BadBinary unless the file has at least `end` bytes."""
        if end > self.size:
            raise BadBinary(
                self.path, f"is truncated: it has {self.size:,} bytes, and needs {end:,}"
            )

    def read(self, offset: int, count: int) -> bytes:
        """Read exactly `count` bytes."""
        self.require(offset + count)
        try:
            self._file.seek(offset)
            data = self._file.read(count) or b""
        except OSError as error:
            raise _unreadable(self.path, error) from None
        if len(data) < count:
            raise BadBinary(self.path, "was truncated while it was being read")
        return data

    def unpack(self, layout: str, offset: int) -> tuple[Any, ...]:
        """Read one row of a `struct` layout."""
        return struct.unpack(layout, self.read(offset, struct.calcsize(layout)))

    def table(
        self, layout: str, offset: int, count: int, limit: int = MAX_ENTRIES
    ) -> Iterator[tuple[Any, ...]]:
        """Yield `count` rows. They are read a block at a time, so stopping early is cheap."""
        if count > limit:
            raise BadBinary(
                self.path, f"has a table of {count:,} entries; the limit is {limit:,}", "over-limit"
            )
        size = struct.calcsize(layout)
        step = _BLOCK // size
        for first in range(0, count, step):
            data = self.read(offset + first * size, min(step, count - first) * size)
            yield from struct.iter_unpack(layout, data)

    def open_ended_table(
        self, layout: str, offset: int, limit: int = MAX_ENTRIES
    ) -> Iterator[tuple[Any, ...]]:
        """Yield rows until the caller stops at the table's end marker. Running out is an error."""
        count = max(self.size - offset, 0) // struct.calcsize(layout)
        yield from self.table(layout, offset, min(count, limit), limit)
        raise BadBinary(
            self.path, f"has a table that does not end within the file or {limit:,} entries"
        )

    def name(self, offset: int) -> str:
        """Read the NUL-terminated string at `offset`, through a cache of blocks."""
        name = b""
        while len(name) <= MAX_NAME and self._name_bytes <= MAX_NAMES:
            position = offset + len(name)
            self.require(position + 1)
            index, start = divmod(position, _BLOCK)
            if index not in self._blocks:
                base = index * _BLOCK
                self._blocks[index] = self.read(base, min(_BLOCK, self.size - base))
            block = self._blocks[index]
            end = block.find(b"\0", start)
            if end >= 0:
                name += block[start:end]
                self._name_bytes += len(name)
                return _decode(name)
            name += block[start:]
        raise BadBinary(self.path, "has names that are longer than the limit", "over-limit")


def _decode(name: bytes) -> str:
    try:
        return os.fsdecode(name)
    except UnicodeDecodeError:  # Windows does not escape bad bytes
        return name.decode("latin-1")


class Binary:
    """A library file's header. Its symbol tables are read only when asked for.

    Given an `architecture`, a file built for another is refused before its tables are trusted.
    """

    MAGIC: bytes
    architecture: str
    is_library: bool  # and not a program
    soname: str | None = None  # once loaded, it satisfies any dependency on this name
    has_own_assemblies = False  # a Windows manifest may bind it to private copies of DLLs
    tls_size = 0  # bytes of thread-local storage
    destructors: tuple[int, ...] = ()  # offsets from the base address; see each format
    needed: tuple[str, ...] = ()
    delayed: tuple[str, ...] = ()  # opened at the first call
    rpath: tuple[str, ...] = ()
    runpath: tuple[str, ...] = ()

    def __init__(self, path: str, architecture: str | None = None) -> None:
        self.path = path
        self.stamp = stamp_of(path)
        self.identity = self.stamp[:2]
        self.size = self.stamp[2]
        with Source(path) as source:
            start = source.read(0, min(source.size, 1024))
            if not start.startswith(self.MAGIC):
                raise _not_a_library(path, start)
            self.architecture = self._read_architecture(source)
            is_foreign = architecture not in (None, self.architecture)
            if architecture and is_foreign and not self._also_runs_as(architecture, source):
                raise BadBinary(
                    path,
                    f"is built for {self.architecture}, and this process is {architecture}",
                    "wrong-architecture",
                )
            self._read_tables(source)

    @property
    def name(self) -> str:
        """The soname, or else the file's name."""
        return self.soname or os.path.basename(self.path)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Binary) and (self.path, self.stamp) == (other.path, other.stamp)

    def __hash__(self) -> int:
        return hash(self.path)

    def _read_architecture(self, source: Source) -> str:
        raise NotImplementedError

    def _also_runs_as(self, architecture: str, source: Source) -> bool:
        return False

    def _read_tables(self, source: Source) -> None:
        raise NotImplementedError

    def exports(self) -> Iterator[str]:
        """Yield the symbols that the library defines for others."""
        raise NotImplementedError

    def imports(self) -> Iterator[tuple[str | None, str]]:
        """Yield (library, symbol) for each required symbol. The library is None if not named."""
        raise NotImplementedError

    def build_id(self) -> str | None:
        """Return the linker's identifier for this build, in hex."""
        raise NotImplementedError

    def section(self, source: Source, names: Collection[bytes]) -> tuple[int, int] | None:
        """Return the offset and the size of the first section that has one of some names."""
        raise NotImplementedError

    def current_exports(self) -> Iterator[str]:
        """Yield the exports that a look-up by name finds, without old versions of symbols."""
        return self.exports()

    def missing_exports(self, symbols: Iterable[str], current_only: bool = False) -> list[str]:
        """Return those of `symbols` that the library does not export."""
        missing = dict.fromkeys(symbols)
        if not missing:
            return []
        for name in self.current_exports() if current_only else self.exports():
            missing.pop(name, None)
            if not missing:
                break
        return list(missing)


Binding = tuple[Binary, Binary]  # a dependent, and the file that serves one of its dependencies


def _not_a_library(path: str, start: bytes) -> BadBinary:
    ending = "not a library that this system loads"
    is_text = b"\0" not in start and not start.startswith(tuple(_OTHER_FORMATS))
    if is_text and any(word in start for word in (b"ld script", b"GROUP", b"INPUT")):
        return BadBinary(path, f"is a linker script, {ending}", "linker-script")
    if path.endswith(".whl"):
        return BadBinary(path, f"is a wheel, {ending}", "wheel")
    is_blank = not start[:16].strip(b"\0")  # as a full disk or a crash leaves a file
    return BadBinary(
        path, f"is {_describe(start)}, {ending}", "damaged" if is_blank else "other-format"
    )


def _describe(start: bytes) -> str:
    if not start:
        return "empty"
    for magic, description in _OTHER_FORMATS.items():
        if start.startswith(magic):
            return description
    return "data of an unknown format" if b"\0" in start else "a text file"
