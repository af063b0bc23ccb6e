"""Decides where a plan is tried, and whose verdict counts.

A spawned child that mirrors the host always goes first. That child lacks what the host has called
since it loaded its libraries, what confinement has denied them, and any that could not be replayed.
Where that may have decided the result, a second opinion has the last word.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from ..base.causes import (
    CheckFailed,
    ChildDeath,
    ImportRaised,
    StartupException,
    UnreplayableLibrary,
)
from ..base.errors import ProbeUnavailableError
from ..steps.protocol import FREE, REIMPORT_VARIABLE, WATCHED
from ..system import headers, loader
from .gaps import needed_by
from .host import HostSnapshot
from .job import Check, Job
from .mirror import Mirror
from .plan import Plan
from .verdict import Verdict

# A fork lacks the host's threads, and a sound library may wait for one of those for ever. This
# limits the wait when the spawned child has given, or can give, a verdict that is probably right.
_BRIEF_FORK_SECONDS = 3


def probe(
    mirror: Mirror, snapshot: HostSnapshot, plan: Plan, checks: Sequence[Check], timeout: float
) -> Verdict:
    """Carry out a plan and then its checks, in a process that is like the snapshot."""
    return decide(Job(mirror, snapshot, plan, checks, timeout), mirror.mode)


def decide(job: Job, mode: str) -> Verdict:
    """Try a job in a spawned child, and get a second opinion if that is called for."""
    verdict = job.in_spawned_child(mode)
    if verdict is None:
        return _decide_unwatched(job)
    if verdict.passed:
        return _confirm_pass(job, verdict)
    return _reconsider_failure(job, verdict)


def _decide_unwatched(job: Job) -> Verdict:
    """Decide on a plan that has reached outside a watched child, or that cannot be watched.

    A free child is the usual way. But it would run the constructor of a library that the replay
    left out, if the candidate opened that library. And a replayed library that the candidate calls
    might open its log a second time. In a fork, both libraries are as they are in the host.
    """
    gaps, candidate = job.mirror.gaps, job.plan.candidate
    lacking = gaps.lacking_for(candidate.path, job.planned_files())
    if gaps.loadable and job.mirror.can_watch and not job.plan.opens:
        lacking = gaps.loadable[0]  # nothing tells which files an import will open
    if lacking:
        return _reconsider_failure(job, Verdict(candidate, UnreplayableLibrary(), lacking))

    if gaps.loadable:
        if second := _ask_fork(job, job.timeout):
            return second
    elif _needs_host_library(job):
        second = _ask_fork(job, _BRIEF_FORK_SECONDS)
        if second and second.passed:
            return second
    return decide(job, FREE)


def _confirm_pass(job: Job, verdict: Verdict) -> Verdict:
    """Repeat the opens in a fork, if they may use a library that was confined or left out."""
    mirror = job.mirror
    if not mirror.gaps.has_altered or not job.plan.opens:
        return verdict
    files = job.files_of(verdict)
    if not files or not mirror.gaps.may_affect(files):
        return verdict
    mirror.gaps.add_affected(files)
    # A child that is kept has touched nothing. Any other could fail its exit through the same gap.
    second = _ask_fork(job._replace(checks=()), _BRIEF_FORK_SECONDS, mirror.keeps_child)
    if second is None:
        return verdict
    if second.passed:
        return verdict._replace(hazards=tuple(dict.fromkeys(second.hazards + verdict.hazards)))
    mirror.end_child()
    return second


def _reconsider_failure(job: Job, verdict: Verdict) -> Verdict:
    """Return the second opinion on a failure that may come from what the child lacks."""
    cause, gaps = verdict.cause, job.mirror.gaps
    if verdict.is_unproven and not isinstance(cause, ImportRaised):
        return _second_opinion(job) or verdict

    if isinstance(cause, ChildDeath) and cause.status == "timeout":
        second = _ask_fork(job, _BRIEF_FORK_SECONDS) if _needs_host_library(job) else None
    elif isinstance(cause, ChildDeath | StartupException):
        second = _second_opinion(job)
        if second and second.passed and sys.platform != "win32":
            # The crash may have left a lock file that made the library skip its work. The fork's
            # destructors have removed that file, so a second fork meets what the host would.
            second = _ask_fork(job, job.timeout)
    elif isinstance(cause, CheckFailed) and gaps.has_altered:
        files = job.planned_files() or filter(None, [headers.try_read(job.plan.candidate.path)])
        second = _ask_fork(job, job.timeout) if gaps.may_affect(list(files)) else None
    else:
        second = None
    return second if second and second.passed else verdict


def _needs_host_library(job: Job) -> bool:
    """Say whether the plan's files need a library of the host's, other than the runtimes."""
    names = needed_by(job.planned_files())
    return any(name in job.snapshot.by_key and not loader.is_runtime(name) for name in names)


def _second_opinion(job: Job) -> Verdict | None:
    return _ask_child_with_imports(job) if sys.platform == "win32" else _ask_fork(job, job.timeout)


def _ask_fork(job: Job, seconds: float, keeps_child: bool = False) -> Verdict | None:
    """Return a fork's verdict. None if there is none, or if the snapshot is not this process."""
    if not job.snapshot.is_whole or job.mirror.mode != WATCHED or sys.platform == "win32":
        return None
    if not keeps_child:
        job.mirror.end_child()  # it may hold a lock
    with suppress(ImportError, OSError, ProbeUnavailableError):
        return job.in_fork(min(seconds, job.timeout))
    return None


def _ask_child_with_imports(job: Job) -> Verdict | None:
    """Return the verdict of a child that has replayed the host's imports too."""
    if not job.snapshot.is_whole or job.snapshot.imports is not None:
        return None
    snapshot = job.snapshot.with_imports()
    # A package may load its plug-in while it is being imported. If that load is a call of
    # safeload's, the child repeats the call, and must not import the package yet again.
    unfinished = [] if REIMPORT_VARIABLE in os.environ else snapshot.unfinished_imports()
    if not snapshot.imports and not unfinished:
        return None
    first_steps = [("reimport", name) for name in unfinished]
    with suppress(ProbeUnavailableError):
        return job._replace(snapshot=snapshot, first_steps=first_steps).in_spawned_child(FREE)
    return None
