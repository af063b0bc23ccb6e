"""Decides which files to open, and in which order, so that a library gets the right dependencies.

No library's code runs here. Everything comes from the files' headers and a model of the loader.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from ... import catalog
from ...base import files, paths
from ...base.causes import AmbiguousDependency, BadFile, TooManyDependencies, Unusable
from ...base.record import Record
from ...base.results import Candidate
from ...steps.opening import Open
from ...system import headers, loader
from ...system.binary import BadBinary, Binary, Binding
from ..host import Host, dependencies_first
from .dependencies import DependencyFinder
from .plan import Plan

MAX_DEPTH = 64  # real chains of dependencies are about ten deep
MAX_FILES = 2048

Chain = tuple[Binary, ...]  # a file, then its dependent, and so on up to the library


def make_plan(candidate: Candidate, is_global: bool, host: Host, finder: DependencyFinder) -> Plan:
    """Plan a candidate's load. Raises Unusable if a file is bad, or there are too many files."""
    library = read_library(candidate.path)
    graph = DependencyGraph(library, host, finder)
    needed = graph.closure([library], include_late=True)
    preloads = [binary for binary in needed if binary in graph.preloads and binary != library]

    opens = [Open.for_path(path, is_global=True) for each in needed for path in _undeclared(each)]
    opens += [_open(binary, is_global=False) for binary in preloads]
    opens.append(_open(library, is_global))

    opened = graph.closure([*preloads, library], include_late=False)
    return Plan(
        candidate,
        tuple(opens),
        files=tuple(opened),
        bindings=tuple(graph.bindings),
        missing=tuple([pair for pair in graph.missing if pair[0] in opened]),
        finder=finder,
    )


def with_files(plan: Plan, host: Host) -> Plan:
    """Fill in the files and bindings of a foreign plan. Raises as `make_plan` does."""
    full = make_plan(plan.candidate, plan.is_global, host, plan.finder)
    return plan._replace(files=full.files, bindings=full.bindings, missing=full.missing)


def plan_again(plan: Plan, host: Host) -> Plan:
    """Plan for another host, which may need other preloads. Raises as `make_plan` does."""
    if plan.is_foreign or not plan.opens:
        return plan
    finder = plan.finder._replace(avoided=frozenset(), in_any_package=True)
    new_plan = make_plan(plan.candidate, plan.is_global, host, finder)
    return new_plan._replace(checks=plan.checks, setups=plan.setups)


def files_of(plan: Plan, host: Host) -> tuple[Binary, ...]:
    """List the files that any plan would bring in, as far as their headers can be read."""
    if plan.is_foreign and not plan.files and os.path.isabs(plan.candidate.path):
        with suppress(Unusable):
            return with_files(plan, host).files
    return plan.files


def read_library(path: str) -> Binary:
    """Read a candidate's header. Raises BadBinary unless the file is a library."""
    binary = headers.read(path)
    if not binary.is_library:
        raise BadBinary(path, "is a program, not a library", "other-format")
    return binary


def damage_among(library_paths: Iterable[str]) -> BadFile | None:
    """Find a damaged file. One that is truncated may load, and crash at a later call."""
    for path in library_paths:
        try:
            headers.read(paths.absolute(path))
        except BadBinary as error:
            if error.cause.defect == "damaged":
                return error.cause
    return None


def ambiguity_of(plan: Plan, added: Iterable[str], host: Host) -> AmbiguousDependency | None:
    """Find out whether the host's loader might take other files than the child's has taken.

    That needs a folder which is newer than the host; see `loader.may_be_cached_as_absent`. `added`
    are the files that a foreign plan has brought into the child.
    """
    path = plan.candidate.path
    is_searched = plan.candidate.found_via != "path" and os.path.isabs(path)
    if is_searched and loader.may_be_cached_as_absent(os.path.dirname(path)):
        for other in loader.resolve_all(plan.opens[-1].path):
            if files.identity(other) != files.identity(path):
                return AmbiguousDependency(path, other)

    _, *dependencies = added or [path]
    if any(map(loader.may_be_cached_as_absent, set(map(os.path.dirname, dependencies)))):
        try:
            with_files(plan, host)
        except Unusable as error:  # any other fault of the files has not stopped the child
            if isinstance(error.cause, AmbiguousDependency):
                return error.cause
    return None


def _open(binary: Binary, is_global: bool) -> Open:
    if loader.expand_tokens(binary.path, origin="") != binary.path:
        detail = "has $LIB, $PLATFORM or $ORIGIN in its path, which the loader would replace"
        raise BadBinary(binary.path, detail, "unnameable")
    entry = catalog.entry_of(binary)
    return Open.for_path(binary.path, is_global, deepbind=entry is not None and entry.deepbind)


def _undeclared(binary: Binary) -> list[str]:
    """List the system libraries that a file uses without declaring them."""
    entry = catalog.entry_of(binary)
    if entry is None:
        return []
    return [path for path in map(loader.resolve, entry.undeclared) if path]


class _Edge(Record):
    name: str
    provider: Binary
    is_late: bool  # the dependent opens this name while it runs


class DependencyGraph:
    """Follows a library's dependencies breadth first, as the system loader does.

    Each needed name is served by a library of the host's, by a file that the walk has already
    chosen, or else by the finder's choice. That choice is compared with the file that the loader
    would take by itself.

    `preloads` are the files that must be opened by path, because the loader would miss them or
    take another copy. The other attributes become the fields of the same name in a `Plan`.
    """

    def __init__(self, library: Binary, host: Host, finder: DependencyFinder) -> None:
        self.preloads: set[Binary] = set()
        self.bindings: list[Binding] = []
        self.missing: list[tuple[Binary, str]] = []
        self._host = host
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
        late_names = self._finder.late_names(dependent, self._host.by_key)
        for name in dict.fromkeys([*dependent.needed, *late_names]):
            self._bind(name, chain, is_late=name not in dependent.needed)

    def _bind(self, name: str, chain: Chain, is_late: bool) -> None:
        dependent, key = chain[0], loader.name_key(name)
        loaded = self._host.by_key.get(key)
        if loaded:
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
        # Any other host exists only as a child, whose loader is new.
        if not (self._host.is_this_process and loader.may_be_cached_as_absent(folder)):
            return False
        if folder != os.path.dirname(dependent.path):
            return True
        # The loader can have met a new library's own folder only through another search path.
        searched = loader.library_path()
        for library in self._host.loaded:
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
