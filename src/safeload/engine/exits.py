"""Finds the `fails-at-exit` hazard: with a library loaded, a normal exit crashes or hangs."""

from __future__ import annotations

from ..base.causes import ChildDeath
from ..parent import was_killed
from ..steps.protocol import FREE, WATCHED
from .host import HostSnapshot
from .job import Job
from .mirror import KILLS_TO_BELIEVE, MIN_EXIT_SECONDS, Mirror
from .plan import Plan
from .probe import decide
from .replay import File, file_of
from .verdict import Verdict

MAX_EXIT_SECONDS = 5  # PyTorch's libraries take 0.3 s

# Sets of the host's libraries whose destructors crash, hang or reach outside a watched child.
_unclean_hosts: list[frozenset[File]] = []


def exit_failure(mirror: Mirror, snapshot: HostSnapshot, timeout: float) -> ChildDeath | None:
    """Have the mirror's child exit, and return how that failed.

    A watched child runs every destructor, unless the host's are known to fail.
    Any other child runs only those of its new libraries.
    """
    seconds = min(max(timeout, MIN_EXIT_SECONDS), MAX_EXIT_SECONDS)
    return mirror.exit_child(seconds, runs_all_destructors=not _is_unclean(snapshot))


def check_exit(verdict: Verdict, mirror: Mirror, snapshot: HostSnapshot, timeout: float) -> Verdict:
    """End the child in which a candidate has passed. Add the hazard if the candidate has it.

    A first failure proves little. The child may have been killed, or spoilt by a check that the
    host will not run. A destructor may have been stopped for reaching outside the child, and it may
    be one of the host's. So the exit is repeated without the candidate, and then with it.
    """
    assert verdict.plan is not None
    if not exit_failure(mirror, snapshot, timeout):
        return verdict

    if mirror.can_watch and not _is_unclean(snapshot):
        _, failure = _probe_and_exit(Plan(verdict.candidate), WATCHED, mirror, snapshot, timeout)
        if failure:
            _unclean_hosts.append(_files_of(snapshot))

    again, failure = _probe_and_exit(verdict.plan, WATCHED, mirror, snapshot, timeout)
    if again.passed and failure and failure.is_stopped:
        again, failure = _probe_and_exit(verdict.plan, FREE, mirror, snapshot, timeout)
    if not again.passed:  # the failed exit has left a file that makes the candidate fail
        return again
    if failure:
        _unclean_hosts.append(_files_of(snapshot.after(verdict.plan)))
        return verdict._replace(hazards=("fails-at-exit", *verdict.hazards))
    return verdict


def _probe_and_exit(
    plan: Plan, mode: str, mirror: Mirror, snapshot: HostSnapshot, timeout: float
) -> tuple[Verdict, ChildDeath | None]:
    """Probe a plan in a new child. Return the verdict, and how that child's exit failed."""
    for _ in range(KILLS_TO_BELIEVE):
        verdict = decide(Job(mirror, snapshot, plan, [], timeout), mode)
        failure = exit_failure(mirror, snapshot, timeout)
        if not was_killed(failure):
            break
    return verdict, failure


def _is_unclean(snapshot: HostSnapshot) -> bool:
    return any(files <= _files_of(snapshot) for files in _unclean_hosts)


def _files_of(snapshot: HostSnapshot) -> frozenset[File]:
    return frozenset(map(file_of, snapshot.libraries))
