"""The host as it was at one moment, which is what a candidate would be loaded into."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

from .. import already_loaded, catalog
from ..already_loaded import LoadedLibrary
from ..base import files
from ..base.modules import is_being_imported
from ..base.record import Record
from ..catalog.search import Target
from ..system import child, loader, native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .plan import Plan

# By a library's path: the package that owns the library, and then its extension module.
Imports = Mapping[str, Sequence[str]]


class Settings(Record):
    """What a child takes over from the host, other than libraries."""

    environment: dict[str, str]
    dll_directories: list[str]
    limits: object  # from `native.read_limits`
    # A child inherits these two. They decide which files it can open.
    working_directory: files.Identity | None
    user_and_group: tuple[int, ...]


class HostSnapshot:
    """The host's libraries and settings.

    In a `load_all`, the files of the earlier members' `plans` count as loaded too.
    With `imports`, a child also imports those modules, once it has replayed the libraries.
    """

    change_counts: list[int] | None = None  # set if this is the whole of this process
    _settings: Settings | None = None

    def __init__(
        self,
        loaded: Iterable[LoadedLibrary],
        plans: Sequence[Plan] = (),
        imports: Imports | None = None,
    ) -> None:
        self.imports = imports
        self.loaded = tuple(loaded)
        self.plans = tuple(plans)
        self.planned = [library for plan in plans for library in _as_loaded(plan)]
        self.libraries = [*self.loaded, *self.planned]
        # The first copy of a soname serves every later dependent, whatever their RUNPATH says.
        self.by_key = {
            key: library for library in reversed(self.libraries) for key in library.served_keys
        }
        self._by_identity = {library.identity: library for library in self.libraries}

    @classmethod
    def take(cls) -> HostSnapshot:
        """Look at this process now."""
        counts = native.change_counts()
        snapshot = cls(already_loaded.libraries())
        snapshot.change_counts = counts
        return snapshot

    @property
    def is_whole(self) -> bool:
        """Whether this is all of this process, and not a part or another process."""
        return self.change_counts is not None

    def with_imports(self) -> HostSnapshot:
        """Return the snapshot with the finished imports of this process that own its libraries."""
        owned = self._owning_imports().items()
        imports = {path: names for path, names in owned if not any(map(is_being_imported, names))}
        return self._derive(self.plans, imports)

    def unfinished_imports(self) -> list[str]:
        """List the packages that own libraries, and that are still being imported."""
        packages = dict.fromkeys(names[0] for names in self._owning_imports().values())
        return list(filter(is_being_imported, packages))

    def _owning_imports(self) -> Imports:
        from ..already_loaded.importers import modules_by_library

        return modules_by_library(self.loaded)

    def after(self, plan: Plan) -> HostSnapshot:
        """Return the snapshot as it would be once a plan had been carried out."""
        return self._derive((*self.plans, plan), self.imports)

    def _derive(self, plans: Sequence[Plan], imports: Imports | None) -> HostSnapshot:
        snapshot = HostSnapshot(self.loaded, plans, imports)
        snapshot.change_counts = self.change_counts
        return snapshot

    def settings(self) -> Settings:
        """Return what a child must start with. This is read when it is first needed."""
        if self._settings is None:
            environment, dll_directories = loader.child_settings(self._preloaded())
            directory, limits = files.identity(os.curdir), child.read_limits()
            self._settings = Settings(environment, dll_directories, limits, directory, _user_ids())
        return self._settings

    def _preloaded(self) -> list[str]:
        return [library.path for library in self.loaded if library.preloaded]

    def library_named(self, path: str) -> LoadedLibrary | None:
        """Return the library that was loaded from a path, whichever file the path holds now."""
        for library in self.libraries:
            if path in (library.loaded_as, library.path):
                return library
        return None

    def library_at(self, path: str) -> LoadedLibrary | None:
        """Return the library that opening a path would give back, if it is loaded already."""
        # The loader goes by the name first, and then by the file.
        identity = files.identity(path)
        return self.library_named(path) or (self._by_identity.get(identity) if identity else None)

    def importer_of(self, path: str) -> str | None:
        """Name the import that loaded the library at a path, if that is known."""
        from ..already_loaded.importers import finished_importer_of

        return finished_importer_of(self.library_at(path))

    def copies_of(self, target: Target) -> list[LoadedLibrary]:
        """List the libraries whose soname or file name answers to a target."""
        copies = []
        for library in self.libraries:
            names = {
                library.key,
                os.path.basename(library.path),
                os.path.basename(library.file),
                *library.served_keys,
            }
            if any(map(target.matches, names)):
                copies.append(library)
        return copies

    def with_dependencies(self, libraries: Iterable[LoadedLibrary]) -> list[LoadedLibrary]:
        """List some libraries and all that they need, each after its dependencies."""

        def dependencies_of(library: LoadedLibrary) -> list[LoadedLibrary]:
            return [self.by_key[key] for key in library.needs if key in self.by_key]

        return dependencies_first(libraries, dependencies_of)

    def cuda_majors(self) -> set[int]:
        """Return the CUDA majors of the catalog's libraries that are loaded."""
        majors = set()
        for library in self.libraries:
            if library.intact and catalog.by_file_name(library.key):
                majors.add(catalog.cuda_of(library.intact))
        return {major for major in majors if major}


class LazySnapshot(HostSnapshot):
    """This process, whose libraries are listed only if something asks for them.

    A mirror that is in step with the host needs only the settings and the counts.
    """

    def __init__(self) -> None:
        self.plans, self.imports = (), None
        self.change_counts = native.change_counts()

    def __getattr__(self, name: str) -> Any:
        vars(self).update(vars(HostSnapshot.take()))
        return object.__getattribute__(self, name)

    def _preloaded(self) -> list[str]:
        if not _preloaded_once:
            _preloaded_once.append(super()._preloaded())
        return _preloaded_once[0]


_preloaded_once: list[list[str]] = []  # LD_PRELOAD's libraries never change


def _user_ids() -> tuple[int, ...]:
    if sys.platform == "win32":
        return ()
    return os.geteuid(), os.getegid(), *os.getgroups()


def _as_loaded(plan: Plan) -> list[LoadedLibrary]:
    return [LoadedLibrary.for_file(binary, plan.is_global) for binary in plan.files]


# Sorts libraries by their dependencies.


TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..base.hints import T


def dependencies_first(roots: Iterable[T], dependencies_of: Callable[[T], list[T]]) -> list[T]:
    """List `roots` and all that they need, each after its dependencies.

    Unlike `graphlib`, this accepts a cycle, and cuts it where the walk closes it.
    """
    ordered: list[T] = []
    seen: set[T] = set()
    # Each item is pushed twice: first to be visited, and then to be listed.
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, is_visited = stack.pop()
        if is_visited:
            ordered.append(item)
        elif item not in seen:
            seen.add(item)
            stack.append((item, True))
            stack += [(dependency, False) for dependency in reversed(dependencies_of(item))]
    return ordered
