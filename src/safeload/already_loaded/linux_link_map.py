"""The system loader's chain of loaded objects, which alone gives their order.

Nothing locks the chain against a `dlclose` in another thread, and a Python callback for
`dl_iterate_phdr` would deadlock against a `dlopen` there. So we read it in a way that cannot
fault, check each link against the one before, and start over if it changed under us.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys

assert sys.platform != "win32"

from ..errors import ProbeUnavailableError
from ..record import Record
from ..system.native.linux import LinkMap, first_link, libc

_WALKS = 100
_PAGE = 4096
_DT_STRTAB, _DT_SONAME = 5, 14


class Link(Record):
    address: int
    name: str
    base: int
    dynamic: int  # the address of its dynamic section


class Memory:
    """Reads our own memory through a pipe: `write` gives EFAULT where a load would segfault."""

    def __init__(self) -> None:
        self._pipe = os.pipe()
        self._buffer = ctypes.create_string_buffer(_PAGE)

    def __enter__(self) -> Memory:
        return self

    def __exit__(self, *_: object) -> None:
        for end in self._pipe:
            os.close(end)

    def read(self, address: int, count: int) -> bytes:
        written = libc().write(self._pipe[1], address, count)
        if written <= 0 or libc().read(self._pipe[0], self._buffer, written) != count:
            raise LookupError(address)
        return ctypes.string_at(self._buffer, count)

    def text(self, address: int) -> str:
        text = self.read(address, _PAGE - address % _PAGE)
        if b"\0" not in text:
            text += self.read(address + len(text), _PAGE)
        return os.fsdecode(text.partition(b"\0")[0])


def chain() -> list[Link]:
    """Every object after the program itself."""
    with Memory() as memory:
        for _ in range(_WALKS):
            try:
                return _walk(memory)[1:]
            except LookupError:
                continue
    raise ProbeUnavailableError("this process keeps loading and unloading libraries")


def _walk(memory: Memory) -> list[Link]:
    links, address, previous = [], first_link(), 0
    while address:
        node = LinkMap.from_buffer_copy(memory.read(address, ctypes.sizeof(LinkMap)))
        if node.previous != previous:
            raise LookupError(address)
        name = memory.text(node.name) if node.name else ""
        links.append(Link(address, name, node.base, node.dynamic))
        address, previous = node.next, address
    return links


def soname_of(link: Link) -> str | None:
    """The soname of a library whose file is gone."""
    size = struct.calcsize("nN")
    tags: dict[int, int] = {}
    with Memory() as memory:
        try:
            for address in range(link.dynamic, link.dynamic + 4 * _PAGE, size):
                tag, value = struct.unpack("nN", memory.read(address, size))
                if not tag:
                    break
                tags[tag] = value
            strings = tags[_DT_STRTAB]  # which some loaders relocate, and some do not
            return memory.text(
                strings + (link.base if strings < link.base else 0) + tags[_DT_SONAME]
            )
        except LookupError:
            return None
