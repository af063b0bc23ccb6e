"""The conflicts among the libraries of a process, worked out from their files."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from .. import catalog
from .._util import files as files_
from ..binary import BadBinary, Binary
from ..results import Conflict, Module
from ..system import loader

_INTEL_OPENMP = {"iomp5", "iomp5md"}
_LLVM_OPENMP = {"omp", "omp140", "omp140.x86_64", "omp140.aarch64"}


def findings(modules: Sequence[Module]) -> list[Conflict]:
    # The file at a replaced path says nothing of the library that is loaded.
    binaries = [b for m in modules if not m.deleted and (b := loader.try_read(m.path))]
    found = [
        *_broken_bindings(binaries),
        *catalog.process_conflicts(binaries),
        *_duplicates(binaries),
        *_replaced(modules),
        *_two_openmps(binaries),
    ]
    return sorted(dict.fromkeys(found), key=lambda conflict: conflict.severity != "error")


def _broken_bindings(binaries: Sequence[Binary]) -> Iterator[Conflict]:
    serving = {loader.name_key(b.soname): b for b in reversed(binaries) if b.soname}
    parts = [key for key in serving if (entry := catalog.by_file_name(key)) and entry.is_part]
    for user in binaries:
        try:
            late = [key for key in parts if catalog.is_part_of(key, user)]
            keys = dict.fromkeys([*map(loader.name_key, user.needed), *late])
            yield from catalog.binding_conflicts(
                [(user, serving[key]) for key in keys if key in serving]
            )
        except BadBinary:  # it has changed since we read its header
            continue


def _duplicates(binaries: Sequence[Binary]) -> Iterator[Conflict]:
    copies: dict[str, dict[files_.Identity, Binary]] = defaultdict(dict)
    for binary in binaries:
        if binary.soname and loader.parse_name(binary.soname):  # and so no extension module
            copies[loader.name_key(binary.soname)].setdefault(binary.identity, binary)
    for soname, files in copies.items():
        if len(files) > 1:
            yield catalog.warning(
                "duplicate",
                list(files.values()),
                f"{len(files)} different files are loaded as {soname}, and each has its own state",
                "remove all but one, or have every user load it by name instead of by path",
            )


def _replaced(modules: Sequence[Module]) -> Iterator[Conflict]:
    for module in modules:
        if module.deleted:
            new = loader.try_read(module.path)
            fate = f"replaced on disk by {catalog.describe(new)}" if new else "deleted"
            yield Conflict(
                "replaced",
                "warning",
                (module.path,),
                f"{module.path} was {fate} after it was loaded",
                "restart the process, so that what it loads later fits what it has",
            )


def _two_openmps(binaries: Sequence[Binary]) -> Iterator[Conflict]:
    def among(stems: set[str]) -> list[Binary]:
        names = [(b, loader.parse_name(os.path.basename(b.path))) for b in binaries]
        return [binary for binary, name in names if name and stems.intersection(name.stems)]

    intel, llvm = among(_INTEL_OPENMP), among(_LLVM_OPENMP)
    if intel and llvm:
        yield catalog.warning(
            "openmp",
            [intel[0], llvm[0]],
            "Intel's and LLVM's OpenMP runtimes are both loaded, and the second to start may abort",
            "install packages that agree on one runtime; for MKL, set MKL_THREADING_LAYER=GNU",
        )
