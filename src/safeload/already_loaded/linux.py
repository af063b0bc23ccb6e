"""The files come from /proc, and their order and scope from the system loader."""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

from .. import paths
from ..results import Module
from ..system import loader
from ..system.loader import linux_folders
from . import linux_link_map, linux_maps, linux_scope
from .linux_maps import MappedFile
from .resident import Resident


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
    ranks = linux_scope.global_ranks()
    found = [_resident(link, homes[link.dynamic], ranks) for link in links if link.dynamic in homes]
    count = _count_preloaded(found)
    return [resident._replace(preloaded=True) for resident in found[:count]] + found[count:]


def _resident(link: linux_link_map.Link, mapped: MappedFile, ranks: dict[int, int]) -> Resident:
    # The loader's name keeps $ORIGIN as it was. But it may be relative, or mean another file
    # by now, or mean one only to this process.
    portable = link.name.startswith("/") and not link.name.startswith(("/proc/", "/dev/fd/"))
    binary = loader.try_read(paths.absolute(link.name)) if portable else None
    file, deleted = mapped.locate()
    if deleted and not portable:  # as from memfd_create: a child can borrow our descriptor
        shared = f"/proc/{os.getpid()}/fd/{os.path.basename(link.name)}"
        if paths.identity(shared) == mapped.identity:
            file, deleted = shared, False
    if not binary or not (deleted or binary.identity == paths.identity(file)):
        binary = loader.try_read(file)
    path = binary.path if binary else file
    if binary and not deleted:
        identity, soname = binary.identity, binary.soname
    else:
        identity, soname = mapped.identity, linux_link_map.soname_of(link)
    is_global = link.address in ranks if ranks else linux_scope.is_global(binary, mapped)
    rank = ranks.get(link.address, Resident.rank)
    return Resident(path, file, link.name, identity, soname, binary, deleted, is_global, rank)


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
