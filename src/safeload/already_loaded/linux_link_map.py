"""Reads the dynamic loader's own data in this process: load order, aliases, binding and scope.

The loader keeps a doubly linked list of `struct link_map`, with one link for each loaded object.
Only that chain has the load order. Another thread's `dlclose` may free a link at any time, and the
loader's lock cannot be used: a Python callback for `dl_iterate_phdr` would deadlock against a
`dlopen` in another thread. So all reads go through `Memory`, which cannot fault.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

assert sys.platform != "win32"

from ..base import c_calls
from ..base.errors import ProbeUnavailableError
from ..base.record import Record
from ..system.binary import BadBinary, Binary
from ..system.elf import DT_SONAME, DT_STRTAB, Elf
from ..system.linux.native import (
    LinkMap,
    first_link,
    global_address,
    global_scope,
    libc,
    library_of,
)
from .linux_maps import MappedFile

_PAGE = 4096
_MAX_WALKS = 100
_MAX_ALIASES = 64
_DYNAMIC_ENTRY = "nN"  # tag, value
_MAX_DYNAMIC_SIZE = 4 * _PAGE
_MAX_SCOPE = 1 << 16
_MAX_SHADOWED = 10_000  # past this, nothing would bind to the library whatever its scope

# For each file, the symbol that last decided `is_global`. It is tried first the next time.
_unshadowed_symbols: dict[Binary, str] = {}


@functools.cache
def _write() -> Callable[[int, int, int], int]:
    """Return libc's own `write`. AddressSanitizer's wrapper aborts on a read past a string."""
    libc_path, _ = library_of("getpid")
    handle = libc.dlopen(libc_path, os.RTLD_NOLOAD | os.RTLD_LAZY)
    prototype = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
    write: Callable[[int, int, int], int] = prototype(libc.dlsym(handle, b"write"))
    return write


class Memory:
    """Reads this process's memory, at addresses that may no longer be mapped.

    The bytes are copied through a pipe, because `write` fails with EFAULT where a direct read would
    segfault. Every method raises LookupError for an address that cannot be read.
    """

    def __init__(self) -> None:
        self._reader, self._writer = c_calls.pipe()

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
        text = self.read(address, _PAGE - address % _PAGE)
        if b"\0" not in text:
            text += self.read(address + len(text), _PAGE)
        return os.fsdecode(text.partition(b"\0")[0])


# The chain of links


class LinkEntry(Record):
    """A copy of one `struct link_map`."""

    address: int
    name: str
    base: int
    dynamic: int  # the address of the object's dynamic section
    aliases: tuple[str, ...] | None  # the names that it was asked for by, if those can be read


def chain() -> list[LinkEntry]:
    """List every loaded object after the program itself. Start over if the chain changes."""
    with Memory() as memory:
        for _ in range(_MAX_WALKS):
            try:
                return _walk(memory)[1:]
            except LookupError:
                continue
    raise ProbeUnavailableError("this process keeps loading and unloading libraries")


def _walk(memory: Memory) -> list[LinkEntry]:
    """Copy the chain once. Raises LookupError if another thread changed it meanwhile.

    Each link must point back to the one that led to it. A link that was removed or freed during the
    walk fails that check, or cannot be read.
    """
    links = []
    previous, address = 0, first_link()
    while address:
        node = LinkMap(*memory.unpack("5N", address))
        if node.previous != previous:
            raise LookupError(address)
        name = memory.text(node.name) if node.name else ""
        links.append(LinkEntry(address, name, node.base, node.dynamic, _aliases(address, memory)))
        previous, address = address, node.next
    return links


def _aliases(link: int, memory: Memory) -> tuple[str, ...] | None:
    """Read glibc's private list of a library's names. Paths are left out.

    After the public fields come `l_real`, `l_ns` and `l_libname`, which starts the list. In glibc
    `l_real` points to the link itself. If it does not, the layout is unknown and gives None.
    """
    real, _, entry = memory.unpack("NNN", link + ctypes.sizeof(LinkMap))
    if real != link:
        return None
    names = []
    for _ in range(_MAX_ALIASES):
        if not entry:
            break
        name, entry = memory.unpack("NN", entry)
        names.append(memory.text(name))
    return tuple([name for name in names if name and "/" not in name])


def is_bound_lazily(link: LinkEntry, binary: Elf, memory: Memory) -> bool:
    """Say whether a library's calls are bound at their first use, and not when it was loaded.

    Only for lazy binding does the loader put the link's address in the second entry of the GOT.
    """
    if binary.plt_got is None:
        return False
    try:
        _, second_entry = memory.unpack("NN", link.base + binary.plt_got)
    except LookupError:
        return False
    return second_entry == link.address


def soname_of(link: LinkEntry) -> str | None:
    """Read a library's soname from memory, for when its file is gone."""
    with Memory() as memory:
        try:
            tags = _dynamic_tags(link, memory)
            strings = tags[DT_STRTAB]
            if strings < link.base:  # some loaders relocate this address, and some do not
                strings += link.base
            return memory.text(strings + tags[DT_SONAME])
        except LookupError:
            return None


def _dynamic_tags(link: LinkEntry, memory: Memory) -> dict[int, int]:
    tags = {}
    for offset in range(0, _MAX_DYNAMIC_SIZE, struct.calcsize(_DYNAMIC_ENTRY)):
        tag, value = memory.unpack(_DYNAMIC_ENTRY, link.dynamic + offset)
        if not tag:
            break
        tags[tag] = value
    return tags


# The global scope. No loader has a public query for which libraries are in it.


def global_ranks() -> dict[int, int]:
    """Map each link's address to its position in the global scope. Empty if that cannot be read.

    A library joins the scope when it is made global, which may be long after it was loaded. Only
    glibc's private list has that order. The list is trusted only if it starts with the program.
    """
    scope, program = global_scope(), first_link()
    if not scope:
        return {}
    with Memory() as memory:
        try:
            start, count = memory.unpack("NI", scope)
            size = struct.calcsize("N")
            end = start + min(count, _MAX_SCOPE) * size
            links = [memory.unpack("N", address)[0] for address in range(start, end, size)]
        except LookupError:
            return {}
    if links[:1] != [program]:
        return {}
    return {link: rank for rank, link in enumerate(links)}


def is_global(binary: Binary | None, mapped: MappedFile) -> bool:
    """Say whether a library is in the global scope, on a loader for which `global_ranks` is empty.

    Each export is looked up in the global scope. If it is not found, the library is local. If it is
    found inside the library, the library is global. If it is found elsewhere, another library
    shadows it, and the next export is tried.
    """
    if not isinstance(binary, Elf):
        return False
    if binary in _unshadowed_symbols:
        answer = _is_global_by_symbol(_unshadowed_symbols[binary], mapped)
        if answer is not None:
            return answer
    with suppress(BadBinary):
        for symbol in islice(binary.plain_exports(), _MAX_SHADOWED):
            answer = _is_global_by_symbol(symbol, mapped)
            if answer is not None:
                _unshadowed_symbols[binary] = symbol
                return answer
    return False


def _is_global_by_symbol(symbol: str, mapped: MappedFile) -> bool | None:
    address = global_address(symbol)
    if address is None:
        return False
    if mapped.holds(address):
        return True
    return None  # shadowed
