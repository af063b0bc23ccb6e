"""Lists libraries on Linux. The files come from /proc, and their order and scope from ld.so."""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

from ..base import files, paths
from ..base.results import Module
from ..system import headers, loader
from ..system.elf import Elf
from ..system.linux import startup
from . import linux_link_map, linux_maps
from .library import UNKNOWN_RANK, LoadedLibrary
from .linux_link_map import LinkEntry, Memory
from .linux_maps import MappedFile


def libraries() -> list[LoadedLibrary]:
    """List this process's libraries in load order."""
    links = linux_link_map.chain()
    mapped_at = _mapped_files_at([link.dynamic for link in links])
    ranks = linux_link_map.global_ranks()
    # A link with no file is the vDSO, or was unloaded just now.
    with Memory() as memory:
        found = [
            _describe(link, mapped_at[link.dynamic], ranks, memory)
            for link in links
            if link.dynamic in mapped_at
        ]
    count = _count_preloaded(found)
    return [library._replace(preloaded=True) for library in found[:count]] + found[count:]


def _mapped_files_at(addresses: list[int]) -> dict[int, MappedFile]:
    """Find the file that is mapped at each address, in one pass over both sorted lists."""
    spans = [(start, end, file) for file in linux_maps.read("self") for start, end in file.ranges]
    spans.sort(key=lambda span: span[0])
    pending = sorted(addresses, reverse=True)
    found = {}
    for start, end, file in spans:
        while pending and pending[-1] < end:
            address = pending.pop()
            if address >= start:
                found[address] = file
    return found


def _describe(
    link: LinkEntry, mapped: MappedFile, ranks: dict[int, int], memory: Memory
) -> LoadedLibrary:
    """Combine the loader's link, the kernel's mapping and the file on disk into one record."""
    file, deleted = mapped.locate()

    # The loader's name is preferred, because it keeps $ORIGIN as it was. But the name may be
    # relative, or mean another file by now, or mean something only to this process.
    binary = None
    if link.name.startswith("/") and not link.name.startswith(("/proc/", "/dev/fd/")):
        binary = headers.try_read(paths.absolute(link.name))
    elif deleted:
        # A file from memfd_create has no path, but a child can open the host's descriptor.
        descriptor = f"/proc/{os.getpid()}/fd/{os.path.basename(link.name)}"
        if files.identity(descriptor) == mapped.identity:
            file, deleted = descriptor, False
    if binary is None or (not deleted and binary.identity != files.identity(file)):
        binary = headers.try_read(file)

    if binary and not deleted:
        identity, soname = binary.identity, binary.soname
    else:
        identity, soname = mapped.identity, linux_link_map.soname_of(link)
    is_lazy = isinstance(binary, Elf) and linux_link_map.is_bound_lazily(link, binary, memory)
    return LoadedLibrary(
        path=binary.path if binary else file,
        file=file,
        loaded_as=link.name,
        identity=identity,
        soname=soname,
        binary=binary,
        deleted=deleted,
        is_global=link.address in ranks if ranks else linux_link_map.is_global(binary, mapped),
        rank=ranks.get(link.address, UNKNOWN_RANK),
        is_lazy=is_lazy,
        aliases=link.aliases,
    )


def _count_preloaded(found: list[LoadedLibrary]) -> int:
    """Count the LD_PRELOAD libraries at the start of the load order.

    The program's own dependencies come right after them, in one run. This finds the last of those
    dependencies, and steps back to the start of the run.
    """
    keys = [library.key for library in found]
    needed = list(startup.startup().program_needs)
    needed += [key for key in keys if key.startswith("ld-musl-")]  # musl's loader is its libc
    count = max((keys.index(name) for name in needed if name in keys), default=0)
    while count and keys[count - 1] in needed:
        count -= 1
    return count


def modules(pid: int) -> list[Module]:
    """List any process's libraries."""
    if pid == os.getpid():
        return [library.to_module() for library in libraries()]
    try:
        mapped_files = linux_maps.read(pid)
        program = os.readlink(f"/proc/{pid}/exe")  # a zombie has none
    except FileNotFoundError:
        raise ProcessLookupError(pid) from None
    found = []
    for mapped in reversed(mapped_files):  # the kernel hands out addresses from the top down
        if not mapped.looks_loaded or os.fsdecode(mapped.name) == program:
            continue
        path, deleted = mapped.locate(f"/proc/{pid}/root")
        binary = headers.try_read(path)
        if (binary and binary.is_library) or loader.is_file_name(os.path.basename(path)):
            found.append(Module(path, binary.soname if binary else None, deleted))
    return found
