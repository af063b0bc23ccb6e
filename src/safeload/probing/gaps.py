"""The ways in which a child can differ from its host, and what those mean for a verdict."""

from __future__ import annotations

from collections.abc import Sequence

from .._util.record import Record
from ..already_loaded import LoadedLibrary
from ..causes import UnreplayableLibrary
from ..planning.plan import Plan
from ..planning.snapshot import HostSnapshot
from ..system import loader
from .verdict import Verdict


class Gaps(Record):
    """What a replay could not reproduce."""

    unreplayed: Sequence[LoadedLibrary] = ()  # the host's libraries that the child lacks
    missing_aliases: Sequence[str] = ()  # the names that only the host's libraries serve
    has_replaced: bool = False  # one of the host's libraries has been replaced on disk

    @property
    def has_any(self) -> bool:
        """Whether the child differs at all."""
        return bool(self.unreplayed or self.missing_aliases or self.has_replaced)


def weigh_gaps(verdict: Verdict, plan: Plan, snapshot: HostSnapshot, gaps: Gaps) -> Verdict:
    """Correct a verdict on a plan that relies on something in which the child differed."""
    if not gaps.has_any:
        return verdict
    lacking = _what_the_child_lacked(plan, snapshot, gaps)
    if lacking:  # then the child's result says nothing about the host
        return Verdict(plan.candidate, UnreplayableLibrary(), lacking)
    if verdict.passed and plan.files and _binds_to_replaced_library(plan, snapshot):
        return verdict._replace(hazards=(*verdict.hazards, "replaced-dependency"))
    return verdict


def _what_the_child_lacked(plan: Plan, snapshot: HostSnapshot, gaps: Gaps) -> LoadedLibrary | None:
    """Find a library that the plan relies on, and that the child did not have by that name."""
    for library in gaps.unreplayed:
        if library.path in plan.borrowed:
            return library
    for binary in plan.files:
        for name in binary.needed:
            if name in gaps.missing_aliases:
                return snapshot.by_key.get(name)
    return None


def _binds_to_replaced_library(plan: Plan, snapshot: HostSnapshot) -> bool:
    # The runtimes stay compatible across an upgrade, and nearly every library binds to them.
    replaced = [
        each for each in snapshot.loaded if each.deleted and not loader.is_runtime(each.key)
    ]
    if not replaced:
        return False
    borrowed = [library for library in snapshot.libraries if library.path in plan.borrowed]
    if any(library in replaced for library in snapshot.with_dependencies(borrowed)):
        return True
    # A global library also serves those that do not name it.
    providers = [library.binary for library in replaced if library.is_global and library.binary]
    if not providers:
        return False
    symbols = {symbol for binary in plan.files for _, symbol in binary.imports()}
    return any(not symbols.isdisjoint(provider.exports()) for provider in providers)
