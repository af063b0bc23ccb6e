"""`try_plan`: decides where a plan is tried, and whose verdict counts.

A spawned child that mirrors the host always goes first. That child lacks what the host has called
since it loaded its libraries, what confinement has denied those, and any library that could not be
replayed. Where that may have decided the result, a second opinion has the last word.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from ..base.causes import CheckFailed, ChildDeath, ImportRaised, UnreplayableLibrary
from ..base.errors import ProbeUnavailableError
from ..base.record import Record
from ..steps import REIMPORT_VARIABLE
from ..steps.importing import ReplayImport
from ..system import FREE, WATCHED, headers, loader
from ..system.binary import Binary
from . import outcomes, planner
from .gaps import needed_by
from .host import Host
from .mirror import Mirror
from .plan import Plan
from .verdict import Verdict

# A fork lacks the host's threads, and a sound library may wait for one of those for ever. This
# limits the wait when the spawned child has given, or can give, a verdict that is probably right.
_BRIEF_FORK_SECONDS = 3


class Context(Record):
    """What a plan is tried against: a host, the mirror that runs the child, and a timeout."""

    host: Host
    mirror: Mirror
    timeout: float
    uses_cache: bool = False  # set where the host will load what passes


def try_plan(plan: Plan, context: Context, mode: str | None = None) -> Verdict:
    """Carry out a plan in a process that is like the host. `mode` replaces the mirror's own."""
    verdict = _try_in_child(plan, context, mode or context.mirror.mode)
    if verdict is None:
        return _try_unwatched(plan, context)
    if verdict.passed:
        return _confirm_pass(verdict, plan, context)
    return _reconsider_failure(verdict, plan, context)


def _try_in_child(plan: Plan, context: Context, mode: str) -> Verdict | None:
    """Try a plan in the mirror. Return None if the plan can be tried only in the mode FREE."""
    host, mirror = context.host, context.mirror
    outcome = mirror.run(host, plan.steps, context.timeout, mode)
    if outcome is None:
        return None
    verdict, gaps = outcomes.verdict_on(outcome, plan, host), mirror.gaps
    # A refused open may leave a dependency loaded. That is like the host only if the host repeats
    # the open, as it does for a foreign plan unless Windows has caught a crash.
    if verdict.refusal and (verdict.is_crash or not plan.is_foreign):
        mirror.retire_child()
    if not gaps.has_any:
        return verdict

    tried, files = verdict.plan or plan, _files_of(verdict, context)
    lacking = gaps.lacking_for(tried.candidate.path, files)
    if lacking:  # then the child's result says nothing about the host
        mirror.retire_child()
        return Verdict(tried.candidate, UnreplayableLibrary(), lacking)
    if verdict.passed and gaps.has_replaced_dependency(files):
        mirror.retire_child()  # the next replay counts these files as dependents too
        return verdict._replace(hazards=(*verdict.hazards, "replaced-dependency"))
    return verdict


def _files_of(verdict: Verdict, context: Context) -> Sequence[Binary]:
    """List the files that a verdict's plan brings in. After a pass, the child has named them."""
    assert verdict.plan is not None
    if verdict.passed and not verdict.plan.files:
        return list(filter(None, map(headers.try_read, verdict.added)))
    return planner.files_of(verdict.plan, context.host)


def _try_unwatched(plan: Plan, context: Context) -> Verdict:
    """Decide on a plan that has reached outside a watched child, or that cannot be watched.

    A free child is the usual way. But a free child would run the constructor of a library that the
    replay left out, if the candidate opened that library. And a replayed library that the candidate
    calls might open its log a second time. In a fork, both libraries are as they are in the host.
    """
    gaps = context.mirror.gaps
    lacking = gaps.lacking_for(plan.candidate.path, planner.files_of(plan, context.host))
    if gaps.loadable and context.mirror.can_watch and not plan.opens:
        lacking = gaps.loadable[0]  # nothing tells which files an import will open
    if lacking:
        unproven = Verdict(plan.candidate, UnreplayableLibrary(), lacking)
        return _opinion_in_childs_place(plan, context) or unproven

    if gaps.loadable:
        if second := _ask_fork(plan, context, context.timeout):
            return second
    elif _needs_host_library(plan, context):
        second = _ask_fork(plan, context, _BRIEF_FORK_SECONDS)
        if second and second.passed:
            return second
    return try_plan(plan, context, FREE)


