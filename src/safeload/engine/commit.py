"""`commit`: lets the host load what has passed, unless the host has changed since the probe."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from ..base import files
from ..base.causes import Unusable
from ..base.errors import ProbeUnavailableError
from ..system import headers, loader
from . import cache, planner
from .host import Host, note_importer
from .mirror import Mirror
from .plan import Plan
from .state import retry_turn, state
from .verdict import Verdict

T = TypeVar("T")

MAX_ROUNDS = 4
_MAX_ROUNDS_WITHOUT_TURNS = 16


class HostChanged(Exception):
    """The host's libraries, or a plan's files, are no longer those that were probed.

    `is_progress` says that the round has still achieved something: another load has finished, or a
    file is now ruled out.
    """

    def __init__(self, is_progress: bool = False) -> None:
        super().__init__()
        self.is_progress = is_progress


def in_rounds(attempt: Callable[[Host], T], mirror: Mirror, subject: str, takes_turns: bool) -> T:
    """Call `attempt` with this process as it is now. Call it again if it raises HostChanged.

    A load that takes turns is sure to get its chance, so only rounds with no progress count against
    it. The guard takes no turns, because a program's imports must not wait for another thread's
    probe. Every round counts against the guard, which therefore gets more rounds.
    """
    limit = MAX_ROUNDS if takes_turns else _MAX_ROUNDS_WITHOUT_TURNS
    turn: AbstractContextManager[None] = nullcontext()  # the first round waits for no other load
    rounds = 0
    while rounds < limit:
        try:
            with turn:
                started = time.monotonic()
                return attempt(Host.this_process())
        except HostChanged as change:
            if not (takes_turns and change.is_progress):
                rounds += 1
        mirror.end_child()
        if takes_turns:  # the next round should take about as long as this one
            turn = retry_turn(1 + 2 * (time.monotonic() - started), mirror.is_cancelled)
    raise ProbeUnavailableError(
        f"no verdict on {subject}: its files, or this process's libraries, "
        f"changed during each of {limit} probes"
    )


def commit(
    verdicts: Sequence[Verdict], host: Host, open_files: Callable[[], T], patience: float = -1
) -> T:
    """Call `open_files` while no other load can, if verdicts that were reached for `host` hold.

    Raises HostChanged if they do not, or if another commit outlasts `patience` seconds.
    The caller has ended any child that may hold a lock which the libraries are about to take.
    """
    lock = state.commit_lock
    try:  # before the lock is taken, so that Ctrl-C cannot leave it held
        if not lock.acquire(timeout=patience):
            raise HostChanged
        plans = [verdict.plan for verdict in verdicts if verdict.plan]
        if plans and state.commit_count != host.commit_count:  # even two local libraries can clash
            raise HostChanged(is_progress=True)
        # For a foreign plan the loader chooses the files in the host, as it did in the child.
        is_foreign = any(plan.is_foreign for plan in plans)
        if not is_foreign and not _are_current(verdicts, plans, host):
            raise HostChanged
        with cache.host_loading(verdicts) as may_load:
            if not may_load:
                raise HostChanged(is_progress=True)  # the next round does without the cache
            try:
                result = open_files()
            finally:
                state.commit_count += bool(plans)
        for verdict in verdicts:
            _note_findings(verdict)
        return result
    finally:
        try:  # noqa: SIM105  # `suppress` would run Python code first, which Ctrl-C can interrupt
            lock.release()
        except RuntimeError:
            pass  # the lock was not taken


def _note_findings(verdict: Verdict) -> None:
    """Keep what a probe has learned: which import loads the files, or the library's release."""
    if verdict.plan is None:
        return  # a loaded library was reused with no probe
    if importer := verdict.plan.module:
        note_importer(state.importers, verdict.added, importer)
    if not verdict.plan.is_foreign:  # then reusing the library need not start a child to ask
        copy = verdict.reused_copy
        if identity := copy.identity if copy else files.identity(verdict.candidate.path):
            state.releases[identity] = verdict.version, verdict.cuda


def _are_current(verdicts: Sequence[Verdict], plans: Sequence[Plan], then: Host) -> bool:
    """Say whether the reused libraries, the global scope and the plans are still as they were."""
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
