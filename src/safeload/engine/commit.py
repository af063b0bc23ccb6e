"""`commit`: the only way in which safeload lets the host load anything."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TypeVar

from ..base import files
from ..base.causes import Unusable
from ..base.errors import ProbeUnavailableError
from ..parent import Cancelled
from ..system import headers, loader
from . import planner
from .host import Host
from .mirror import Mirror
from .plan import Plan
from .state import await_turn, retry_turn, state
from .verdict import Verdict

T = TypeVar("T")

MAX_ROUNDS = 4


class HostChanged(Exception):
    """The host's libraries, or a plan's files, are no longer those that were probed."""


def in_rounds(attempt: Callable[[Host], T], mirror: Mirror, subject: str) -> T:
    """Call `attempt` with this process as it is now. Start over whenever its commit is too late."""
    turn: AbstractContextManager[None] = nullcontext()  # the first round waits for no other load
    rounds = 0
    while rounds < MAX_ROUNDS:
        with turn, suppress(HostChanged):
            started, host = time.monotonic(), Host.this_process()
            return attempt(host)
        if state.commit_count == host.commit_count:  # a round lost to another load does not count
            rounds += 1
        mirror.end_child()
        # The next round should take about as long as this one.
        turn = retry_turn(1 + 2 * (time.monotonic() - started), mirror, mirror.is_cancelled)
    raise ProbeUnavailableError(
        f"no verdict on {subject}: its files, or this process's libraries, "
        f"changed during each of {MAX_ROUNDS} probes"
    )


@contextmanager
def commit(
    verdicts: Sequence[Verdict], host: Host, mirror: Mirror, patience: float = -1
) -> Iterator[None]:
    """Let the `with` block open what has passed in a mirror of `host`, while no other load can.

    Raises HostChanged if the verdicts are out of date, or if another commit outlasts `patience`.
    """
    if not mirror.keeps_child:
        mirror.end_child()  # the child may hold a lock that the library is about to take
    await_turn(mirror, mirror.is_cancelled)
    lock = state.commit_lock
    try:  # first, so that Ctrl-C cannot leave the lock held
        if not lock.acquire(timeout=patience):
            raise HostChanged
        if mirror.is_cancelled():
            raise Cancelled
        if not _are_current(verdicts, host):
            raise HostChanged
        try:
            yield
        finally:
            for verdict in verdicts:
                _note(verdict)
    finally:
        with suppress(RuntimeError):  # the lock was not acquired
            lock.release()


def _note(verdict: Verdict) -> None:
    """Count a load, and keep what its probe has learned."""
    if verdict.plan is None:
        return  # a loaded library was reused as it was
    state.commit_count += 1
    if importer := verdict.plan.module:
        identities = filter(None, map(files.identity, verdict.added))
        state.importers.update(dict.fromkeys(identities, importer))
    if not verdict.plan.is_foreign:  # then reusing the library need not start a child to ask
        copy = verdict.reused_copy
        if identity := copy.identity if copy else files.identity(verdict.candidate.path):
            state.releases[identity] = verdict.version, verdict.cuda


def _are_current(verdicts: Sequence[Verdict], then: Host) -> bool:
    """Say whether verdicts that were reached for an earlier host are good for this process now.

    Any other commit invalidates a probe, since even two local libraries can clash. A foreign plan
    needs no further test: the loader chooses its files in the host, as it did in the child.
    For safeload's own plans, the global scope must be unchanged, and so must the plans.
    """
    plans = [verdict.plan for verdict in verdicts if verdict.plan]
    if plans and state.commit_count != then.commit_count:
        return False
    if plans and plans[0].is_foreign:
        return True

    now = Host.this_process()
    loaded_now = {library.loaded_as for library in now.loaded}
    if any(each.reused_copy and each.reused_copy.loaded_as not in loaded_now for each in verdicts):
        return False
    if plans and _global_scope(now) != _global_scope(then):
        return False
    gained_keys = now.by_key.keys() - then.by_key.keys()
    for plan in plans:
        if plan.files and not _is_current(plan, now, gained_keys):
            return False
        now = now.after(plan)
    return True


def _global_scope(host: Host) -> list[str]:
    return [library.loaded_as for library in host.loaded if library.is_global]


def _is_current(plan: Plan, now: Host, gained_keys: set[str]) -> bool:
    """Plan again, which notices a changed file and a dependency that came or went."""
    try:
        library = headers.read(plan.candidate.path)
        if loader.name_key(library.name) in gained_keys:
            return False  # the host has loaded a copy meanwhile
        new_plan = planner.make_plan(plan.candidate, plan.is_global, now, plan.finder)
        return new_plan._replace(checks=plan.checks, setups=plan.setups) == plan
    except Unusable:
        return False
