"""SAFELOAD_CACHE: one step in front of `try_plan`, which skips a probe that has passed before.

A pass rests on two things. `cache_key` has what is known before the probe: the machine, the
host and the plan. The entry has what only the probe shows: the files that the load opened. Those
files, and the files that the loader would now find first, must be unchanged.

The cache never chooses a file. Any doubt is a miss, and a miss only costs the probe.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from ..base import paths
from ..steps import split_names
from ..steps.health import Release
from ..system import headers, loader
from ..system.binary import Binary
from . import cache_key
from .cache_folder import Slot
from .cache_key import FileState
from .host import Host
from .plan import Plan
from .trial import Context, try_plan
from .verdict import Verdict

VARIABLE = "SAFELOAD_CACHE"

_unwritable_folders: set[str] = set()


def folder() -> str | None:
    """Return the cache's folder, or None if there is no cache to use."""
    named = paths.tidy(os.environ.get(VARIABLE, ""))
    with suppress(OSError):  # the working directory may have been deleted
        if named and paths.absolute(named) not in _unwritable_folders:
            return paths.absolute(named)
    return None


def recall_or_try(plan: Plan, context: Context) -> Verdict:
    """Return the remembered pass of a plan, or else try the plan."""
    slot = _slot_for(plan, context)
    if slot is None:
        return try_plan(plan, context)
    verdict = _recall(slot, plan) or try_plan(plan, context)
    return verdict._replace(cache_slot=slot)


@contextmanager
def markers(verdicts: Sequence[Verdict]) -> Iterator[bool]:
    """Have the recalled passes forgotten if the host dies within the `with` block.

    Yields False if that cannot be arranged, as on a read-only or full disk. A pass that could never
    be forgotten might kill every later host, so this process then does without the cache.
    """
    with ExitStack() as stack:
        are_marked = True
        for verdict in verdicts:
            if verdict.is_recalled and verdict.cache_slot:
                try:
                    stack.enter_context(verdict.cache_slot.marker())
                except OSError:
                    _unwritable_folders.add(verdict.cache_slot.folder)
                    are_marked = False
        yield are_marked


def remember(verdict: Verdict, host: Host) -> None:
    """Remember a pass, once `host` has survived the load."""
    slot = verdict.cache_slot
    if slot is None or verdict.plan is None:
        return
    with suppress(OSError):
        if not verdict.is_recalled and _may_be_remembered(verdict):
            slot.write(_entry_for(verdict))
        cache_key.note_load(host, verdict.plan, verdict.added)


def _may_be_remembered(verdict: Verdict) -> bool:
    # A library that closes descriptors would close the marker's.
    return not verdict.needs_hosts_state and "descriptors" not in verdict.hazards


def _slot_for(plan: Plan, context: Context) -> Slot | None:
    cache_folder = folder() if context.uses_cache else None
    key = cache_folder and cache_key.for_plan(plan, context.host, context.mirror.is_warm)
    return Slot(cache_folder, key) if cache_folder and key else None


# The entry


def _entry_for(verdict: Verdict) -> object:
    release = verdict.reply(Release) or Release()
    opened_by_check = map(paths.absolute, split_names(release.added))
    opened = list(dict.fromkeys([*verdict.added, *opened_by_check])) or [verdict.candidate.path]
    states = [vars(state) for state in _states_for(opened)]
    result = verdict.added, verdict.hazards, verdict.output, release.version, release.cuda
    return opened, states, result


def _recall(slot: Slot, plan: Plan) -> Verdict | None:
    entry = slot.read()
    if entry is None:
        return None
    opened, states, (added, hazards, output, version, cuda) = entry
    try:
        now, then = _states_for(opened), [FileState(**fields) for fields in states]
    except OSError:
        return None
    if len(now) != len(then) or not all(map(FileState.matches, now, then)):
        return None
    return Verdict(
        plan.candidate,
        plan=plan,
        replies=[Release(version=version, cuda=cuda)],
        output=output,
        hazards=hazards,
        added=added,
        is_recalled=True,
    )


def _states_for(opened: Sequence[str]) -> list[FileState]:
    """Look at the files that a load opened, and at those that the loader would now find for it."""
    binaries = list(filter(None, map(headers.try_read, opened)))
    found = [loader.resolve(name, chain) for name, chain in _searches(binaries).items()]
    return [FileState.read(path) for path in dict.fromkeys([*opened, *filter(None, found)])]


def _searches(binaries: Sequence[Binary]) -> dict[str, tuple[Binary, ...]]:
    """Map each name that a load may search for to its dependents. `binaries` are in load order."""
    searches: dict[str, tuple[Binary, ...]] = {}
    for binary in binaries:
        file_name = loader.name_key(os.path.basename(binary.path))
        chain = (binary, *searches.get(file_name, ()))
        for name in map(loader.name_key, binary.needed):
            searches.setdefault(name, chain)
        if binary is not binaries[0]:  # a constructor may have asked for the file by name
            searches.setdefault(file_name, (binaries[0],))
    # The host has its runtimes already, and nearly every file needs them.
    new_names = {loader.name_key(os.path.basename(binary.path)) for binary in binaries}
    return {
        name: chain
        for name, chain in searches.items()
        if name in new_names or not (loader.is_runtime(name) or loader.is_virtual(name))
    }
