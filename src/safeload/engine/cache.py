"""SAFELOAD_CACHE: one step in front of `try_plan`, which skips a probe that has passed before.

A pass rests on two things. The key has what is known before the probe: the machine, the host's
settings and libraries, and the plan. The entry has what only the probe shows: the files that the
load opened. Those files, and the files that the loader would now find first, must be unchanged.

The cache never chooses a file. Any doubt is a miss, and a miss only costs the probe.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from .. import catalog
from ..base import __version__, files, paths
from ..base.record import Record
from ..steps import PROTOCOL_VERSION, split_names
from ..steps.health import Health, Release
from ..system import headers, loader, process
from ..system.binary import Binary
from .cache_folder import Slot, digest
from .host import Host
from .plan import Plan
from .trial import Context, try_plan
from .verdict import Verdict

VARIABLE = "SAFELOAD_CACHE"
_HEAD_SIZE = 4096  # a linker puts its build id there
_NANOSECONDS = 10**9
# The prefixes of the variables that common runtimes read in their constructors.
_RUNTIME_VARIABLES = ("OMP_", "GOMP_", "OPENBLAS_")

_unwritable_folders: set[str] = set()
# The digest of the host's libraries, by the loader's counts at that moment. It has one item.
_libraries_digests: dict[tuple[int, ...], str] = {}


class FileState(Record):
    """What shows that a file is unchanged, even after it was copied into an image."""

    path: str
    size: int
    head: str
    mtime_ns: int
    identity: files.Identity
    ctime_ns: int

    @classmethod
    def read(cls, path: str) -> FileState:
        """Look at a file, or raise OSError."""
        status, head = os.stat(paths.long(path)), files.contents(paths.long(path), _HEAD_SIZE)
        identity = status.st_dev, status.st_ino
        return cls(
            path, status.st_size, digest(head), status.st_mtime_ns, identity, status.st_ctime_ns
        )

    @property
    def lasting_part(self) -> object:
        """The part that a copy keeps. An image's layer keeps only the whole seconds of a time."""
        return self.path, self.size, self.head, self.mtime_ns // _NANOSECONDS

    def matches(self, earlier: FileState) -> bool:
        """Say whether this is the earlier file, untouched, or a copy of that file."""
        if self.identity == earlier.identity:
            return self == earlier
        has_same_time = self.mtime_ns == earlier.mtime_ns or self.mtime_ns % _NANOSECONDS == 0
        return has_same_time and self.lasting_part == earlier.lasting_part


def folder() -> str | None:
    """Return the cache's folder, or None if there is no cache to use."""
    named = paths.tidy(os.environ.get(VARIABLE, ""))
    with suppress(OSError):  # the working directory may have been deleted
        if named and paths.absolute(named) not in _unwritable_folders:
            return paths.absolute(named)
    return None


def recall_or_try(plan: Plan, context: Context) -> Verdict:
    """Return the remembered pass of a plan, or else try the plan."""
    slot = _slot_for(plan, context) if context.uses_cache else None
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
    if slot is None:
        return
    with suppress(OSError):
        if not verdict.is_recalled and _may_be_remembered(verdict):
            slot.write(_entry_for(verdict))
        _predict_libraries(host, slot, verdict.added)


def _may_be_remembered(verdict: Verdict) -> bool:
    # A library that closes descriptors would close the marker's.
    return not verdict.needs_hosts_state and "descriptors" not in verdict.hazards


# The key


def _slot_for(plan: Plan, context: Context) -> Slot | None:
    """Return the place of a plan's pass. None if the pass rests on more than a key can hold."""
    host, cache_folder = context.host, folder()
    plans = (*host.plans, plan)
    has_check = any(not isinstance(step, Health) for each in plans for step in each.checks)
    if cache_folder is None or has_check or not host.is_this_process:
        return None
    try:
        earlier_files = [binary.path for each in host.plans for binary in each.files]
        facts = (
            _machine(),
            _settings(host),
            _libraries(host),
            [FileState.read(path).lasting_part for path in earlier_files],
            [(each.candidate.path, each.steps) for each in plans],
            context.mirror.is_warm,  # a warm child shows no `fails-at-exit`
        )
    except OSError:
        return None
    return Slot(cache_folder, digest(facts))


@functools.cache
def _machine() -> str:
    interpreter = sys.version, sys.executable, __version__, PROTOCOL_VERSION
    drivers = [
        (version, library and FileState.read(paths.real(library)).lasting_part)
        for version, library in catalog.drivers()
    ]
    return digest((interpreter, process.kernel_version(), process.processor_features(), drivers))


def _settings(host: Host) -> object:
    settings = host.settings()
    prefixes = (*loader.VARIABLE_PREFIXES, *catalog.variable_prefixes(), *_RUNTIME_VARIABLES)
    variables = sorted(
        each for each in settings.environment.items() if each[0].startswith(prefixes)
    )
    return variables, settings.dll_directories, settings.stack_size, process.memory_limits()


def _libraries(host: Host) -> str:
    """Digest the host's libraries, with their order and scope. Raises OSError if one is gone."""
    counts = tuple(host.change_counts or ())
    if known := _libraries_digests.get(counts):
        return known
    facts = []
    for library in host.loaded:
        if library.deleted:
            raise FileNotFoundError(library.path)
        binding = library.is_global, library.rank, library.is_lazy, library.aliases
        facts.append((FileState.read(library.path).lasting_part, binding))
    return digest(facts)


def _predict_libraries(host: Host, slot: Slot, added: Sequence[str]) -> None:
    """Derive the digest of the libraries after a load, so that the next load need not list them.

    Listing them at every load would make a guarded start-up quadratic. The digest is filed under
    the counts that the loader has if just these files were added, in the local scope. After any
    other change the counts differ, and the libraries are listed again.
    """
    if host.change_counts and added:
        loads, *other_counts = host.change_counts
        new_digest = digest((slot.key, [FileState.read(path).lasting_part for path in added]))
        _libraries_digests.clear()
        _libraries_digests[(loads + len(added), *other_counts)] = new_digest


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
