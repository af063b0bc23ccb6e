"""Which of the host's libraries and imports a child repeats, and in which order."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence

from .._util import log
from .._util.files import Identity
from .._util.modules import top_package
from ..already_loaded import LoadedLibrary
from ..causes import ChildDeath
from ..parent import Step
from ..planning.snapshot import HostSnapshot, Imports
from ..system import loader

File = tuple[str, Identity | None]  # a path may hold another file later, so both are needed
Replay = tuple[LoadedLibrary, bool]  # a library to open, and whether to open it globally
Subject = LoadedLibrary | str  # what one step of a replay loads: a library, or a module

# The libraries and packages that die or hang in a second process, such as those that take a lock.
# One that hung may only be slow, so each maps to the longest wait that it is known to outlast.
_unreplayable: dict[File | str, float] = {}
# The libraries that crash a child which has not imported their packages.
_needs_imports: set[File] = set()


def file_of(library: LoadedLibrary) -> File:
    """Return the file that a child would open for a library."""
    return library.path, library.binary.identity if library.binary else None


def in_order(libraries: Sequence[LoadedLibrary]) -> list[Replay]:
    """List the opens that reproduce both the host's load order and its global scope's order.

    A library that was made global after later ones had loaded is opened twice.
    """
    if not loader.HAS_SCOPES:
        # Windows lists a DLL before its dependencies, which may have come from a folder of PATH.
        return [(each, False) for each in HostSnapshot(libraries).with_dependencies(libraries)]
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


def steps_for(
    replays: Sequence[Replay], imports: Imports | None, imported: Collection[str], seconds: float
) -> list[tuple[Subject, Step]]:
    """Turn opens into steps for a child. The imports that own a library come just before it."""
    lazy_paths = _lazily_bound([library for library, _ in replays])
    steps: list[tuple[Subject, Step]] = []
    seen = set(imported)
    for library, is_global in replays:
        names = imports.get(library.path, ()) if imports else ()
        if names and _unreplayable.get(names[0], 0) < seconds:
            steps += [(name, ("reimport", name)) for name in names if name not in seen]
            seen.update(names)
        path, aliases = os.fsencode(library.path), list(map(os.fsencode, aliases_of(library)))
        steps.append((library, ("replay", path, is_global, library.path in lazy_paths, aliases)))
    return steps


def _lazily_bound(libraries: Sequence[LoadedLibrary]) -> set[str]:
    # Opening a library binds all that it brings in. A library with no calls of its own to bind
    # shows no binding time, so it takes that of the dependencies that were loaded after it.
    lazy_paths: set[str] = set()
    lazy_keys: set[str] = set()
    for library in reversed(libraries):
        if library.is_lazy or not lazy_keys.isdisjoint(library.needs):
            lazy_paths.add(library.path)
            lazy_keys.update(library.served_keys)
    return lazy_paths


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


def with_needed_imports(snapshot: HostSnapshot) -> HostSnapshot:
    """Add the host's imports to a snapshot, if one of its libraries cannot do without them."""
    if not _needs_imports or snapshot.imports is not None or not snapshot.is_whole:
        return snapshot
    if _needs_imports.isdisjoint(map(file_of, snapshot.loaded)):
        return snapshot
    return snapshot.with_imports()


def give_up_on(victim: Subject, death: ChildDeath, snapshot: HostSnapshot, seconds: float) -> None:
    """Change the replay, so that what has killed a child does not kill the next.

    What hung is left out only by calls that would wait no longer than `seconds` for it.
    """
    outlasts = seconds if death.status == "timeout" else float("inf")
    if isinstance(victim, str):
        _unreplayable[top_package(victim)] = outlasts
        warn(f"importing {victim} again: the child {death.fate}, so probes only load its libraries")
        return
    file = file_of(victim)
    is_first_crash = death.status != "timeout" and file not in _needs_imports
    lacked_imports = snapshot.is_whole and snapshot.imports is None
    if is_first_crash and lacked_imports and victim.path in (snapshot.with_imports().imports or ()):
        _needs_imports.add(file)
        return
    _needs_imports.discard(file)
    _unreplayable[file] = outlasts
    warn(f"{victim.path} {death.fate} in a second process, so probes leave it out")


def warn(reason: str) -> None:
    """Say, once, why children differ from the host."""
    log.warn_once(f"{reason}; the child no longer mirrors this process exactly")
