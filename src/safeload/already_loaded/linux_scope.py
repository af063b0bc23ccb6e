"""Tells which libraries are in the global scope. No loader has a public query for that."""

from __future__ import annotations

import struct
import sys
from contextlib import suppress
from itertools import islice

assert sys.platform != "win32"

from ..binary import BadBinary, Binary
from ..binary.elf import Elf
from ..system.native.linux import first_link, global_address, global_scope
from .linux_maps import MappedFile
from .linux_memory import Memory

_MAX_SCOPE = 1 << 16
_MAX_SHADOWED = 10_000  # past this, nothing would bind to the library whatever its scope

# For each file, a symbol that has shown the file's scope before.
_telling_symbols: dict[Binary, str] = {}


def global_ranks() -> dict[int, int]:
    """Map each link's address to its position in the global scope. Empty if that cannot be read.

    A library joins the scope when it is made global, which may be long after it was loaded. Only
    glibc's private state has that order. It is believed only if it starts with the program itself.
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
    """Tell a library's scope by looking up its symbols, for loaders that give no ranks."""
    if not isinstance(binary, Elf):
        return False
    if binary in _telling_symbols:
        answer = _is_global_by_symbol(_telling_symbols[binary], mapped)
        if answer is not None:
            return answer
    with suppress(BadBinary):
        for symbol in islice(binary.plain_exports(), _MAX_SHADOWED):
            answer = _is_global_by_symbol(symbol, mapped)
            if answer is not None:
                _telling_symbols[binary] = symbol
                return answer
    return False


def _is_global_by_symbol(symbol: str, mapped: MappedFile) -> bool | None:
    address = global_address(symbol)
    if address is None:
        return False
    if mapped.holds(address):
        return True
    return None  # another library shadows this symbol, so it shows nothing
