"""Library files in this system's format, each read once for as long as it stays the same."""

from __future__ import annotations

import os
import sys

from ... import paths
from ...binary import BadBinary, Binary
from ...binary.source import stamp_of
from ...record import Record

if sys.platform == "win32":
    from ...binary.pe import Pe as Format

    def architecture() -> str:
        """This process's, which under emulation is not the machine's."""
        return "Arm64" if "(ARM64)" in sys.version else "x64" if sys.maxsize > 2**32 else "x86"

else:
    import ctypes

    from ...binary.elf import Elf as Format
    from ...binary.elf import architecture_of
    from ..native.linux import library_of

    def architecture() -> str:
        """This process's, which under emulation is not the machine's."""
        return architecture_of(ctypes.string_at(library_of("getpid")[1], 20))


_MAX_REMEMBERED = 8192
_remembered: dict[str, Binary] = {}
_architecture = ""


class Name(Record):
    """What a library's file name says."""

    stems: tuple[str, ...]  # the short names that it answers to
    numbers: tuple[int, ...]
    is_private: bool  # renamed with a hash, for the wheel that bundles it


def read(path: str) -> Binary:
    global _architecture
    binary = _remembered.get(path)
    if binary is None or binary.stamp != stamp_of(path):
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        _architecture = _architecture or architecture()
        binary = _remembered[path] = Format(path, _architecture)
    return binary


def try_read(path: str) -> Binary | None:
    try:
        return read(path)
    except BadBinary:
        return None


def first_acceptable(files: list[str]) -> str | None:
    """A loader passes over what is absent or foreign, and stops at anything else, even junk."""
    for path in files:
        if paths.identity(path):
            try:
                read(path)
            except BadBinary as error:
                if error.status == "wrong-architecture" or not os.access(path, os.R_OK):
                    continue
            return path
    return None


def is_hash(text: str) -> bool:
    return len(text) >= 8 and not text.strip("0123456789abcdef")
