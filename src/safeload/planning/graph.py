"""The files that a library needs, and which of them the system loader must be handed."""

from __future__ import annotations

import os
from collections.abc import Iterable

from .._util import files, paths
from .._util.record import Record
from ..binary import Binary, Binding
from ..causes import AmbiguousDependency, TooManyDependencies, Unusable
from ..system import loader
from .dependencies import DependencyFinder
from .order import dependencies_first
from .snapshot import HostSnapshot

MAX_DEPTH = 64  # real chains of dependencies are about ten deep
MAX_FILES = 2048

Chain = tuple[Binary, ...]  # a file, then its dependent, and so on up to the library


class _Edge(Record):
    name: str
    provider: Binary
    is_late: bool  # the dependent opens this name while it runs


class DependencyGraph:
    """Follows a library's dependencies breadth first, as the system loader does.

    `preloads` are the files that must be opened by path, because the loader would miss them or
    take another copy. The other attributes become the fields of the same name in a `Plan`.
    """

    def __init__(self, library: Binary, snapshot: HostSnapshot, finder: DependencyFinder) -> None:
        self.preloads: set[Binary] = set()
        self.bindings: list[Binding] = []
        self.borrowed: dict[str, None] = {}  # an ordered set
        self.missing: list[tuple[Binary, str]] = []
        self._snapshot = snapshot
        self._finder = finder
        self._edges: dict[Binary, list[_Edge]] = {}
        self._providers = {loader.name_key(library.soname or library.path): library}

        self._queue: list[Chain] = [(library,)]
        for chain in self._queue:  # each visit may add to the queue
            if len(chain) > MAX_DEPTH or len(self._queue) > MAX_FILES:
                raise Unusable(TooManyDependencies(MAX_DEPTH, MAX_FILES))
            self._visit(chain)
        self._preload_what_preloads_would_miss()

    def closure(self, roots: Iterable[Binary], include_late: bool) -> list[Binary]:
        """List `roots` and what they need, each after its dependencies."""

        def providers_of(dependent: Binary) -> list[Binary]:
            edges = self._edges[dependent]
            return [edge.provider for edge in edges if include_late or not edge.is_late]

        return dependencies_first(roots, providers_of)

    def _visit(self, chain: Chain) -> None:
        dependent = chain[0]
        if dependent in self._edges:
            return
        self._edges[dependent] = []
        late_names = self._finder.late_names(dependent, self._snapshot.by_key)
        for name in dict.fromkeys([*dependent.needed, *late_names]):
            self._bind(name, chain, is_late=name not in dependent.needed)

    def _bind(self, name: str, chain: Chain, is_late: bool) -> None:
        dependent, key = chain[0], loader.name_key(name)
        loaded = self._snapshot.by_key.get(key)
        if loaded:
            self.borrowed[loaded.path] = None
            if loaded.intact:
                self.bindings.append((dependent, loaded.intact))
            return
        if loader.is_virtual(name):
            return
        provider = self._providers.get(key) or self._add_provider(name, chain, is_late)
        if provider:
            self._edges[dependent].append(_Edge(name, provider, is_late))
            self.bindings.append((dependent, provider))
        elif not is_late:
            self.missing.append((dependent, name))

    def _add_provider(self, name: str, chain: Chain, is_late: bool) -> Binary | None:
        loader_choice = loader.resolve(name, chain, is_late)
        provider = self._finder.choose(name, chain[0], loader_choice)
        if provider is None:
            return None
        if loader_choice and provider.identity == files.identity(loader_choice):
            provider = loader.read(loader_choice)  # spelled as the loader will spell it
            if self._finder.preloads_all or self._host_may_overlook(loader_choice, chain[0]):
                self._preload_or_reject(provider, name, chain, is_late)
        else:
            self.preloads.add(provider)
        self._queue.append((provider, *chain))
        self._providers[loader.name_key(name)] = provider
        return provider

    def _preload_or_reject(self, provider: Binary, name: str, chain: Chain, is_late: bool) -> None:
        """Keep the host's loader from taking another file than the child's, for one name."""
        if self._finder.may_preload(provider.path) and provider.soname == name:
            self.preloads.add(provider)
            return
        # The name is left to the loader. With no other copy, the host's can only refuse the load.
        for other in loader.resolve_all(name, chain, is_late):
            if files.identity(other) != provider.identity:
                raise Unusable(AmbiguousDependency(provider.path, other))

    def _host_may_overlook(self, path: str, dependent: Binary) -> bool:
        """Say whether the host's loader might skip a file that a child's loader would take."""
        folder = os.path.dirname(path)
        if not loader.may_be_overlooked(folder):
            return False
        if folder != os.path.dirname(dependent.path):
            return True
        # The loader can have met a new library's own folder only through another search path.
        searched = loader.library_path()
        for library in self._snapshot.loaded:
            if library.binary:
                searched += loader.own_folders(library.binary)
        return folder in map(paths.absolute, loader.with_variants(filter(None, searched)))

    def _preload_what_preloads_would_miss(self) -> None:
        """A preloaded file inherits no RPATH, so preload any dependency it can no longer find."""
        for dependent in self.closure(self.preloads, include_late=True):
            for edge in self._edges[dependent]:
                found = loader.resolve(edge.name, [dependent], edge.is_late)
                if found is None or files.identity(found) != edge.provider.identity:
                    self.preloads.add(edge.provider)
