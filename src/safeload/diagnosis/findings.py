"""The conflicts among the libraries of a process, worked out from their files."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from .._util import files as files_
from .._util.versions import numbers_in
from ..binary import BadBinary, Binary
from ..nvidia import catalog, rules
from ..nvidia.release import cuda_of, describe, version_of
from ..results import Conflict, Module
from ..system import loader
from . import driver_state

_INTEL_OPENMP = {"iomp5", "iomp5md"}
_LLVM_OPENMP = {"omp", "omp140", "omp140.x86_64", "omp140.aarch64"}


def findings(modules: Sequence[Module]) -> list[Conflict]:
    # The file at a replaced path says nothing of the library that is loaded.
    binaries = [b for m in modules if not m.deleted and (b := loader.try_read(m.path))]
    found = [
        *_broken_bindings(binaries),
        *driver_state.findings(binaries),
        *_majors_side_by_side(binaries),
        *_linker_older_than_compiler(binaries),
        *_duplicates(binaries),
        *_replaced(modules),
        *_two_openmps(binaries),
    ]
    return sorted(dict.fromkeys(found), key=lambda conflict: conflict.severity != "error")


def _warning(kind: str, binaries: Sequence[Binary], message: str, remedy: str) -> Conflict:
    listed = " and ".join(map(describe, binaries))
    return Conflict(
        kind, "warning", tuple(b.path for b in binaries), f"{message}: {listed}", remedy
    )


def _broken_bindings(binaries: Sequence[Binary]) -> Iterator[Conflict]:
    serving = {loader.name_key(b.soname): b for b in reversed(binaries) if b.soname}
    parts = [key for key in serving if catalog.by_file_name(key) in catalog.PARTS]
    for user in binaries:
        try:
            late = [key for key in parts if rules.is_part_of(key, user)]
            keys = dict.fromkeys([*map(loader.name_key, user.needed), *late])
            yield from rules.violations([(user, serving[key]) for key in keys if key in serving])
        except BadBinary:  # it has changed since we read its header
            continue


def _named(binaries: Sequence[Binary], name: str) -> list[Binary]:
    return [binary for binary in binaries if catalog.entry_of(binary) is catalog.by_name(name)]


def _majors_side_by_side(binaries: Sequence[Binary]) -> Iterator[Conflict]:
    first = {cuda_of(b): b for b in reversed(binaries) if catalog.entry_of(b)}
    majors = sorted(filter(None, first))
    if len(majors) > 1:
        yield _warning(
            "mixed-major",
            [first[major] for major in majors],
            f"CUDA {' and '.join(map(str, majors))} are loaded side by side",
            "nothing, if no handle passes between them; else install one major's packages only",
        )


def _linker_older_than_compiler(binaries: Sequence[Binary]) -> Iterator[Conflict]:
    for pair in itertools.product(_named(binaries, "nvJitLink"), _named(binaries, "nvrtc")):
        linker, compiler = (numbers_in(version_of(binary) or "")[:2] for binary in pair)
        if linker and linker[:1] == compiler[:1] and linker < compiler:
            remedy = "upgrade nvJitLink to {}.{} or later".format(*compiler)
            message = "nvJitLink is older than nvrtc, so it will refuse nvrtc's LTO output"
            yield _warning("too-old", pair, message, remedy)


def _duplicates(binaries: Sequence[Binary]) -> Iterator[Conflict]:
    copies: dict[str, dict[files_.Identity, Binary]] = defaultdict(dict)
    for binary in binaries:
        if binary.soname and loader.parse_name(binary.soname):  # and so no extension module
            copies[loader.name_key(binary.soname)].setdefault(binary.identity, binary)
    for soname, files in copies.items():
        if len(files) > 1:
            yield _warning(
                "duplicate",
                list(files.values()),
                f"{len(files)} different files are loaded as {soname}, and each has its own state",
                "remove all but one, or have every user load it by name instead of by path",
            )


def _replaced(modules: Sequence[Module]) -> Iterator[Conflict]:
    for module in modules:
        if module.deleted:
            new = loader.try_read(module.path)
            fate = f"replaced on disk by {describe(new)}" if new else "deleted"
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
        yield _warning(
            "openmp",
            [intel[0], llvm[0]],
            "Intel's and LLVM's OpenMP runtimes are both loaded, and the second to start may abort",
            "install packages that agree on one runtime; for MKL, set MKL_THREADING_LAYER=GNU",
        )
