"""The files come from /proc, their order from the loader's chain, and their scope from `dlsym`."""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

from .. import paths
from ..binary import BadBinary, Binary
from ..binary.elf import Elf
from ..results import Module
from ..system import loader
from ..system.loader import linux_folders
from ..system.native.linux import global_address
from . import linux_link_map, linux_maps
from .linux_maps import MappedFile
from .resident import Resident

_MAX_SHADOWED = 10_000  # past this, nothing would bind to the library whatever its scope

# For each file, a symbol that has settled its scope before.
_witnesses: dict[Binary, str] = {}


def residents() -> list[Resident]:
    links = linux_link_map.chain()
    files = linux_maps.read("self")
    # Both lists by address, so that one pass pairs them.
    unsorted = [(*span, file) for file in files for span in file.ranges]
    spans = iter(sorted(unsorted, key=lambda span: span[0]))
    homes: dict[int, MappedFile] = {}
    span = next(spans, None)
    for address in sorted(link.dynamic for link in links):
        while span and span[1] <= address:
            span = next(spans, None)
        if span and span[0] <= address:  # else it is the vDSO, or was unloaded just now
            homes[address] = span[2]
    ranks = linux_link_map.global_ranks()
    found = [
        _resident(link, homes[link.dynamic], ranks.get(link.address, Resident.rank))
        for link in links
        if link.dynamic in homes
    ]
    count = _count_preloaded(found)
    return [resident._replace(preloaded=True) for resident in found[:count]] + found[count:]


def _resident(link: linux_link_map.Link, mapped: MappedFile, rank: int) -> Resident:
    # The loader's name keeps $ORIGIN as it was. But it may be relative, or mean another file
    # by now, or mean one only to this process.
    portable = link.name.startswith("/") and not link.name.startswith(("/proc/", "/dev/fd/"))
    binary = loader.try_read(paths.absolute(link.name)) if portable else None
    file, deleted = mapped.locate()
    if not binary or not (deleted or binary.identity == paths.identity(file)):
        binary = loader.try_read(file)
    path = binary.path if binary else file
    if binary and not deleted:
        identity, soname = binary.identity, binary.soname
    else:
        identity, soname = mapped.identity, linux_link_map.soname_of(link)
    is_global = _is_global(binary, mapped)
    return Resident(path, file, link.name, identity, soname, binary, deleted, is_global, rank)


def _is_global(binary: Binary | None, mapped: MappedFile) -> bool:
    """Scope has no query, so look up one of its symbols in the global scope.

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


def _count_preloaded(found: list[Resident]) -> int:
    """Preloaded libraries come between the program and the libraries that it needs."""
    needs = linux_folders.startup().program_needs
    keys = [resident.key for resident in found]
    needs += tuple([key for key in keys if key.startswith("ld-musl-")])  # which is also its libc
    count = max((keys.index(name) for name in needs if name in keys), default=0)
    while count and keys[count - 1] in needs:
        count -= 1
    return count


def modules(pid: int) -> list[Module]:
    if pid == os.getpid():
        return [Module(r.file, r.soname, r.deleted) for r in residents()]
    try:
        files = linux_maps.read(pid)
        program = os.readlink(f"/proc/{pid}/exe")  # which a zombie lacks
    except FileNotFoundError:
        raise ProcessLookupError(pid) from None
    found = []
    for mapped in reversed(files):  # the kernel hands out addresses from the top down
        if not mapped.looks_loaded or os.fsdecode(mapped.name) == program:
            continue
        path, deleted = mapped.locate(f"/proc/{pid}/root")
        binary = loader.try_read(path)
        if (binary and binary.is_library) or loader.is_file_name(os.path.basename(path)):
            found.append(Module(path, binary.soname if binary else None, deleted))
    return found
