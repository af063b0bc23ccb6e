"""Finds the hazard `fails-at-exit`: with a library loaded, a normal exit crashes or hangs."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from ...base.causes import ChildDeath
from ...base.errors import ProbeUnavailableError
from ...parent import was_killed
from ...system import FREE, WATCHED
from ..children.mirror import MAX_SIGKILL_ATTEMPTS, MIN_EXIT_SECONDS
from ..children.replay import file_of
from ..host import Host
from ..planning import planner
from ..planning.plan import Plan
from ..state import state
from ..verdict import Verdict
from .opinions import Context, try_plan


def exit_normally(context: Context, new_paths: Collection[str] = ()) -> ChildDeath | None:
    """Have the mirror's child exit, and return how that failed.

    A watched child runs every destructor, unless the host's are known to fail.
    Any other child runs only the destructors of its new libraries. Those of `new_paths` count as
    new even if this process has loaded them meanwhile.
    """
    seconds = max(context.timeout, MIN_EXIT_SECONDS)
    return context.mirror.exit_child(seconds, not _fails_at_exit(context.host), new_paths)


def exit_and_check(verdict: Verdict, context: Context, may_overlap: bool = False) -> Verdict:
    """End the child in which a candidate has passed. Add the hazard if the candidate has it.

    With `may_overlap`, a child that has touched nothing only begins its exit. The host can load
    meanwhile, and then calls `finish_exit`.
    """
    if verdict.cached and verdict.cached.is_recalled:
        return verdict  # which has the hazard already, if the library has it
    is_plain = not verdict.hazards and not _fails_at_exit(context.host)
    if may_overlap and is_plain and context.mirror.begin_exit():
        return verdict
    return _after_failed_exit(verdict, context) if exit_normally(context) else verdict


def finish_exit(verdict: Verdict, context: Context) -> Verdict:
    """Wait for an exit that has overlapped the host's load. Add the hazard if the library has it.

    The library's constructors have made no file and taken no lock, and the caller has yet to use
    the library. So the host has nothing that a destructor could remove, even in a free child.
    """
    if not (context.mirror.is_exiting and exit_normally(context)):
        return verdict
    with suppress(ProbeUnavailableError):  # the library is loaded, so the load has not failed
        again = _after_failed_exit(verdict, context._replace(host=context.host.as_it_was()))
        if again.passed:
            return again
    return verdict._replace(cached=None)  # the hazard is unknown


def _after_failed_exit(verdict: Verdict, context: Context) -> Verdict:
    """Find out whether the candidate is to blame for an exit that has failed.

    A first failure proves little. The child may have been killed, or changed by a check that the
    host will not run. A destructor may have been stopped for reaching outside the child, and that
    destructor may be one of the host's. So the exit is repeated without the candidate, and then
    with the candidate.
    """
    assert verdict.plan is not None
    host, plan = context.host, verdict.plan._replace(checks=(), setups=())
    if context.mirror.can_watch and not _fails_at_exit(host):
        _, failure = _try_and_exit(Plan(verdict.candidate), WATCHED, context)
        if failure:
            state.unclean_exits.append(frozenset(map(file_of, host.libraries)))

    again, failure = _try_and_exit(plan, WATCHED, context)
    if again.passed and failure and failure.is_stopped:
        again, failure = _try_and_exit(plan, FREE, context)
    if not again.passed:  # the failed exit has left a file that makes the candidate fail
        return again
    if failure:
        with_candidate = host.after(plan._replace(files=planner.files_of(plan, host)))
        state.unclean_exits.append(frozenset(map(file_of, with_candidate.libraries)))
        return verdict._replace(hazards=("fails-at-exit", *verdict.hazards))
    return verdict


def _try_and_exit(plan: Plan, mode: str, context: Context) -> tuple[Verdict, ChildDeath | None]:
    """Try a plan in a new child. Return the verdict, and how that child's exit failed."""
    for _ in range(MAX_SIGKILL_ATTEMPTS):
        verdict = try_plan(plan, context, mode)
        failure = exit_normally(context, verdict.trial.added)
        if not was_killed(failure):
            break
    return verdict, failure


def _fails_at_exit(host: Host) -> bool:
    return any(unclean <= set(map(file_of, host.libraries)) for unclean in state.unclean_exits)
