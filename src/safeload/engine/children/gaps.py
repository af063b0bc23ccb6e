"""The ways in which a child can differ from its host, and which loads those affect.

`Gaps` is worked out once for each replay. Its questions cost the same however many libraries the
host has, so one deleted library does not slow every later load.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from ...already_loaded import LoadedLibrary
from ...base.causes import Unusable
from ...system import loader
from ...system.binary import Binary
from ..host import Host


class Gaps:
    """What a replay could not reproduce.

    `left_out` are the host's libraries that the child lacks. `missing_aliases` are the names that
    only the host's libraries serve. `denied` are the libraries that the child has, but whose
    constructors were denied a call.
    """

    def __init__(
        self,
        host: Host | None = None,
        left_out: Sequence[LoadedLibrary] = (),
        missing_aliases: Collection[str] = (),
        denied: Sequence[LoadedLibrary] = (),
    ) -> None:
        host = host or Host.of()
        self.left_out = left_out
        # A load could bring one of these into the child, and so run its constructor again.
        self.loadable = [library for library in left_out if library.binary]

        self._lacking_by_path = {library.path: library for library in left_out}
        self._lacking_by_name = {
            name: library
            for name, library in host.by_key.items()
            if name in missing_aliases or library.path in self._lacking_by_path
        }

        # A constructor that was denied a call, or has not run, leaves its library in another state
        # than the host's. The libraries that it would have called may be in another state too.
        self._altered = [*self.loadable, *denied]
        needed = {name for library in self._altered for name in library.needs}
        called = [host.by_key[name] for name in needed if name in host.by_key]
        called = [library for library in called if not loader.is_runtime(library.key)]
        self._altered_names = _names_that_lead_to([*self._altered, *called], host)

        # The runtimes stay compatible across an upgrade, and nearly every library binds to them.
        self._replaced = [
            library
            for library in host.loaded
            if library.deleted and library.binary and not loader.is_runtime(library.key)
        ]
        self._replaced_names = _names_that_lead_to(self._replaced, host)

    @property
    def has_any(self) -> bool:
        """Whether the child differs at all."""
        return bool(self.left_out or self._lacking_by_name or self._replaced)

    def lacking_for(self, path: str, files: Sequence[Binary]) -> LoadedLibrary | None:
        """Find a library that the child lacks, and that a candidate is or its files need."""
        by_path = map(self._lacking_by_path.get, [path, *[binary.path for binary in files]])
        by_name = map(self._lacking_by_name.get, needed_by(files))
        return next(filter(None, [*by_path, *by_name]), None)

    @property
    def has_altered(self) -> bool:
        """Whether a constructor of the host's has been left out, or denied a call."""
        return bool(self._altered)

    def may_affect(self, files: Sequence[Binary]) -> bool:
        """Say whether files may use a library that was left out or denied a call."""
        if any(library.preloaded for library in self._altered):
            return True  # in the host, that library may stand in for any function
        names = [*needed_by(files), *[loader.name_key(binary.name) for binary in files]]
        if not self._altered_names.isdisjoint(names):
            return True
        # A global definition also takes the place of a file's own.
        own_symbols = (symbol for binary in files for symbol in binary.exports())
        return _is_any_global(chain(_imported_by(files), own_symbols), self._altered)

    def add_affected(self, files: Sequence[Binary]) -> None:
        """Note that later loads may reach an altered library through some new files."""
        self._altered_names.update(loader.name_key(binary.name) for binary in files)

    def has_replaced_dependency(self, files: Sequence[Binary]) -> bool:
        """Say whether files bind to a library that has been replaced on disk."""
        if not self._replaced_names.isdisjoint(needed_by(files)):
            return True
        return _is_any_global(_imported_by(files), self._replaced)


def needed_by(files: Iterable[Binary]) -> list[str]:
    """List the keys of the libraries that some files need."""
    return [loader.name_key(name) for binary in files for name in binary.needed]


def _names_that_lead_to(libraries: Sequence[LoadedLibrary], host: Host) -> set[str]:
    """Return the names of some libraries, and of all that need those directly or not."""
    names = {name for library in libraries for name in library.provided_names}
    if names:
        for library in host.with_dependencies(host.loaded):  # dependencies come first
            if not names.isdisjoint(library.needs):
                names.update(library.provided_names)
    return names


def _imported_by(files: Iterable[Binary]) -> Iterator[str]:
    return (symbol for binary in files for _, symbol in binary.imports())


def _is_any_global(symbols: Iterable[str], libraries: Sequence[LoadedLibrary]) -> bool:
    """Say whether one of some libraries is global, and defines any of the symbols."""
    providers = [library.binary for library in libraries if library.is_global and library.binary]
    if not providers:
        return False
    with suppress(Unusable):  # a symbol table may be damaged in a file that loads
        wanted = set(symbols)
        return any(not wanted.isdisjoint(provider.exports()) for provider in providers)
    return True
