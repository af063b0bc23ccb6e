"""The plan: which files to open, in which order, so that a library gets the right dependencies.

A child carries a plan out first. The host then carries out the very same plan.
"""

from __future__ import annotations

import os

from .. import catalog
from .._util.record import Record
from ..binary import BadBinary, Binary, Binding
from ..results import Candidate
from ..system import loader
from .dependencies import DependencyFinder
from .graph import DependencyGraph
from .snapshot import HostSnapshot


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
    binary = loader.read(path)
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
