"""The files that might be a target, best first."""

from __future__ import annotations

import os

from .._util import files, paths
from ..nvidia import catalog, driver, release
from ..results import Candidate
from ..system import loader
from . import places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable, Iterator

    from .target import Target


def in_search_order(target: Target, search: Iterable[str]) -> Iterator[Candidate]:
    if target.file:
        return iter([target.file] if os.path.lexists(paths.long(target.file.path)) else [])
    return in_folders(target, places.library_folders(target, search))


def in_folders(target: Target, folders: Iterable[places.Place]) -> Iterator[Candidate]:
    """One file reached twice is one candidate, and a stub is none."""
    seen: set[object] = {None}
    for folder, via in folders:
        if (identity := files.identity(folder)) in seen:
            continue
        seen.add(identity)
        for path in places.files_in(folder, target):
            file = files.identity(path) or path
            if file not in seen and not (target.entry and catalog.is_stub(path)):
                seen.add(file)
                yield Candidate(path, via)


def best_first(
    target: Target, search: Iterable[str], majors: Collection[int]
) -> Iterator[Candidate]:
    """The search order, except that other CUDA majors than `majors` come last.

    Among those, or when there are no `majors`, what the driver cannot run comes last of all.
    The caller's own folders keep their place.
    """
    others: list[Candidate] = []
    unsupported: list[Candidate] = []
    for candidate in in_search_order(target, search):
        is_free = target.entry and candidate.found_via not in ("path", "pin", "search")
        major = cuda_of(candidate.path) if is_free else None
        if major is None or major in majors:
            yield candidate
        elif not driver.supports(driver.version(), major):
            unsupported.append(candidate)
        elif majors:
            others.append(candidate)
        else:
            yield candidate
    yield from others + unsupported


def cuda_of(path: str) -> int | None:
    binary = loader.try_read(path)
    return release.cuda_of(binary) if binary else None
