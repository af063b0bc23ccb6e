"""Which of the host's libraries and imports a child repeats, and in which order."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterable, Sequence

from ...already_loaded import LoadedLibrary
from ...base import files, log, paths
from ...base.causes import ChildDeath
from ...base.files import Identity
from ...base.modules import top_package
from ...parent import Child
from ...steps import Reply, Step
from ...steps.importing import Import
from ...steps.mirroring import StartWatched, encode_variables
from ...steps.opening import Open, Opened, ReplayLibrary
from ...steps.repeating import ReplayImport
from ...system import CONFINED, loader, process
from ..host import Host, Imports
from ..state import File, state

Replay = tuple[LoadedLibrary, bool]  # a library to open, and whether to open it globally
Subject = LoadedLibrary | str  # what one step of a replay loads: a library, or a module

_PRELOAD_SECONDS = 5


def file_of(library: LoadedLibrary) -> File:
    """Return the file that a child would open for a library, or the one that is gone."""
    return library.path, library.binary.identity if library.binary else library.identity


class Contents:
    """What one child has been told to load, not counting the dependencies that came along."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.steps: set[Step] = set()  # those of plans, which have passed
        self.replayed_paths: set[str] = set()
        self.refused_paths: set[str] = set()  # the host's libraries that the child's loader refused
        self._is_global: dict[Identity | None, bool] = {}  # for each file
        self._aliases: set[str] = set()

    def add_replay(self, library: LoadedLibrary, is_global: bool) -> None:
        """Note the replay of one of the host's libraries."""
        self._add_file(file_of(library)[1], is_global)
        self._aliases.update(aliases_of(library))
        self.replayed_paths.add(library.path)

    def add_step(self, step: Step, reply: Reply | None = None) -> None:
        """Note what a step loads. Only the reply can tell which file a bare name has led to."""
        self.steps.add(step)
        if isinstance(step, Import | ReplayImport):
            self.modules.add(step.name)
        elif isinstance(step, Open):
            added = reply.added_paths if isinstance(reply, Opened) else []
            path = added[0] if added else step.path
            if os.path.dirname(path):
                self._add_file(files.identity(paths.absolute(path)), step.is_global)

    def lacks(self, library: LoadedLibrary, is_global: bool) -> bool:
        """Say whether a library has yet to be replayed, in this scope or under some name."""
        has_file = self._has_file(file_of(library)[1], is_global)
        return not (has_file and self._aliases.issuperset(aliases_of(library)))

    def has_extras(self, host: Host, replayable: Sequence[LoadedLibrary] = ()) -> bool:
        """Return True if the child has loaded a library or module that the host has not.

        What the host's plans open does not count, provided that the child opened it after all
        of the `replayable` libraries. That is how the members of a set share one child.
        """
        if not self._is_global and not self.modules:
            return False
        allowed = Contents()
        for library in host.loaded:
            allowed._add_file(file_of(library)[1], library.is_global)
        if all(self._has_file(file_of(library)[1], False) for library in replayable):
            for step in host.planned_steps:
                allowed.add_step(step)
        if not all(allowed._has_file(*pair) for pair in self._is_global.items()):
            return True
        if host.is_this_process:
            return any(name not in sys.modules for name in self.modules)
        imports = host.imports or {}
        return not self.modules <= {n for each in host.loaded for n in imports.get(each.path, ())}

    def _add_file(self, identity: Identity | None, is_global: bool) -> None:
        self._is_global[identity] = is_global or self._is_global.get(identity, False)

    def _has_file(self, identity: Identity | None, is_global: bool) -> bool:
        """Say whether a file is loaded in this scope, or in a wider one."""
        return identity in self._is_global and (self._is_global[identity] or not is_global)


def in_order(libraries: Sequence[LoadedLibrary]) -> list[Replay]:
    """List the opens that reproduce both the host's load order and its global scope's order.

    The libraries are opened in load order. A global library is opened globally only once every
    library before it in the global scope has been. If that is later than its place in the load
    order, it is opened twice: first locally, and then again to make it global.
    """
    if not loader.HAS_SCOPES:
        # Windows lists a DLL before its dependencies, which may have come from a folder of PATH.
        return [(each, False) for each in Host.of(libraries).with_dependencies(libraries)]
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
) -> dict[Step, Subject]:
    """Turn opens, and the imports that own those libraries, into steps, each with its subject.

    The libraries come first, so that their constructors run confined. A library that has died in
    an earlier replay may need its package to be initialised, so it comes after the imports.
    `first_mode` is for a library that has not been replayed before.
    """
    libraries = [library for library, _ in replays]
    lazy_paths = _lazily_bound(libraries)
    late_paths = {each.path for each in _left_out(libraries, state.unreplayable, seconds)}
    early: dict[Step, Subject] = {}
    late: dict[Step, Subject] = {}
    for library, is_global in replays:
        path, aliases = os.fsencode(library.path), tuple(map(os.fsencode, aliases_of(library)))
        mode = CONFINED if file_of(library) in state.reaches_outside else first_mode
        step = ReplayLibrary(path, is_global, library.path in lazy_paths, aliases, mode)
        (late if library.path in late_paths else early)[step] = library

    modules: dict[str, None] = {}  # an ordered set
    for library in libraries:
        names = imports.get(library.path, ()) if imports else ()
        if names and state.unreplayable.get(names[0], 0) < seconds:
            modules |= {name: None for name in names if name not in imported}
    return {**early, **{ReplayImport(name): name for name in modules}, **late}