def _confirm_pass(verdict: Verdict, plan: Plan, context: Context) -> Verdict:
    """Repeat the opens in a fork, if they may use a library that was confined or left out."""
    mirror = context.mirror
    if not mirror.gaps.has_altered or not plan.opens:
        return verdict
    files = _files_of(verdict, context)
    if not files or not mirror.gaps.may_affect(files):
        return verdict
    mirror.gaps.add_affected(files)
    # A child that is kept has touched nothing. Any other could fail its exit through the same gap.
    only_opens = plan._replace(checks=(), setups=())
    second = _ask_fork(only_opens, context, _BRIEF_FORK_SECONDS, mirror.keeps_child)
    if second is None:
        return verdict
    if second.passed:
        return verdict._replace(hazards=tuple(dict.fromkeys(second.hazards + verdict.hazards)))
    mirror.end_child()
    return second


def _reconsider_failure(verdict: Verdict, plan: Plan, context: Context) -> Verdict:
    """Return the second opinion on a failure that may come from what the child lacks.

    If the child could not judge the plan at all, any second opinion counts. Otherwise only a pass
    does. The table in docs/child.md has the cases.
    """
    cause, gaps = verdict.cause, context.mirror.gaps
    if verdict.is_unproven and not isinstance(cause, ImportRaised):
        return _opinion_in_childs_place(plan, context) or verdict

    second = None
    if isinstance(cause, ChildDeath) and cause.status == "timeout":
        if _needs_host_library(plan, context):
            second = _ask_fork(plan, context, _BRIEF_FORK_SECONDS)
    elif verdict.is_crash:
        second = _second_opinion(plan, context)
        if second and second.passed and sys.platform != "win32":
            # The crash may have left a lock file that made the library skip its work. The fork's
            # destructors have removed that file, so a second fork meets what the host would.
            second = _ask_fork(plan, context, context.timeout)
    elif isinstance(cause, CheckFailed) and gaps.has_altered:
        files = plan.files or list(filter(None, [headers.try_read(plan.candidate.path)]))
        if gaps.may_affect(files):
            second = _ask_fork(plan, context, context.timeout)
    return second._replace(needs_hosts_state=True) if second and second.passed else verdict


def _opinion_in_childs_place(plan: Plan, context: Context) -> Verdict | None:
    """Return the second opinion on a plan that the child cannot judge."""
    second = _second_opinion(plan, context)
    return second and second._replace(needs_hosts_state=True)


def _needs_host_library(plan: Plan, context: Context) -> bool:
    """Say whether a plan's files need a library of the host's, other than the runtimes."""
    host = context.host
    names = needed_by(planner.files_of(plan, host))
    return any(name in host.by_key and not loader.is_runtime(name) for name in names)


def _second_opinion(plan: Plan, context: Context) -> Verdict | None:
    if sys.platform == "win32":
        return _ask_child_with_imports(plan, context)
    return _ask_fork(plan, context, context.timeout)


def _ask_fork(
    plan: Plan, context: Context, seconds: float, keeps_child: bool = False
) -> Verdict | None:
    """Return a fork's verdict. None if there is none, or if the host is not this process."""
    host, mirror = context.host, context.mirror
    if sys.platform != "win32" and host.is_this_process and mirror.mode == WATCHED:
        if not keeps_child:
            mirror.end_child()  # it may hold a lock
        with suppress(ImportError, OSError, ProbeUnavailableError):
            from .linux_fork import try_in_fork  # a healthy load does not need it

            return try_in_fork(plan, host, min(seconds, context.timeout), mirror.is_cancelled)
    return None


def _ask_child_with_imports(plan: Plan, context: Context) -> Verdict | None:
    """Return the verdict of a child that has replayed the host's imports too."""
    if not context.host.is_this_process or context.host.imports is not None:
        return None
    host = context.host.with_imports()
    # A package may load its plug-in while it is being imported. If that load is a call of
    # safeload's, the child repeats the call, and must not import the package yet again.
    unfinished = [] if REIMPORT_VARIABLE in os.environ else host.unfinished_imports()
    if not host.imports and not unfinished:
        return None
    plan = plan._replace(setups=(*map(ReplayImport, unfinished), *plan.setups))
    with suppress(ProbeUnavailableError):
        return _try_in_child(plan, context._replace(host=host), FREE)
    return None
