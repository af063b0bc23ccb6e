"""The cache's key: a digest of what a pass rests on, as far as that is known before the probe."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import source_hash

from .. import catalog
from ..base import __version__, files, paths
from ..base.record import Record
from ..steps import PROTOCOL_VERSION
from ..steps.health import Health
from ..system import loader, process
from .host import Host
from .plan import Plan

_HEAD_SIZE = 4096  # a linker puts its build id there
_NANOSECONDS = 10**9
# The prefixes of the variables that common runtimes read in their constructors.
_RUNTIME_VARIABLES = ("OMP_", "GOMP_", "OPENBLAS_")
# A bare ".so" may be any library's.
_MODULE_SUFFIXES = tuple([suffix for suffix in EXTENSION_SUFFIXES if suffix != ".so"])


def _digest(facts: object) -> str:
    """Hash some plain data. `hashlib` would load the system's OpenSSL into the host."""
    return source_hash(ascii(facts).encode()).hex()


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
            path, status.st_size, _digest(head), status.st_mtime_ns, identity, status.st_ctime_ns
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


def for_plan(plan: Plan, host: Host, is_warm: bool) -> str | None:
    """Return a plan's key, or None if its pass would rest on more than a key can hold."""
    plans = (*host.plans, plan)
    has_callers_check = any(not isinstance(step, Health) for each in plans for step in each.checks)
    if has_callers_check or not host.is_this_process:
        return None
    try:
        earlier_files = [binary.path for each in host.plans for binary in each.files]
        facts = (
            _machine(),
            _settings(host),
            _libraries(host),
            [FileState.read(path).lasting_part for path in earlier_files],
            [(each.candidate.path, each.steps) for each in plans],
            is_warm,  # a warm child cannot show the hazard `fails-at-exit`
        )
    except OSError:
        return None
    return _digest(facts)


@functools.cache
def _machine() -> str:
    interpreter = sys.version, sys.executable, __version__, PROTOCOL_VERSION
    drivers = [
        (version, library and FileState.read(paths.real(library)).lasting_part)
        for version, library in catalog.drivers()
    ]
    return _digest((interpreter, process.kernel_version(), process.processor_features(), drivers))


def _settings(host: Host) -> object:
    settings = host.settings()
    prefixes = (*loader.VARIABLE_PREFIXES, *catalog.variable_prefixes(), *_RUNTIME_VARIABLES)
    variables = sorted(
        each for each in settings.environment.items() if each[0].startswith(prefixes)
    )
    return variables, settings.dll_directories, settings.stack_size, process.memory_limits()


class _Libraries(Record):
    """A digest of the host's libraries, with their scope and their order.

    The order among local extension modules and their dependencies is left out. That order can vary
    from run to run: SciPy, for one, imports NumPy's parts in the order of a set.
    """

    in_order: str = ""
    imported: int = 0  # a sum of digests

    def plus(self, facts: object, is_imported: bool) -> _Libraries:
        if is_imported:
            return _Libraries(self.in_order, self.imported + int(_digest(facts), 16))
        return _Libraries(_digest((self.in_order, facts)), self.imported)


# The latest digest, by the loader's counts at that moment.
_known_libraries: dict[tuple[int, ...], _Libraries] = {}


def _libraries(host: Host) -> _Libraries:
    """Digest the host's libraries. Raises OSError if the file of one is gone."""
    counts = tuple(host.change_counts or ())
    if known := _known_libraries.get(counts):
        return known
    modules = [library for library in host.loaded if library.path.endswith(_MODULE_SUFFIXES)]
    imported = {each.path for each in host.with_dependencies(modules) if not each.is_global}
    result = _Libraries()
    for library in host.loaded:
        if library.deleted:
            raise FileNotFoundError(library.path)
        binding = library.is_global, library.rank, library.is_lazy, library.aliases
        facts = FileState.read(library.path).lasting_part, binding
        result = result.plus(facts, library.path in imported)
    _known_libraries.clear()
    _known_libraries[counts] = result
    return result


def note_load(host: Host, plan: Plan, added: Sequence[str]) -> None:
    """Derive the digest of the libraries after a load, so that the next load need not list them.

    Listing them at every load would make a guarded start-up quadratic. The digest is filed under
    the counts that the loader has if just these files were added, in the local scope. After any
    other change the counts differ, and the libraries are listed again.
    """
    counts = tuple(host.change_counts or ())
    result = _known_libraries.pop(counts, None)
    if result is None or plan.is_global or not added:
        return
    is_imported = added[0].endswith(_MODULE_SUFFIXES)
    for path in added:
        result = result.plus((FileState.read(path).lasting_part, plan.opens[-1].flags), is_imported)
    _known_libraries[(counts[0] + len(added), *counts[1:])] = result
