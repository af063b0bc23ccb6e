"""The process that a candidate would be loaded into, as a child must reproduce it."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from .. import already_loaded, catalog
from ..already_loaded import LoadedLibrary, importers
from ..base import files
from ..base.modules import is_being_imported
from ..base.record import Record
from ..steps import Step
from ..system import child, loader, native
from .planning.plan import Plan
from .state import state

T = TypeVar("T")
# By a library's path: the package that owns the library, and then its extension module.
Imports = Mapping[str, Sequence[str]]


class Settings(Record):
    """What a child takes over from the host, other than libraries."""

    environment: dict[str, str]
    dll_directories: tuple[str, ...]
    limits: object  # from `child.read_limits`
    stack_size: int | None  # of the thread that will load; see `native.thread_stack_size`
    # A child inherits these two. They decide which files it can open.
    working_directory: files.Identity | None
    user_and_group: tuple[int, ...]


class Host:
    """A process's libraries at one moment. There are three kinds:

    - `Host.this_process()` is the real host. Only that kind can be forked, or committed to.
    - `Host.of(libraries)` has only some libraries, for an experiment.
    - `Host.fresh(...)` is a new Python, in which nothing is replayed.

    The libraries are listed when they are first needed. A warm child that is in sync with the host
    does not need them, so a guarded load costs the same however many libraries there are.

    The files of `plans` count as loaded too: those are earlier members of a set, or earlier loads
    of an import. With `imports`, a child also imports those modules, after the replay.
    """

    def __init__(self, list_libraries: Callable[[], Iterable[LoadedLibrary]]) -> None:
        self.plans: tuple[Plan, ...] = ()
        self.imports: Imports | None = None
        self.is_fresh = False
        self.change_counts: list[int] | None = None  # set for this process
        self.commit_count = state.commit_count  # read before the listing, as the other counts are
        self._list_libraries = list_libraries
        self._loaded: tuple[LoadedLibrary, ...] | None = None
        self._by_key: dict[str, LoadedLibrary] | None = None
        self._settings: Settings | None = None

    @classmethod
    def this_process(cls) -> Host:
        """Describe this process."""
        host = cls(lambda: with_importers(already_loaded.libraries(), state.importers))
        # A load between this and the listing makes the counts look stale, which is safe.
        host.change_counts = native.change_counts()
        return host

    @classmethod
    def of(cls, libraries: Iterable[LoadedLibrary] = (), imports: Imports | None = None) -> Host:
        """Describe a process that has these libraries, and this process's settings."""
        host = cls(lambda: libraries)
        host.imports = imports
        return host

    @classmethod
    def fresh(cls, list_libraries: Callable[[], Iterable[LoadedLibrary]]) -> Host:
        """Describe a new Python. `list_libraries` asks it, and only to explain a failure."""
        host = cls(list_libraries)
        host.is_fresh = True
        return host

    def after(self, *plans: Plan) -> Host:
        """Return the host as it would be once some plans had been carried out."""
        host = self._copy()
        host.plans = (*self.plans, *plans)
        return host

    def started_with(self, variables: Mapping[str, str], dll_directories: Sequence[str]) -> Host:
        """Return the host as it would be with some more variables, and more DLL directories."""
        host, settings = self._copy(), self.settings()
        host._settings = settings._replace(
            environment=settings.environment | dict(variables),
            dll_directories=(*settings.dll_directories, *dll_directories),
        )
        return host

    def as_it_was(self) -> Host:
        """Return this process as it was, for a probe after it has loaded more."""
        host = self._copy()
        host.change_counts = None
        return host

    def _copy(self) -> Host:
        host = copy.copy(self)
        host._list_libraries = lambda: self.loaded  # so that both have one listing
        host._by_key = None
        return host

    def with_imports(self) -> Host:
        """Return the host with the finished imports of this process that own its libraries."""
        host, owned = self._copy(), importers.modules_by_library(self.loaded)
        host.imports = {
            path: names for path, names in owned.items() if not any(map(is_being_imported, names))
        }
        return host

    def module_names(self) -> list[str]:
        """List the modules that the host has already run, as far as that is known."""
        return list(sys.modules) if self.is_this_process else []

    def unfinished_imports(self) -> list[str]:
        """List the packages that own libraries, and that are still being imported."""
        owned = importers.modules_by_library(self.loaded)
        return list(filter(is_being_imported, dict.fromkeys(each[0] for each in owned.values())))

    @property
    def is_this_process(self) -> bool:
        """Whether the host is the running process, with all of its libraries."""
        return self.change_counts is not None

    @property
    def loaded(self) -> tuple[LoadedLibrary, ...]:
        """The libraries that are really loaded, in load order."""
        if self._loaded is None:
            self._loaded = tuple(self._list_libraries())
        return self._loaded

    @property
    def planned(self) -> list[LoadedLibrary]:
        """The libraries that `plans` bring in."""
        return [
            LoadedLibrary.for_file(binary, plan.is_global, plan.module)
            for plan in self.plans
            for binary in plan.files
        ]

    @property
    def planned_steps(self) -> list[Step]:
        """The steps of `plans`."""
        return [step for plan in self.plans for step in plan.steps]

    @property
    def libraries(self) -> list[LoadedLibrary]:
        """The loaded libraries, and then the planned ones."""
        return [*self.loaded, *self.planned]

    @property
    def by_key(self) -> dict[str, LoadedLibrary]:
        """The library that serves each name. The first copy does, whatever a RUNPATH says."""
        if self._by_key is None:
            last_first = reversed(self.libraries)
            self._by_key = {key: each for each in last_first for key in each.provided_names}
        return self._by_key

    def settings(self) -> Settings:
        """Return what a child must start with."""
        if self._settings is None:
            variables, dll_directories = loader.child_settings(self._preloaded())
            self._settings = Settings(
                variables,
                tuple(dll_directories),
                child.read_limits(),
                native.thread_stack_size(),
                files.identity(os.curdir),
                _user_ids(),
            )
        return self._settings

    def _preloaded(self) -> list[str]:
        if self.is_this_process and state.preloaded is not None:
            return state.preloaded
        preloaded = [library.path for library in self.loaded if library.preloaded]
        if self.is_this_process:
            state.preloaded = preloaded
        return preloaded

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
        same_file = (library for library in self.libraries if library.identity == identity)
        return self.library_named(path) or next(same_file, None)

    def importer_of(self, path: str) -> str | None:
        """Name the import that loaded the library at a path, if that is known."""
        return importers.finished_importer_of(self.library_at(path))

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


def note_importer(known: dict[files.Identity, str], added: Iterable[str], importer: str) -> None:
    """Record that an import has loaded the files at some paths."""
    known.update(dict.fromkeys(filter(None, map(files.identity, added)), importer))


def with_importers(
    libraries: Iterable[LoadedLibrary], known: Mapping[files.Identity, str]
) -> list[LoadedLibrary]:
    """Fill in the `importer` of each library whose import is known."""
    return [
        each._replace(importer=known[each.identity]) if each.identity in known else each
        for each in libraries
    ]


def _user_ids() -> tuple[int, ...]:
    if sys.platform == "win32":
        return ()
    return os.geteuid(), os.getegid(), *os.getgroups()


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
