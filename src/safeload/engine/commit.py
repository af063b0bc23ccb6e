"""Step 5 of a load, and the only place where the host loads anything."""

from __future__ import annotations

from collections.abc import Sequence

from ..advice import attempts_for
from ..base import files
from ..base.causes import StepError, Unusable
from ..base.results import Library
from ..parent import Cancelled
from ..system import headers, loader, native
from . import concurrency, openings
from .choice import Choice
from .host import HostSnapshot
from .mirror import Mirror
from .plan import Plan, make_plan
from .state import state
from .verdict import Verdict


class HostChanged(Exception):
    """The host's libraries, or a plan's files, are no longer those that were probed."""


class HostRefused(Exception):
    """The host's loader refused what the child's accepted, as when static TLS has run out."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.candidate.path)
        self.verdict = verdict


def commit(choices: Sequence[Choice], snapshot: HostSnapshot, mirror: Mirror) -> list[Choice]:
    """Load what passed in a mirror of `snapshot`, and return the choices with their libraries."""
    if not mirror.keeps_child:
        mirror.end_child()  # the child may hold a lock that the library is about to take
    concurrency.await_turn(mirror)
    with state.commit_lock:
        if mirror.is_cancelled():
            raise Cancelled
        openings.await_others()
        verdicts = [choice.chosen for choice in choices]
        if not _still_hold(verdicts, snapshot, HostSnapshot.take()):
            raise HostChanged
        _open_all(choices, snapshot)
        state.commit_count += 1
        return [choice._replace(library=_library_for(choice)) for choice in choices]


def _still_hold(verdicts: Sequence[Verdict], then: HostSnapshot, now: HostSnapshot) -> bool:
    """Say whether verdicts that were reached in one snapshot are good for a later one."""
    loaded_now = {library.loaded_as for library in now.loaded}
    if any(each.reused_copy and each.reused_copy.loaded_as not in loaded_now for each in verdicts):
        return False
    plans = [verdict.plan for verdict in verdicts if verdict.plan]
    if plans and (_global_scope(now) != _global_scope(then) or _has_new_commit(then, now)):
        return False
    gained_keys = now.by_key.keys() - then.by_key.keys()
    for plan in plans:
        if plan.files and not _is_current(plan, now, gained_keys):
            return False
        now = now.after(plan)
    return True


def _global_scope(snapshot: HostSnapshot) -> list[str]:
    return [library.loaded_as for library in snapshot.loaded if library.is_global]


def _has_new_commit(then: HostSnapshot, now: HostSnapshot) -> bool:
    """Say whether another call has loaded a library. Even two local ones can clash."""
    gained = {each.identity for each in now.loaded} - {each.identity for each in then.loaded}
    return not gained.isdisjoint(state.opened_files)


def _is_current(plan: Plan, now: HostSnapshot, gained_keys: set[str]) -> bool:
    """Plan again, which notices a changed file and a dependency that came or went."""
    try:
        library = headers.read(plan.candidate.path)
        if loader.name_key(library.name) in gained_keys:
            return False  # the host has loaded a copy meanwhile
        return make_plan(plan.candidate, plan.is_global, now, plan.finder) == plan
    except Unusable:
        return False


def _open_all(choices: Sequence[Choice], snapshot: HostSnapshot) -> None:
    """Open every plan as the child did.

    If one fails, what was opened stays loaded, because a constructor may have started a thread.
    """
    for choice in choices:
        verdict = choice.chosen
        if verdict.reused_copy:
            if not native.pin(verdict.reused_copy.loaded_as, choice.request.is_global):
                raise HostChanged  # another thread has just unloaded the library
        elif verdict.plan:
            _open_plan(verdict.plan, snapshot)


def _open_plan(plan: Plan, snapshot: HostSnapshot) -> None:
    state.opened_files.update(binary.identity for binary in plan.files)
    for call in plan.opens:
        try:
            with native.KeepFloatMode():
                native.open_library(*call.arguments)
        except native.LoaderError as error:
            from . import blame

            refusal = StepError(str(error), error.code)
            raise HostRefused(blame.for_refusal(refusal, call.path, plan, snapshot)) from None


def _library_for(choice: Choice) -> Library:
    verdict = choice.chosen
    path, reused = verdict.candidate.path, verdict.reused_copy
    handle = native.pin(reused.loaded_as if reused else path, False)
    assert handle, f"{path} is not loaded"

    # Keep what the probe learned, so that reusing the library need not start a child to ask.
    identity = reused.identity if reused else files.identity(path)
    if verdict.plan and identity:
        state.releases[identity] = verdict.version, verdict.cuda

    return Library(
        name=choice.request.target.name,
        path=path,
        handle=handle,
        version=verdict.version,
        found_via=verdict.candidate.found_via,
        reused=reused is not None,
        attempts=attempts_for(choice.verdicts),
        cdll=native.as_cdll(path, handle),
    )
