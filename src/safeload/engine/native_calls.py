"""Judges a load that other code makes. Nothing is searched for, and nothing is preloaded.

A healthy load costs the same however many libraries the host has: the plan is the bare call.
The dependencies are worked out only if something is in doubt.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from ..base import files, paths
from ..base.causes import (
    AmbiguousDependency,
    BadFile,
    ChildDeath,
    MissingDependency,
    StartupException,
    Unusable,
)
from ..base.errors import ProbeUnavailableError
from ..base.results import Candidate
from ..steps.hooks import Call
from ..system import headers, loader, native
from ..system.binary import BadBinary
from .dependencies import LoaderChoice
from .exits import check_exit
from .host import HostSnapshot
from .mirror import Mirror
from .plan import Open, Plan, with_dependencies
from .probe import probe
from .verdict import Verdict

_OWN_DESCRIPTORS = ("/proc/self/fd/", "/dev/fd/")


def judge(call: Call, mirror: Mirror, snapshot: HostSnapshot, timeout: float) -> Verdict:
    """Make a call in a mirror of the snapshot.

    The child is kept only if the host may make the call too.
    """
    plan = plan_for(call)
    candidate = plan.candidate
    # Where a bare name leads is only a guess, until a child has opened it.
    damage = damage_among([candidate.path]) if candidate.found_via == "path" else None
    if damage:
        return Verdict(candidate, damage)

    verdict = probe(mirror, snapshot, plan, [], timeout)
    if verdict.passed:
        return _complete_pass(verdict, plan, mirror, snapshot, timeout)
    if verdict.is_unproven:
        return verdict
    # The failure stands even if its diagnosis cannot be finished, as after a `setuid`.
    with suppress(ImportError, OSError, ProbeUnavailableError):
        verdict, plan = diagnose(verdict, plan, snapshot, LoaderChoice())
        if isinstance(verdict.cause, ChildDeath | StartupException):
            verdict = find_culprit(verdict, call, snapshot, timeout)
    return verdict


def is_dangerous(verdict: Verdict) -> bool:
    """Say whether a failed call could harm the host. Any other failure is a plain refusal."""
    if isinstance(verdict.symptom, BadFile):
        return verdict.symptom.defect == "damaged"
    return isinstance(verdict.symptom, ChildDeath | StartupException)


def damage_among(library_paths: Iterable[str]) -> BadFile | None:
    """Find a damaged file. One that is truncated may load, and crash at a later call."""
    for path in library_paths:
        try:
            headers.read(paths.absolute(path))
        except BadBinary as error:
            if error.cause.defect == "damaged":
                return error.cause
    return None


def plan_for(call: Call) -> Plan:
    """Return the plan that only repeats a call."""
    name = call.name
    if name.startswith(_OWN_DESCRIPTORS):  # as for a file from memfd_create
        name = f"/proc/{os.getpid()}/fd/{name.partition('/fd/')[2]}"
    if os.path.dirname(name):
        candidate = Candidate(paths.absolute(loader.expand_tokens(name)), "path")
    else:
        candidate = Candidate(loader.resolve_bare_name(name) or name, "system")
    return Plan(candidate, (Open(name, native.has_global_flag(call.flags), flags=call.flags),))


def diagnose(
    verdict: Verdict, plan: Plan, snapshot: HostSnapshot, finder: LoaderChoice
) -> tuple[Verdict, Plan]:
    """Look at the files for a closer cause of a failed call. Return the full plan with it."""
    from . import blame

    path, refusal = plan.candidate.path, verdict.refusal
    if refusal and not (os.path.isabs(path) and os.path.lexists(path)):
        return verdict._replace(cause=MissingDependency(None, path, True)), plan
    try:
        plan = with_dependencies(plan, snapshot, finder)
    except Unusable as error:
        closer = verdict._replace(cause=error.cause)
        return closer if is_dangerous(closer) or not is_dangerous(verdict) else verdict, plan

    if refusal:
        verdict = blame.for_refusal(refusal, path, plan, snapshot)._replace(output=verdict.output)
    cause = verdict.cause
    if isinstance(cause, MissingDependency):
        cause = cause._replace(is_loaders_search=True)
    elif isinstance(cause, ChildDeath):
        cause = cause._replace(file=path)
        verdict = verdict._replace(suspects=plan.dependencies_before(path))
    return verdict._replace(cause=cause), plan


def find_culprit(verdict: Verdict, call: Call, snapshot: HostSnapshot, timeout: float) -> Verdict:
    """Add to a crash the library of the snapshot that causes it, if there is one."""
    from .culprit import CulpritSearch

    plan = plan_for(call)
    search = CulpritSearch(snapshot, timeout, base=_out_of_reach(plan), module=call.importer)
    return search.run(verdict, partial(_try_again, plan))


def _try_again(plan: Plan, mirror: Mirror, snapshot: HostSnapshot, timeout: float) -> Verdict:
    return probe(mirror, snapshot, plan, [], timeout)


def _out_of_reach(plan: Plan) -> list[str]:
    """Name the dependencies that the loader finds only because they are loaded already."""
    try:
        alone = with_dependencies(plan, HostSnapshot([]), LoaderChoice())
    except Unusable:
        return []
    return [loader.name_key(name) for _, name in alone.missing]


def _complete_pass(
    verdict: Verdict, plan: Plan, mirror: Mirror, snapshot: HostSnapshot, timeout: float
) -> Verdict:
    added = [paths.absolute(path) for path in verdict.added]
    doubt = damage_among(added) or _ambiguity(plan)
    if doubt:
        return Verdict(plan.candidate, doubt)
    has_new_folder = any(map(loader.may_be_overlooked, set(map(os.path.dirname, added[1:]))))
    if mirror.keeps_child and not has_new_folder:
        return verdict

    try:
        plan = with_dependencies(plan, snapshot, LoaderChoice())
    except Unusable as error:  # the child has loaded the files, whatever the reader makes of them
        if isinstance(error.cause, AmbiguousDependency):
            return Verdict(plan.candidate, error.cause)
    verdict = verdict._replace(plan=plan)
    if not mirror.keeps_child:
        return check_exit(verdict, mirror, snapshot, timeout)
    return verdict


def _ambiguity(plan: Plan) -> AmbiguousDependency | None:
    """Find out whether the host's loader might take another file for a bare name."""
    path = plan.candidate.path
    if plan.candidate.found_via == "path" or not os.path.isabs(path):
        return None
    if not loader.may_be_overlooked(os.path.dirname(path)):
        return None
    for other in loader.resolve_all(plan.opens[-1].path):
        if files.identity(other) != files.identity(path):
            return AmbiguousDependency(path, other)
    return None
