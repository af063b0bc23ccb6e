"""The plan: which files to open, in which order, so that a library gets the right dependencies."""

from __future__ import annotations

import os

from .. import catalog
from .._util import files as files_
from .._util import paths
from .._util.record import Record
from ..binary import BadBinary
from ..system import loader
from .order import needs_first

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..binary import Binary
    from .dependencies import Dependencies
    from .scene import Scene

    Open = tuple[bytes, bool, bool]  # the arguments of `native.open_library`

MAX_DEPTH = 64  # real chains of dependencies are about ten deep
MAX_FILES = 2048


class Plan(Record):
    """Two plans are equal if they mean the same files, unchanged."""

    opens: tuple[Open, ...]  # the library itself is last
    files: tuple[Binary, ...] = ()  # all that those bring in, each after its dependencies
    bindings: tuple[tuple[Binary, Binary], ...] = ()  # (user, provider), late ones included
    borrowed: tuple[str, ...] = ()  # the keys of the loaded libraries that it relies on
    missing: tuple[tuple[Binary, str], ...] = ()  # (user, name)
    avoided: frozenset[str] = frozenset()  # the files that it was told to do without

    @property
    def is_global(self) -> bool:
        return self.opens[-1][1]


class _Edge(Record):
    name: str
    provider: Binary
    is_late: bool


def make_plan(library: Binary, is_global: bool, scene: Scene, dependencies: Dependencies) -> Plan:
    """Raises BadBinary if a dependency is damaged, or there are absurdly many."""
    graph = _Graph(library, scene, dependencies)
    ordered = graph.reach([library], follow_late=True)
    by_hand = [binary for binary in ordered if binary in graph.by_hand and binary != library]
    opens = [
        (os.fsencode(path), True, False)
        for binary in ordered
        for name in _facts(binary).undeclared
        if (path := loader.resolve(name))
    ]
    for binary in [*by_hand, library]:
        scope = is_global and binary == library
        opens.append((os.fsencode(binary.path), scope, _facts(binary).deepbind))
    files = graph.reach([*by_hand, library], follow_late=False)
    return Plan(
        tuple(opens),
        tuple(files),
        tuple(graph.bindings),
        tuple(graph.borrowed),
        tuple([pair for pair in graph.missing if pair[0] in files]),
        dependencies.banned,
    )


_NO_FACTS = catalog.Entry("")


def _facts(binary: Binary) -> catalog.Entry:
    return catalog.entry_of(binary) or _NO_FACTS


class _Graph:
    """The files that a library needs. Those in `by_hand` the loader would miss, or get wrong."""

    def __init__(self, library: Binary, scene: Scene, dependencies: Dependencies) -> None:
        self.edges: dict[Binary, list[_Edge]] = {}
        self.by_hand: set[Binary] = set()
        self.bindings: list[tuple[Binary, Binary]] = []
        self.borrowed: dict[str, None] = {}
        self.missing: list[tuple[Binary, str]] = []
        self._scene, self._dependencies = scene, dependencies
        self._chosen = {loader.name_key(library.soname or library.path): library}
        # Breadth first, as the loader goes. Each item is a file, then those that brought it in.
        self._queue: list[tuple[Binary, ...]] = [(library,)]
        for users in self._queue:
            if len(users) > MAX_DEPTH or len(self._queue) > MAX_FILES:
                limits = f"{MAX_DEPTH} levels or {MAX_FILES:,} files"
                raise BadBinary(f"has dependencies past the limit of {limits}", "load-error")
            self._visit(users)
        self._cut_loose()

    def _visit(self, users: tuple[Binary, ...]) -> None:
        user = users[0]
        if user in self.edges:
            return
        self.edges[user] = []
        late = self._dependencies.late_names(user, list(self._scene.by_key))
        for name in dict.fromkeys([*user.needed, *late]):
            key, is_late = loader.name_key(name), name not in user.needed
            if resident := self._scene.by_key.get(key):
                self.borrowed[key] = None
                self.bindings += [(user, resident.intact)] if resident.intact else []
            elif loader.is_virtual(name):
                continue
            elif provider := self._chosen.get(key) or self._choose(name, users, is_late):
                self.edges[user].append(_Edge(name, provider, is_late))
                self.bindings.append((user, provider))
            elif not is_late:
                self.missing.append((user, name))

    def _choose(self, name: str, users: tuple[Binary, ...], is_late: bool) -> Binary | None:
        natural = loader.resolve(name, users, is_late)
        provider = self._dependencies.choose(name, users[0], natural)
        if provider is None:
            return None
        if natural and provider.identity == files_.identity(natural):
            provider = loader.read(natural)  # as the loader will spell it
            if natural not in self._dependencies.banned and self._is_in_doubt(natural, users[0]):
                self.by_hand.add(provider)
        else:
            self.by_hand.add(provider)
        self._queue.append((provider, *users))
        self._chosen[loader.name_key(name)] = provider
        return provider

    def _is_in_doubt(self, path: str, user: Binary) -> bool:
        """Whether the host's loader might pass over a file that the child's would take."""
        folder = os.path.dirname(path)
        if not loader.may_be_overlooked(folder):
            return False
        if folder != os.path.dirname(user.path):
            return True
        # The loader can have met a new library's own folder only through another's search path.
        named = [f for r in self._scene.host if r.binary for f in loader.own_folders(r.binary)]
        return folder in map(paths.absolute, filter(None, [*named, *loader.library_path()]))

    def _cut_loose(self) -> None:
        """A file opened by hand has no dependent's RPATH or earlier siblings to lean on."""
        for user in self.reach(self.by_hand, follow_late=True):
            for edge in self.edges[user]:
                found = loader.resolve(edge.name, [user], edge.is_late)
                if not found or files_.identity(found) != edge.provider.identity:
                    self.by_hand.add(edge.provider)

    def reach(self, roots: Iterable[Binary], follow_late: bool) -> list[Binary]:
        """`roots` and what they need, each after its dependencies."""
        return needs_first(
            roots,
            lambda user: [e.provider for e in self.edges[user] if follow_late or not e.is_late],
        )
