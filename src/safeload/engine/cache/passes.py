"""SAFELOAD_CACHE: one step in front of `try_plan`, which skips a probe that has passed before.

A pass rests on two things. The key has what is known before the probe: the machine, the
host and the plan. The entry has what only the probe shows: the files that the load opened. Those
files, and the files that the loader would now find first, must be unchanged.

The cache never chooses a file. Any doubt is a miss, and a miss only costs the probe.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from ...base import log, paths
from ...base.files import FileState
from ...base.record import Record
from ...steps.health import Release
from ...system import headers, loader, native
from ..host import Host
from ..planning.plan import Plan
from ..request import CACHE_VARIABLE, SWITCH_VALUES
from ..state import state
from ..trial.opinions import Context
from ..verdict import CachedPass, Trial, Verdict
from . import key as cache_key
from .folder import Slot

# What a use of the folder may raise. The program's audit hook can forbid one with any exception.
_FOLDER_ERRORS = Exception


Search = tuple[str, list[str]]  # a name that the loader looks for, and its dependents' paths


class _Entry(Record):
    """A pass as it is stored."""

    opened: list[str]  # by the load and by its health check, in load order
    searches: list[Search]
    file_states: list[dict[str, Any]]
    added: tuple[str, ...]
    hazards: tuple[str, ...]
    output: str
    version: str | None
    cuda: int | None


def folder() -> str | None:
    """Return the cache's folder, or None if there is no cache to use."""
    named = paths.tidy(os.environ.get(CACHE_VARIABLE, ""))
    if named.lower() in SWITCH_VALUES:
        if SWITCH_VALUES[named.lower()]:
            log.warn_once(
                f"{CACHE_VARIABLE} must name a folder, and not be {named!r}: the cache is off"
            )
        return None
    try:
        path = paths.absolute(named)
    except OSError:  # the working directory was deleted
        return None
    return None if path in state.unwritable_folders else path


def warn_if_unwritable(cache_folder: str) -> None:
    """Say that the cache will not help, if that is so. A load itself only goes on without it."""
    try:
        Slot(cache_folder, "0").mark().remove()
    except OSError as error:
        log.warn(
            f"{CACHE_VARIABLE}: cannot write to {cache_folder} ({error.strerror}), so all is probed"
        )


def recall_or_try(
    plan: Plan, context: Context, try_plan: Callable[[Plan, Context], Verdict]
) -> Verdict:
    """Return the remembered pass of a plan, or else try the plan."""
    cache_folder = folder() if context.uses_cache else None
    key = cache_folder and cache_key.for_plan(plan, context)
    if not (cache_folder and key):
        return try_plan(plan, context)
    slot = Slot(cache_folder, key)
    if recalled := _recall(slot, plan):
        return recalled

    started = time.time_ns()
    verdict = try_plan(plan, context)
    rests_on_hosts_calls = verdict.trial.needs_hosts_state or verdict.trial.shares_runtime
    # A library that closes descriptors would close that of its marker.
    if verdict.passed and not rests_on_hosts_calls and "descriptors" not in verdict.hazards:
        with suppress(OSError):
            opened = _opened_by(verdict)
            states = _states_for(opened, _searches(opened))
            if all(each.ctime_ns < started for each in states):  # so the child had these files
                return verdict._replace(cached=CachedPass(slot, states, is_recalled=False))
    return verdict


