"""Which of the host's libraries and imports a child repeats, and in which order."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence

from ..already_loaded import LoadedLibrary
from ..base import log
from ..base.causes import ChildDeath
from ..base.files import Identity
from ..base.modules import top_package
from ..parent import Step
from ..steps.protocol import CONFINED
from ..system import loader
from .host import HostSnapshot, Imports

File = tuple[str, Identity | None]  # a path may hold another file later, so both are needed
Replay = tuple[LoadedLibrary, bool]  # a library to open, and whether to open it globally
Subject = LoadedLibrary | str  # what one step of a replay loads: a library, or a module

# The libraries and packages that die or hang in a replay, such as those that insist on a lock.
# Value: the timeout that it exceeded (infinity if it crashed). A longer timeout retries it.
_unreplayable: dict[File | str, float] = {}
# The same, for those of the libraries that also fail after the host's imports have been replayed.
_unreplayable_after_imports: dict[File | str, float] = {}
# A confined call leaves no trace. So a library's first replay is watched, to learn whether its
# constructor makes any such call. Value: whether it was stopped. Later replays are confined.
reaches_outside: dict[File, bool] = {}


def file_of(library: LoadedLibrary) -> File:
    """Return the file that a child would open for a library, or the one that is gone."""
    return library.path, library.binary.identity if library.binary else library.identity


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
    replays: Sequence[Replay],
    imports: Imports | None,
    imported: Collection[str],
    seconds: float,
    first_mode: str = CONFINED,
) -> list[tuple[Subject, Step]]:
    """Turn opens, and the imports that own those libraries, into steps for a child.

    The libraries come first, so that their constructors run confined. A library that has died in
    an earlier replay may need its package to be initialised, so it comes after the imports.
    `first_mode` is for a library that has not been replayed before.
    """
    libraries = [library for library, _ in replays]
    lazy_paths = _lazily_bound(libraries)
    late_paths = {each.path for each in _left_out(libraries, _unreplayable, seconds)}
    early: list[tuple[Subject, Step]] = []
    late: list[tuple[Subject, Step]] = []
    for library, is_global in replays:
        path, aliases = os.fsencode(library.path), list(map(os.fsencode, aliases_of(library)))
        mode = CONFINED if file_of(library) in reaches_outside else first_mode
        step = "replay", path, is_global, library.path in lazy_paths, aliases, mode
        (late if library.path in late_paths else early).append((library, step))

    modules: dict[str, None] = {}  # an ordered set
    for library in libraries:
        names = imports.get(library.path, ()) if imports else ()
        if names and _unreplayable.get(names[0], 0) < seconds:
            modules |= {name: None for name in names if name not in imported}
    return [*early, *[(name, ("reimport", name)) for name in modules], *late]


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


def denied_among(snapshot: HostSnapshot) -> list[LoadedLibrary]:
    """List the libraries whose replay is denied a call, with those that came in with them."""
    denied = []
    for index, library in enumerate(snapshot.loaded):
        if reaches_outside.get(file_of(library)):
            later = {each.path for each in snapshot.loaded[index:]}
            denied += [each for each in snapshot.with_dependencies([library]) if each.path in later]
    return [library for library in denied if not loader.is_runtime(library.key)]


def aliases_of(library: LoadedLibrary) -> list[str]:
    """List the names that a library serves in the host, and would not after an open by path."""
    return [name for name in library.aliases or () if name != library.soname]


def split(
    snapshot: HostSnapshot, seconds: float
) -> tuple[list[LoadedLibrary], list[LoadedLibrary]]:
    """Return the libraries that a child can load in `seconds` each, and those that it cannot."""
    for library in snapshot.loaded:
        if library.deleted and library.binary:
            warn(f"{library.path} has changed on disk, so probes use the new file")
    failures = _unreplayable_after_imports if snapshot.imports else _unreplayable
    left_out = _left_out(snapshot.loaded, failures, seconds)
    paths = {library.path for library in left_out}
    return [library for library in snapshot.loaded if library.path not in paths], left_out


def _left_out(
    libraries: Sequence[LoadedLibrary], failures: dict[File | str, float], seconds: float
) -> list[LoadedLibrary]:
    """List the libraries that are gone or are among `failures`, and all that need those."""
    left_out = {
        library.path: library
        for library in libraries
        if library.binary is None or failures.get(file_of(library), 0) >= seconds
    }
    # A dependent of a left-out library would bring that library back, or find another copy.
    while left_out:
        kept = [library for library in libraries if library.path not in left_out]
        unserved = _served_by(left_out.values()) - _served_by(kept)
        dependents = [library for library in kept if not unserved.isdisjoint(library.needs)]
        if not dependents:
            break
        left_out |= {library.path: library for library in dependents}
    return list(left_out.values())


def _served_by(libraries: Iterable[LoadedLibrary]) -> set[str]:
    return {key for library in libraries for key in library.served_keys}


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
    has_failed_before = _unreplayable.get(file, 0) >= seconds
    _unreplayable[file] = outlasts
    if snapshot.imports and (has_failed_before or death.status == "timeout"):
        _unreplayable_after_imports[file] = outlasts
    message = f"{victim.path} {death.fate} in a second process, so probes leave it out"
    if death.status == "timeout":  # the program has had to wait
        warn(message)
    else:  # a sound library may die of being confined
        log.write(log.INFO, message)


def warn(reason: str) -> None:
    """Say, once, why children differ from the host."""
    log.warn_once(f"{reason}; the child no longer mirrors this process exactly")
