"""Problems among NVIDIA's libraries in one process, other than in what is bound to what."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ... import catalog
from ..._util.versions import numbers_in
from ...binary import Binary
from ...results import Conflict
from . import driver_rules, libraries, release


def conflicts(binaries: Sequence[Binary], may_run: catalog.MayRun) -> Iterator[Conflict]:
    """Yield the driver's problems, and then those among the other libraries."""
    yield from driver_rules.conflicts(binaries, may_run)
    yield from _majors_side_by_side(binaries)
    yield from _linker_older_than_compiler(binaries)


def _majors_side_by_side(binaries: Sequence[Binary]) -> Iterator[Conflict]:
    first = release.first_of_each_major(binaries)
    majors = sorted(first)
    if len(majors) > 1:
        yield catalog.warning(
            "mixed-major",
            [first[major] for major in majors],
            f"CUDA {' and '.join(map(str, majors))} are loaded side by side",
            "nothing, if no handle passes between them; else install one major's packages only",
        )


def _linker_older_than_compiler(binaries: Sequence[Binary]) -> Iterator[Conflict]:
    linkers, compilers = libraries.named(binaries, "nvJitLink"), libraries.named(binaries, "nvrtc")
    for linker, compiler in itertools.product(linkers, compilers):
        found, wanted = _major_and_minor(linker), _major_and_minor(compiler)
        if found and found[:1] == wanted[:1] and found < wanted:
            yield catalog.warning(
                "too-old",
                [linker, compiler],
                "nvJitLink is older than nvrtc, so it will refuse nvrtc's LTO output",
                f"upgrade nvJitLink to {wanted[0]}.{wanted[1]} or later",
            )


def _major_and_minor(binary: Binary) -> tuple[int, ...]:
    return numbers_in(catalog.version_of(binary) or "")[:2]
