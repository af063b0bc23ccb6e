"""Reads this process's own memory, at addresses that may no longer be mapped."""

from __future__ import annotations

import ctypes
import os
import struct
import sys

assert sys.platform != "win32"

from ..system.native.linux import libc

PAGE = 4096


class Memory:
    """Copies memory through a pipe, because `write` gives EFAULT where a load would segfault.

    Every method raises LookupError for an address that cannot be read.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe()
        self._buffer = ctypes.create_string_buffer(PAGE)

    def __enter__(self) -> Memory:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._reader)
        os.close(self._writer)

    def read(self, address: int, count: int) -> bytes:
        """Read up to a page of bytes."""
        written = libc().write(self._writer, address, count)
        if written <= 0 or libc().read(self._reader, self._buffer, written) != count:
            raise LookupError(address)
        return ctypes.string_at(self._buffer, count)

    def unpack(self, layout: str, address: int) -> tuple[int, ...]:
        """Read the integers of a `struct` layout."""
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def text(self, address: int) -> str:
        """Read a NUL-terminated path. The next page is read only if the path reaches it."""
        text = self.read(address, PAGE - address % PAGE)
        if b"\0" not in text:
            text += self.read(address + len(text), PAGE)
        return os.fsdecode(text.partition(b"\0")[0])
