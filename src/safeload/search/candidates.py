"""The files that might be a target, best first."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from functools import partial

from .. import catalog
from .._util import files, paths
from ..results import Candidate
from ..system import loader
from . import places
from .folder import files_in, is_stub
from .target import Target

_CHOSEN_BY_CALLER = ("path", "pin", "search")


def best_first(
    target: Target, search: Collection[str], majors: Collection[int]
) -> Iterator[Candidate]:
    """Yield candidates in search order, but put off those for an unwanted CUDA major.

    A major is unwanted if `majors` lists only others. A major that the driver cannot run comes
    last of all. What the caller chose keeps its place.
    """
    other_majors: list[Candidate] = []
    unsupported: list[Candidate] = []
    for candidate in in_search_order(target, search):
        major = None
        if target.entry and candidate.found_via not in _CHOSEN_BY_CALLER:
            major = cuda_of(candidate.path)
        if major is None or major in majors:
            yield candidate
        elif catalog.driver_too_old_for(major, partial(_has_older_major, target, search, major)):
            unsupported.append(candidate)
        elif majors:
            other_majors.append(candidate)
        else:
            yield candidate
    yield from other_majors
    yield from unsupported


def _has_older_major(target: Target, search: Iterable[str], major: int) -> bool:
    """Say whether there is a choice to make, if the driver cannot run a major."""
    others = in_search_order(target, search, in_any_package=False)
    return any((cuda_of(other.path) or major) < major for other in others)


def in_search_order(
    target: Target, search: Iterable[str], in_any_package: bool = True
) -> Iterator[Candidate]:
    """Yield candidates in the order of the places that hold them."""
    if target.file is None:
        last = places.package_folders(target) if in_any_package else ()
        yield from in_folders(target, itertools.chain(places.library_folders(target, search), last))
    elif os.path.lexists(paths.long(target.file.path)):
        yield target.file


def in_folders(target: Target, folders: Iterable[places.Place]) -> Iterator[Candidate]:
    """Yield the candidates in some folders. One file reached twice is one, and a stub is none."""
    seen: set[object] = set()
    for folder, found_via in folders:
        identity = files.identity(folder)
        if identity is None or identity in seen:
            continue
        seen.add(identity)
        for path in files_in(folder, target):
            file = files.identity(path) or path  # a dangling link has no identity
            if file not in seen and not (target.entry and is_stub(path)):
                seen.add(file)
                yield Candidate(path, found_via)


def cuda_of(path: str) -> int | None:
    """Return the CUDA major of the file at a path, if that is known."""
    binary = loader.try_read(path)
    return catalog.cuda_of(binary) if binary else None
