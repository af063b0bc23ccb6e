"""Reads this process's own memory, at addresses that may no longer be mapped."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable

assert sys.platform != "win32"

from .._util import descriptors
from ..system.native.linux import libc, library_of

PAGE = 4096


@functools.cache
def _write() -> Callable[[int, int, int], int]:
    """Return libc's own `write`. AddressSanitizer's aborts on reading past a string's end."""
    libc_path, _ = library_of("getpid")
    handle = libc().dlopen(libc_path, os.RTLD_NOLOAD | os.RTLD_LAZY)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
    write: Callable[[int, int, int], int] = prototype(libc().dlsym(handle, b"write"))
    return write


class Memory:
    """Copies memory through a pipe, because `write` gives EFAULT where a load would segfault.

    Every method raises LookupError for an address that cannot be read.
    """

    def __init__(self) -> None:
        self._reader, self._writer = descriptors.pipe()

    def __enter__(self) -> Memory:
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.close()
        self._writer.close()

    def read(self, address: int, count: int) -> bytes:
        """Read up to a page of bytes."""
        written = _write()(self._writer.fileno(), address, count)
        data = self._reader.read(written) if written > 0 else b""
        if len(data) != count:
            raise LookupError(address)
        return data

    def unpack(self, layout: str, address: int) -> tuple[int, ...]:
        """Read the integers of a `struct` layout."""
        return struct.unpack(layout, self.read(address, struct.calcsize(layout)))

    def text(self, address: int) -> str:
        """Read a NUL-terminated path. The next page is read only if the path reaches it."""
        text = self.read(address, PAGE - address % PAGE)
        if b"\0" not in text:
            text += self.read(address + len(text), PAGE)
        return os.fsdecode(text.partition(b"\0")[0])
