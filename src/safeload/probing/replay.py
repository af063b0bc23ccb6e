"""Which of the host's libraries a child loads again, and in which order."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from .._util import log
from .._util.files import Identity
from ..already_loaded import LoadedLibrary
from ..parent import Step

File = tuple[str, Identity | None]  # a path may hold another file later, so both are needed
Replay = tuple[LoadedLibrary, bool]  # a library to open, and whether to open it globally

# The libraries that die or hang in a second process, such as those that take a lock. A library
# that hung may only be slow, so each maps to the longest wait that it is known to outlast.
_unreplayable: dict[File, float] = {}


def file_of(library: LoadedLibrary) -> File:
    """Return the file that a child would open for a library."""
    return library.path, library.binary.identity if library.binary else None


def in_order(libraries: Sequence[LoadedLibrary]) -> list[Replay]:
    """List the opens that reproduce both the host's load order and its global scope's order.

    A library that was made global after later ones had loaded is opened twice.
    """
    global_libraries = [library for library in libraries if library.is_global]
    waiting = sorted(global_libraries, key=lambda library: library.rank)[::-1]  # next one last
    replays: list[Replay] = []
    opened = set()
    for library in libraries:
        opened.add(library.path)
        if not waiting or waiting[-1] is not library:
            replays.append((library, False))
        while waiting and waiting[-1].path in opened:
            replays.append((waiting.pop(), True))
    return replays


def steps_for(replays: Sequence[Replay]) -> list[Step]:
    """Turn opens into steps for a child."""
    # Opening a library binds all that it brings in. A library with no calls of its own to bind
    # shows no binding time, so it takes that of the dependencies that were loaded after it.
    lazy_paths: set[str] = set()
    lazy_keys: set[str] = set()
    for library, _ in reversed(replays):
        if library.is_lazy or not lazy_keys.isdisjoint(library.needs):
            lazy_paths.add(library.path)
            lazy_keys.update(library.served_keys)
    return [
        (
            "replay",
            os.fsencode(library.path),
            is_global,
            library.path in lazy_paths,
            list(map(os.fsencode, aliases_of(library))),
        )
        for library, is_global in replays
    ]


def aliases_of(library: LoadedLibrary) -> list[str]:
    """List the names that a library serves in the host, and would not after an open by path."""
    return [name for name in library.aliases or () if name != library.soname]


def split(
    libraries: Sequence[LoadedLibrary], seconds: float
) -> tuple[list[LoadedLibrary], list[LoadedLibrary]]:
    """Return the libraries that a child can load in `seconds` each, and those that it cannot."""
    left_out = {}
    for library in libraries:
        if library.binary is None or library.deleted:
            reaction = "use the new file" if library.binary else "leave it out"
            warn(f"{library.path} has changed on disk since it was loaded, so probes {reaction}")
        if library.binary is None or _unreplayable.get(file_of(library), 0) >= seconds:
            left_out[library.path] = library

    # A dependent of a left-out library would bring that library back, or find another copy.
    kept = [library for library in libraries if library.path not in left_out]
    while left_out:
        unserved = _served_by(left_out.values()) - _served_by(kept)
        dependents = [library for library in kept if not unserved.isdisjoint(library.needs)]
        if not dependents:
            break
        left_out |= {library.path: library for library in dependents}
        kept = [library for library in kept if library.path not in left_out]
    return kept, list(left_out.values())


def _served_by(libraries: Iterable[LoadedLibrary]) -> set[str]:
    return {key for library in libraries for key in library.served_keys}


def leave_out(library: LoadedLibrary, fate: str, seconds: float) -> None:
    """Stop replaying a library, except for calls that would wait longer than `seconds` for it."""
    _unreplayable[file_of(library)] = seconds
    warn(f"{library.path} {fate} in a second process, so probes leave it out")


def warn(reason: str) -> None:
    """Say, once, why children differ from the host."""
    log.warn_once(f"{reason}; the child no longer mirrors this process exactly")
