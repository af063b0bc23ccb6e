"""`commit`: lets the host load what has passed, unless the host has changed since the probe."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from threading import TIMEOUT_MAX
from typing import TypeVar

from ..base import files
from ..base.causes import Unusable
from ..base.errors import ProbeUnavailableError
from ..system import headers, loader
from .cache import passes as cache
from .children.mirror import Mirror
from .host import Host, note_importer
from .planning import planner
from .planning.plan import Plan
from .state import state
from .trial.exits import finish_exit
from .trial.opinions import Context
from .turns import await_turn, retry_turn
from .verdict import Verdict

T = TypeVar("T")

MAX_ROUNDS = 4


class HostChanged(Exception):
    """The host's libraries, or a plan's files, are no longer those that were probed.

    `is_progress` says that the round has still achieved something: another load has finished, or a
    file is now ruled out.
    """

    def __init__(self, is_progress: bool = False) -> None:
        super().__init__()
        self.is_progress = is_progress


def in_rounds(attempt: Callable[[Host], T], mirror: Mirror, subject: str) -> T:
    """Call `attempt` with this process as it is now. Call it again if it raises HostChanged.

    Loads take turns, so each is sure to get its chance. Only rounds with no progress count.
    """
    turn: AbstractContextManager[None] = nullcontext()  # the first round waits for no other load
    rounds = 0
    while rounds < MAX_ROUNDS:
        try:
            with turn:
                started = time.monotonic()
                return attempt(Host.this_process())
        except HostChanged as change:
            if not change.is_progress:
                rounds += 1
        mirror.end_child()
        # The next round should take about as long as this one.
        turn = retry_turn(1 + 2 * (time.monotonic() - started), mirror.waiting.is_cancelled)
    raise ProbeUnavailableError(
        f"no verdict on {subject}: its files, or this process's libraries, "
        f"changed during each of {MAX_ROUNDS} probes"
    )


def commit(
    verdicts: Sequence[Verdict], context: Context, open_files: Callable[[], None]
) -> list[Verdict]:
    """Have the host load what has passed, through `open_files`, and remember the passes.

    Return the verdicts, with any hazard that the child's exit has shown meanwhile.
    Raises HostChanged if the verdicts no longer hold, or if another commit outlasts the timeout.
    """
    context.mirror.end_child_unless_kept()
    await_turn(context.mirror.waiting.is_cancelled)
    _open_if_current(verdicts, context.host, open_files, min(context.timeout, TIMEOUT_MAX))
    final = [*verdicts[:-1], finish_exit(verdicts[-1], context)]
    for verdict in final:
        cache.remember(verdict, context.host)
    return final


def _open_if_current(
    verdicts: Sequence[Verdict], host: Host, open_files: Callable[[], None], patience: float
) -> None:
    """Call `open_files` while no other load can, if verdicts that were reached for `host` hold."""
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
                open_files()
            finally:
                state.commit_count += bool(plans)
        for verdict in verdicts:
            _note_findings(verdict)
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
        note_importer(state.importers, verdict.trial.added, importer)
    if not verdict.plan.is_foreign:  # then reusing the library need not start a child to ask
        copy = verdict.reused_copy
        if identity := copy.identity if copy else files.identity(verdict.candidate.path):
            state.releases[identity] = verdict.selection.version, verdict.selection.cuda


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
