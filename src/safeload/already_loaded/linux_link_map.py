"""The system loader's chain of loaded objects, which alone gives their order.

Nothing locks the chain against a `dlclose` in another thread, and a Python callback for
`dl_iterate_phdr` would deadlock against a `dlopen` there. So the chain is read in a way that
cannot fault, each link is checked against the one before, and a change starts the walk over.
"""

from __future__ import annotations

import ctypes
import struct
import sys

assert sys.platform != "win32"

from .._util.record import Record
from ..binary.elf import DT_SONAME, DT_STRTAB, Elf
from ..errors import ProbeUnavailableError
from ..system.native.linux import LinkMap, first_link
from .linux_memory import PAGE, Memory

_MAX_WALKS = 100
_MAX_ALIASES = 64
_DYNAMIC_ENTRY = "nN"  # tag, value
_MAX_DYNAMIC_SIZE = 4 * PAGE


class Link(Record):
    """A copy of one `struct link_map`."""

    address: int
    name: str
    base: int
    dynamic: int  # the address of the object's dynamic section
    aliases: tuple[str, ...] | None  # the names that it was asked for by, if those can be read


def chain() -> list[Link]:
    """List every loaded object after the program itself."""
    with Memory() as memory:
        for _ in range(_MAX_WALKS):
            try:
                return _walk(memory)[1:]
            except LookupError:
                continue
    raise ProbeUnavailableError("this process keeps loading and unloading libraries")


def _walk(memory: Memory) -> list[Link]:
    links = []
    previous, address = 0, first_link()
    while address:
        node = LinkMap(*memory.unpack("5N", address))
        if node.previous != previous:
            raise LookupError(address)
        name = memory.text(node.name) if node.name else ""
        links.append(Link(address, name, node.base, node.dynamic, _aliases(address, memory)))
        previous, address = address, node.next
    return links


def _aliases(link: int, memory: Memory) -> tuple[str, ...] | None:
    """Read glibc's private list of a library's names. Paths are left out.

    After the public fields come `l_real`, which points to the link itself, `l_ns` and `l_libname`.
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


def is_bound_lazily(link: Link, binary: Elf, memory: Memory) -> bool:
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


def soname_of(link: Link) -> str | None:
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


def _dynamic_tags(link: Link, memory: Memory) -> dict[int, int]:
    tags = {}
    for offset in range(0, _MAX_DYNAMIC_SIZE, struct.calcsize(_DYNAMIC_ENTRY)):
        tag, value = memory.unpack(_DYNAMIC_ENTRY, link.dynamic + offset)
        if not tag:
            break
        tags[tag] = value
    return tags
