"""The plan: which files to open, in which order, so that a library gets the right dependencies.

A child carries a plan out first. The host then carries out the very same plan.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from .. import catalog
from ..base import files, paths
from ..base.causes import AmbiguousDependency, TooManyDependencies, Unusable
from ..base.record import Record
from ..base.results import Candidate
from ..system import headers, loader
from ..system.binary import BadBinary, Binary, Binding
from .dependencies import DependencyFinder
from .host import HostSnapshot, dependencies_first


class Open(Record):
    """One call of the system loader."""

    path: str
    is_global: bool = False
    deepbind: bool = False
    flags: int | None = None  # set for a call of other code's, whose `path` may be a bare name

    @property
    def step(self) -> tuple[object, ...]:
        """The step that has a child make this call."""
        if self.flags is None:
            return "open", *self.arguments
        return "open_as", os.fsencode(self.path), self.flags

    @property
    def arguments(self) -> tuple[bytes, bool, bool]:
        """The arguments for `native.open_library`."""
        return os.fsencode(self.path), self.is_global, self.deepbind


class Plan(Record):
    """How to load one candidate. Two plans are equal if they mean the same files, unchanged."""

    candidate: Candidate
    opens: tuple[Open, ...] = ()  # the dependencies to preload, and last the candidate
    files: tuple[Binary, ...] = ()  # all that the opens bring in, each after its dependencies
    bindings: tuple[Binding, ...] = ()  # including those made later, while the library runs
    borrowed: tuple[str, ...] = ()  # the paths of the loaded libraries that the plan relies on
    missing: tuple[tuple[Binary, str], ...] = ()  # (dependent, name) where no file was found
    finder: DependencyFinder = DependencyFinder()  # what chose the dependencies

    @property
    def is_global(self) -> bool:
        """Whether the candidate is opened in the global scope."""
        return self.opens[-1].is_global

    def dependencies_before(self, path: str) -> tuple[str, ...]:
        """List the files whose constructors run before those of one file."""
        paths = [binary.path for binary in self.files]
        return tuple(paths[: paths.index(path)]) if path in paths else ()


def read_library(path: str) -> Binary:
    """Read a candidate's header. Raises BadBinary unless the file is a library."""
    binary = headers.read(path)
    if not binary.is_library:
        raise BadBinary(path, "is a program, not a library", "other-format")
    return binary


def make_plan(
    candidate: Candidate, is_global: bool, snapshot: HostSnapshot, finder: DependencyFinder
) -> Plan:
    """Plan a candidate's load. Raises Unusable if a file is bad, or there are too many files."""
    library = read_library(candidate.path)
    graph = DependencyGraph(library, snapshot, finder)
    needed = graph.closure([library], include_late=True)
    preloads = [binary for binary in needed if binary in graph.preloads and binary != library]

    opens = [Open(path, is_global=True) for binary in needed for path in _undeclared(binary)]
    opens += [_open(binary, is_global=False) for binary in preloads]
    opens.append(_open(library, is_global))

    files = graph.closure([*preloads, library], include_late=False)
    missing = [(dependent, name) for dependent, name in graph.missing if dependent in files]
    return Plan(
        candidate,
        tuple(opens),
        tuple(files),
        tuple(graph.bindings),
        tuple(graph.borrowed),
        tuple(missing),
        finder,
    )


def with_dependencies(plan: Plan, snapshot: HostSnapshot, finder: DependencyFinder) -> Plan:
    """Add the files and bindings to a plan that only has its opens. Raises as `make_plan` does."""
    return make_plan(plan.candidate, plan.is_global, snapshot, finder)._replace(opens=plan.opens)


def plan_for_loaded(candidate: Candidate, is_global: bool) -> Plan:
    """Plan the reuse of a loaded library. Only its scope can change."""
    return Plan(candidate, (Open(candidate.path, is_global),), borrowed=(candidate.path,))


def _open(binary: Binary, is_global: bool) -> Open:
    if loader.expand_tokens(binary.path, origin="") != binary.path:
        detail = "has $LIB, $PLATFORM or $ORIGIN in its path, which the loader would replace"
        raise BadBinary(binary.path, detail, "unnameable")
    entry = catalog.entry_of(binary)
    return Open(binary.path, is_global, deepbind=entry is not None and entry.deepbind)


def _undeclared(binary: Binary) -> list[str]:
    """List the system libraries that a file uses without declaring them."""
    entry = catalog.entry_of(binary)
    if entry is None:
        return []
    return [path for path in map(loader.resolve, entry.undeclared) if path]


# The files that a library needs, and which of them the system loader must be handed.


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
            provider = headers.read(loader_choice)  # spelled as the loader will spell it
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
