"""Finds the `fails-at-exit` hazard: with a library loaded, a normal exit crashes or hangs."""

from __future__ import annotations

from .._util import log
from ..causes import ChildDeath
from ..parent import was_killed
from ..planning.plan import Plan
from ..planning.snapshot import HostSnapshot
from .mirror import KILLS_TO_BELIEVE, MIN_EXIT_SECONDS, Mirror
from .probe import probe
from .replay import File, file_of
from .verdict import Verdict

MAX_EXIT_SECONDS = 5  # PyTorch's libraries take 0.3 s
_FUTILE_EXIT_SECONDS = 0.5  # for an exit that is known to fail, perhaps by hanging

# Sets of the host's libraries with which a child is known not to exit cleanly.
_unclean_hosts: list[frozenset[File]] = []


def exit_failure(
    mirror: Mirror, snapshot: HostSnapshot, timeout: float, may_unload: bool = True
) -> ChildDeath | None:
    """Have the mirror's child exit, and return how that failed.

    In a host whose exit always fails, only the destructors of what the child opened count.
    """
    seconds = min(max(timeout, MIN_EXIT_SECONDS), MAX_EXIT_SECONDS)
    if _is_unclean(snapshot):
        failure = mirror.unload(seconds)
        mirror.end_child(_FUTILE_EXIT_SECONDS)
        return failure
    # The host's destructors come first in an exit, and may yet prove to crash. Unloading makes
    # sure that a pid file is removed. It can also crash a sound library that has a thread.
    failure = mirror.unload(seconds) if mirror.has_made_files and may_unload else None
    return mirror.end_child(seconds) or failure


def check_exit(verdict: Verdict, mirror: Mirror, snapshot: HostSnapshot, timeout: float) -> Verdict:
    """End the child in which a candidate has passed. Add the hazard if the candidate has it."""
    assert verdict.plan is not None
    if not exit_failure(mirror, snapshot, timeout):
        return verdict

    if not _is_unclean(snapshot):
        _, fails_without = _probe_and_exit(Plan(verdict.candidate), mirror, snapshot, timeout)
        if fails_without:
            _unclean_hosts.append(_files_of(snapshot))
            log.warn_once("with this process's libraries loaded, a normal exit crashes or hangs")

    # The first child may have been killed, or spoilt by a check, which the host will not run.
    # Its failed exit may also have left a file behind that now makes the candidate fail.
    again, fails_with = _probe_and_exit(verdict.plan, mirror, snapshot, timeout)
    if not again.passed:
        return again
    if fails_with and not _is_unclean(snapshot):
        _unclean_hosts.append(_files_of(snapshot.after(verdict.plan)))
        return verdict._replace(hazards=("fails-at-exit", *verdict.hazards))
    return verdict


def _probe_and_exit(
    plan: Plan, mirror: Mirror, snapshot: HostSnapshot, timeout: float
) -> tuple[Verdict, bool]:
    """Probe a plan in a new child, and say whether that child's exit fails."""
    for _ in range(KILLS_TO_BELIEVE):
        verdict = probe(mirror, snapshot, plan, [], timeout)
        failure = exit_failure(mirror, snapshot, timeout, may_unload=False)
        if not was_killed(failure):
            break
    return verdict, failure is not None


def _is_unclean(snapshot: HostSnapshot) -> bool:
    return any(files <= _files_of(snapshot) for files in _unclean_hosts)


def _files_of(snapshot: HostSnapshot) -> frozenset[File]:
    return frozenset(map(file_of, snapshot.libraries))
