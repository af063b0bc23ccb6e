"""What is known of a library without running it, whatever its format."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from .source import BadBinary, Source, stamp_of

_OTHER_FORMATS = {
    b"\x7fELF": "a Linux library",
    b"MZ": "a Windows DLL",
    b"\xcf\xfa\xed\xfe": "a macOS library",
    b"!<arch>": "a static archive",
    b"version https://git-lfs": "a Git LFS pointer",
    bytes(16): "zeroed at its start",
}


class Binary:
    """A library file's header. Its symbol tables are read only when asked for.

    Given an `architecture`, a file built for another is refused before its tables are trusted.
    """

    MAGIC: bytes
    architecture: str
    is_library: bool  # and not a program
    soname: str | None = None  # the name by which it serves dependents once it is loaded
    has_own_assemblies = False  # its manifest can give it other DLLs than those that are loaded
    tls_size = 0  # the bytes that it takes in every thread
    destructors: tuple[int, ...] = ()  # where the loader finds them; see each format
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
        """Return what the linker wrote to tell this build from every other, in hex."""
        raise NotImplementedError

    def current_exports(self) -> Iterator[str]:
        """Yield the exports that a look-up by name finds. Others serve only old dependents."""
        return self.exports()

    def lacking(self, symbols: Iterable[str], current_only: bool = False) -> list[str]:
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