@contextmanager
def host_loading(verdicts: Sequence[Verdict]) -> Iterator[bool]:
    """Watch the host's load of some passes, which happens within the `with` block.

    A recalled pass is forgotten if the host dies. This yields False if that cannot be arranged, as
    on a read-only or full disk. A pass that could never be forgotten might kill every later host,
    so this process then does without the cache.
    """
    slots = {verdict.cached.slot: verdict.cached for verdict in verdicts if verdict.cached}
    markers = []
    try:
        for slot in [slot for slot, cached in slots.items() if cached.is_recalled]:
            try:
                markers.append(slot.mark())
            except _FOLDER_ERRORS:
                state.unwritable_folders.add(slot.folder)
        before = native.change_counts() if slots else []
        yield not any(slot.folder in state.unwritable_folders for slot in slots)
    finally:
        for marker in markers:
            with suppress(_FOLDER_ERRORS):
                marker.remove()

    # The loader's first count also has the files that a constructor has opened and closed again.
    named_count = sum(len(verdict.trial.added) for verdict in verdicts)
    if slots and native.change_counts()[0] - before[0] > max(named_count, len(verdicts)):
        state.incomplete_passes.update(slots)


def remember(verdict: Verdict, host: Host) -> None:
    """Remember a pass, once `host` has survived the load."""
    cached = verdict.cached
    if cached is None or verdict.plan is None or cached.slot in state.incomplete_passes:
        return
    added = [each for each in cached.file_states if each.path in verdict.trial.added]
    cache_key.note_load(host, verdict.plan, added)
    if not cached.is_recalled:
        with suppress(_FOLDER_ERRORS):
            cached.slot.write(vars(_entry_for(verdict, cached.file_states)))


def _entry_for(verdict: Verdict, file_states: Sequence[FileState]) -> _Entry:
    opened, release = _opened_by(verdict), verdict.reply(Release) or Release()
    return _Entry(
        opened=opened,
        searches=_searches(opened),
        file_states=list(map(vars, file_states)),
        added=verdict.trial.added,
        hazards=verdict.hazards,
        output=verdict.trial.output,
        version=release.version,
        cuda=release.cuda,
    )


def _recall(slot: Slot, plan: Plan) -> Verdict | None:
    try:
        fields = slot.read()
        if fields is None:
            return None
        entry = _Entry(**fields)
        now = _states_for(entry.opened, entry.searches)
    except _FOLDER_ERRORS:
        return None
    then = [FileState(**each) for each in entry.file_states]
    if len(now) != len(then) or not all(map(FileState.matches, now, then)):
        return None
    release = Release(version=entry.version, cuda=entry.cuda)
    return Verdict(
        plan.candidate,
        plan=plan,
        hazards=entry.hazards,
        trial=Trial([release], output=entry.output, added=entry.added),
        cached=CachedPass(slot, now, is_recalled=True),
    )


# The files that a pass rests on


def _opened_by(verdict: Verdict) -> list[str]:
    release = verdict.reply(Release) or Release()
    by_health_check = map(paths.absolute, map(os.fsdecode, release.added))
    return list(dict.fromkeys([*verdict.trial.added, *by_health_check])) or [verdict.candidate.path]


def _states_for(opened: Sequence[str], searches: Sequence[Search]) -> list[FileState]:
    """Look at the files that a load opened, and at those that the loader would now find for it."""
    found = [
        loader.resolve(name, list(filter(None, map(headers.try_read, dependents))))
        for name, dependents in searches
    ]
    return [FileState.read(path) for path in dict.fromkeys([*opened, *filter(None, found)])]


def _searches(opened: Sequence[str]) -> list[Search]:
    """List the searches that the loader makes for some files, which are in load order."""
    file_names = [loader.name_key(os.path.basename(path)) for path in opened]
    searches: list[Search] = []
    dependents_of: dict[str, list[str]] = {}
    for index, (path, file_name) in enumerate(zip(opened, file_names, strict=True)):
        if file_name not in dependents_of:  # any earlier file's constructor may have asked for it
            searches += [(file_name, [earlier]) for earlier in opened[:index]]
        binary = headers.try_read(path)
        for name in map(loader.name_key, binary.needed if binary else ()):
            dependents_of.setdefault(name, [path, *dependents_of.get(file_name, [])])
    # Nearly every file needs the runtimes, which the host has already.
    return searches + [
        (name, dependents)
        for name, dependents in dependents_of.items()
        if name in file_names or not (loader.is_runtime(name) or loader.is_virtual(name))
    ]
