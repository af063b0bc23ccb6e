"""Names the loaded library that is to blame for a failure, where the files show which it is."""

from __future__ import annotations

from contextlib import suppress

from .. import catalog
from ..already_loaded import LoadedLibrary
from ..base.causes import BrokenRule, HostOnlySymbol, StepError, UndefinedSymbol, Unusable
from ..base.results import Conflict
from ..system import loader, native, refusals
from ..system.binary import Binary
from .host import HostSnapshot
from .plan import Plan
from .verdict import Verdict


def for_broken_rule(conflict: Conflict, plan: Plan, snapshot: HostSnapshot) -> Verdict:
    """Judge a plan that has a binding which a vendor's rule forbids."""
    dependent_path, provider_path = conflict.paths
    culprit = snapshot.library_named(provider_path)
    if culprit is None:
        return Verdict(plan.candidate, BrokenRule(conflict))
    dependent = next(binary for binary, _ in plan.bindings if binary.path == dependent_path)
    better = _better_copy(dependent, culprit, plan)
    return Verdict(plan.candidate, BrokenRule(conflict, better.path if better else None), culprit)


def for_refusal(error: StepError, path: str, plan: Plan, snapshot: HostSnapshot) -> Verdict:
    """Judge a plan in which the child's loader, or the host's, would not open `path`."""
    cause = refusals.interpret(error, path, plan.bindings, plan.missing)
    if isinstance(cause, UndefinedSymbol):
        return for_undefined_symbol(cause, plan, snapshot)._replace(refusal=error)
    return Verdict(plan.candidate, cause, refusal=error)


def for_undefined_symbol(cause: UndefinedSymbol, plan: Plan, snapshot: HostSnapshot) -> Verdict:
    """Judge a plan that lacks a symbol. An older dependency may have been loaded first."""
    if cause.symbol and not cause.version and native.has_global_symbol(cause.symbol):
        return Verdict(plan.candidate, HostOnlySymbol(cause.symbol))
    for dependent, provider in plan.bindings:
        culprit = snapshot.library_named(provider.path)
        if culprit is None or dependent.path != cause.dependent:
            continue
        better = _better_copy(dependent, culprit, plan)
        if provider.path == cause.provider or _exports(better, cause.symbol):
            better_path = better.path if better else None
            cause = cause._replace(provider=provider.path, better_copy=better_path)
            return Verdict(plan.candidate, cause, culprit)
    return Verdict(plan.candidate, cause)


def _exports(binary: Binary | None, symbol: str | None) -> bool:
    with suppress(Unusable):
        return binary is not None and symbol is not None and not binary.lacking([symbol])
    return False


def _better_copy(dependent: Binary, culprit: LoadedLibrary, plan: Plan) -> Binary | None:
    """Return the file that would serve the dependent, if the culprit were not loaded."""
    name = culprit.soname or culprit.key
    with suppress(Unusable):
        found = plan.finder.choose(name, dependent, loader.resolve(name, [dependent]))
        if found is None or found.identity == culprit.identity:
            return None
        if not any(catalog.binding_conflicts([(dependent, found)])):
            return found
    return None
