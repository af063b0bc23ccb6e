"""Library files in this system's format: their names, and their headers."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable, Iterator

from ..base import files
from ..base.record import Record
from .binary import BadBinary, Binary, Stamp, stamp_of

if sys.platform == "win32":
    from .pe import Pe as Format

    def _architecture_for(path: str) -> str | None:
        """Return this process's architecture, which under emulation is not the machine's."""
        system_folder = os.path.join(os.environ.get("SYSTEMROOT", "C:\\Windows"), "System32")
        if os.path.dirname(path).lower() == system_folder.lower():
            return None  # Windows shows each process a System32 that it can load
        if "(ARM64)" in sys.version:
            return "Arm64"
        return "x64" if sys.maxsize > 2**32 else "x86"

else:
    import ctypes

    from .elf import Elf as Format
    from .elf import architecture_of
    from .linux.native import library_of, view

    def _architecture_for(path: str) -> str | None:
        return _architecture()

    @functools.cache
    def _architecture() -> str:
        """Return this process's architecture, which under emulation is not the machine's."""
        _, libc_header = library_of("getpid")
        return architecture_of(view(libc_header, ctypes.c_char * 20).raw)


class Name(Record):
    """What a library's file name says."""

    stems: tuple[str, ...]  # the short names that match the file
    numbers: tuple[int, ...]  # the version
    is_private: bool  # renamed with a hash, for the wheel that bundles the file


def is_hash(text: str) -> bool:
    """Say whether part of a file name is a hash that a wheel's build tool added."""
    return len(text) >= 8 and not text.strip("0123456789abcdef")


def read(path: str) -> Binary:
    """Read a library's header, or raise BadBinary. A file is read again only if it changes."""
    return _read_version(path, stamp_of(path))


@functools.lru_cache(maxsize=8192)
def _read_version(path: str, stamp: Stamp) -> Binary:
    return Format(path, _architecture_for(path))


def try_read(path: str) -> Binary | None:
    """Read a library's header, or return None if the file is no usable library."""
    try:
        return read(path)
    except BadBinary:
        return None


def acceptable(paths: Iterable[str]) -> Iterator[str]:
    """Yield the files at which a loader would stop searching.

    A loader skips a file that is absent, unreadable or for another processor.
    It stops at any other file, even a damaged one.
    """
    for path in paths:
        if not files.identity(path):
            continue
        try:
            read(path)
        except BadBinary as error:
            if error.cause.defect in ("wrong-architecture", "forbidden"):
                continue
        yield path