def _lazily_bound(libraries: Sequence[LoadedLibrary]) -> set[str]:
    """Return the paths of the libraries to open with RTLD_LAZY.

    An open binds every library that it brings in. A library with no calls of its own to bind shows
    no binding time, so it takes the binding time of the dependencies that were loaded after it.
    """
    lazy_paths: set[str] = set()
    lazy_keys: set[str] = set()
    for library in reversed(libraries):
        if library.is_lazy or not lazy_keys.isdisjoint(library.needs):
            lazy_paths.add(library.path)
            lazy_keys.update(library.provided_names)
    return lazy_paths


def denied_among(host: Host) -> list[LoadedLibrary]:
    """List the libraries whose replay is denied a call, with those that came in with them."""
    denied = []
    for index, library in enumerate(host.loaded):
        if state.reaches_outside.get(file_of(library)):
            later = {each.path for each in host.loaded[index:]}
            denied += [each for each in host.with_dependencies([library]) if each.path in later]
    return [library for library in denied if not loader.is_runtime(library.key)]


def aliases_of(library: LoadedLibrary) -> list[str]:
    """List the names that a library serves in the host, and would not after an open by path."""
    return [name for name in library.aliases or () if name != library.soname]


def partition(host: Host, seconds: float) -> tuple[list[LoadedLibrary], list[LoadedLibrary]]:
    """Return the libraries that a child can load in `seconds` each, and the others."""
    for library in host.loaded:
        if library.deleted and library.binary:
            warn(f"{library.path} has changed on disk, so probes use the new file")
    failures = state.unreplayable_after_imports if host.imports else state.unreplayable
    left_out = _left_out(host.loaded, failures, seconds)
    absent = {library.path for library in left_out}
    return [library for library in host.loaded if library.path not in absent], left_out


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
    return {key for library in libraries for key in library.provided_names}


def give_up_on(subject: Subject, death: ChildDeath, host: Host, seconds: float) -> None:
    """Leave a library or a package out of later replays, because it has killed a child.

    A subject that hung is left out only by calls whose timeout is at most `seconds`.
    """
    exceeded = seconds if death.status == "timeout" else float("inf")
    if isinstance(subject, str):
        state.unreplayable[top_package(subject)] = exceeded
        problem = f"importing {subject} again: the child {death.ending}"
        warn(f"{problem}, so probes only load its libraries")
        return
    file = file_of(subject)
    has_failed_before = state.unreplayable.get(file, 0) >= seconds
    state.unreplayable[file] = exceeded
    if host.imports and (has_failed_before or death.status == "timeout"):
        state.unreplayable_after_imports[file] = exceeded
    message = f"{subject.path} {death.ending} in a second process, so probes leave it out"
    if death.status == "timeout":  # the program has had to wait
        warn(message)
    else:  # a sound library may die of being confined
        log.write(log.INFO, message)


def warn(reason: str) -> None:
    """Say, once, why children differ from the host."""
    log.warn_once(f"{reason}; the child no longer mirrors this process exactly")


def are_preloads_harmful(variables: dict[str, str]) -> bool:
    """Say whether the libraries in LD_PRELOAD reach outside a process as it starts.

    Those libraries run before a child can confine anything. So a watched Python is first started
    with them. If that Python is stopped, children replay them like the host's other libraries.
    """
    preloads = variables.get("LD_PRELOAD")
    if preloads is None or not loader.HAS_SCOPES:
        return False
    if preloads not in state.preloads_reach_outside:
        child = Child.spawn({name: variables[name] for name in variables.keys() - {"LD_PRELOAD"}})
        try:
            outcome = child.run([StartWatched(encode_variables(variables))], _PRELOAD_SECONDS)
        finally:
            child.close()
        death = outcome.failure  # not a death if there is no filter
        has_failed = isinstance(death, ChildDeath) and not outcome.output.endswith("started")
        state.preloads_reach_outside[preloads] = has_failed and may_be_stopped(death)
    return state.preloads_reach_outside[preloads]


def may_be_stopped(failure: object) -> bool:
    """Say whether a failure looks like the end of a watched child that has reached outside."""
    if not isinstance(failure, ChildDeath) or failure.status == "timeout":
        return False
    return process.was_stopped((failure.signal, failure.exit_code))
