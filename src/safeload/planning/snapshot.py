"""The host as it was at one moment, which is what a candidate would be loaded into."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from .. import already_loaded, catalog
from .._util import files
from .._util.record import Record
from ..already_loaded import LoadedLibrary
from ..search.target import Target
from ..system import loader
from .order import dependencies_first

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .plan import Plan


class Settings(Record):
    """What a child takes over from the host, other than libraries."""

    environment: dict[str, str]
    arguments: list[str]  # for `native.become_child`
    # A child inherits these two. They decide which files it can open.
    working_directory: files.Identity | None
    user_and_group: tuple[int, ...]


class HostSnapshot:
    """The host's libraries and settings.

    In a `load_all`, the files of the earlier members' `plans` count as loaded too.
    """

    def __init__(self, loaded: Iterable[LoadedLibrary], plans: Sequence[Plan] = ()) -> None:
        self.loaded = tuple(loaded)
        self.plans = tuple(plans)
        self.planned = [library for plan in plans for library in _as_loaded(plan)]
        self.libraries = [*self.loaded, *self.planned]
        # The first copy of a soname serves every later dependent, whatever their RUNPATH says.
        self.by_key = {
            key: library for library in reversed(self.libraries) for key in library.served_keys
        }
        self._by_identity = {library.identity: library for library in self.libraries}
        self._settings: Settings | None = None

    @classmethod
    def take(cls) -> HostSnapshot:
        """Look at this process now."""
        return cls(already_loaded.libraries())

    def after(self, plan: Plan) -> HostSnapshot:
        """Return the snapshot as it would be once a plan had been carried out."""
        return HostSnapshot(self.loaded, (*self.plans, plan))

    def settings(self) -> Settings:
        """Return what a child must start with. This is read when it is first needed."""
        if self._settings is None:
            preloaded = [library.path for library in self.loaded if library.preloaded]
            environment, arguments = loader.child_settings(preloaded)
            ids = tuple(
                [getattr(os, name)() for name in ("geteuid", "getegid") if hasattr(os, name)]
            )
            self._settings = Settings(environment, arguments, files.identity(os.curdir), ids)
        return self._settings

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


def _as_loaded(plan: Plan) -> list[LoadedLibrary]:
    return [
        LoadedLibrary(
            path=binary.path,
            file=binary.path,
            loaded_as=binary.path,
            identity=binary.identity,
            soname=binary.soname,
            binary=binary,
            is_global=plan.is_global,
        )
        for binary in plan.files
    ]
