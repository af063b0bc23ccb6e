"""Which libraries are in the global scope. No loader has a public query for it."""

from __future__ import annotations

import struct
import sys

assert sys.platform != "win32"

from ..binary import BadBinary, Binary
from ..binary.elf import Elf
from ..system.native.linux import first_link, global_address
from .linux_link_map import Memory
from .linux_maps import MappedFile

_MAX_SHADOWED = 10_000  # past this, nothing would bind to the library whatever its scope

# For each file, a symbol that has settled its scope before.
_witnesses: dict[Binary, str] = {}


def global_ranks() -> dict[int, int]:
    """The place of each link in the global scope, by address. Empty if that cannot be read.

    A library joins the scope when it is made global, which may be long after it was loaded. Only
    glibc's private state has that order: `_rtld_global` starts with the chain, its length and
    the scope. We believe it only if both start with the program itself.
    """
    state, program = global_address("_rtld_global"), first_link()
    with Memory() as memory:

        def unpack(layout: str, address: int) -> tuple[int, ...]:
            return struct.unpack(layout, memory.read(address, struct.calcsize(layout)))

        try:
            first, _, scope = unpack("NIN", state or 0)
            start, count = unpack("NI", scope) if first == program else (0, 0)
            size = struct.calcsize("N")
            links = [unpack("N", start + index * size)[0] for index in range(min(count, 1 << 16))]
        except LookupError:
            return {}
    return {link: rank for rank, link in enumerate(links)} if links[:1] == [program] else {}


def is_global(binary: Binary | None, mapped: MappedFile) -> bool:
    """Where there are no ranks: look up one of its symbols in the global scope.

    Found inside it, the library is global; absent, it is local. Found elsewhere, that symbol is
    shadowed and says nothing.
    """

    def verdict(symbol: str) -> bool | None:
        address = global_address(symbol)
        return False if address is None else mapped.holds(address) or None

    if not isinstance(binary, Elf):
        return False
    witness = _witnesses.get(binary)
    if witness and (known := verdict(witness)) is not None:
        return known
    try:
        for _, symbol in zip(range(_MAX_SHADOWED), binary.plain_exports(), strict=False):
            if (known := verdict(symbol)) is not None:
                _witnesses[binary] = symbol
                return known
    except BadBinary:
        pass
    return False
