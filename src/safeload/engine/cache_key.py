"""The cache's key: a digest of what a pass rests on, as far as that is known before the probe."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import source_hash

from .. import catalog
from ..base import __version__, paths
from ..base.files import FileState
from ..base.record import Record
from ..steps import PROTOCOL_VERSION
from ..steps.health import Health
from ..system import loader, native, process
from .host import Host
from .plan import Plan
from .trial import Context

# The prefixes of the variables that common runtimes read in their constructors.
_RUNTIME_VARIABLES = ("OMP_", "GOMP_", "OPENBLAS_")
# A bare ".so" may be any library's.
_MODULE_SUFFIXES = tuple([suffix for suffix in EXTENSION_SUFFIXES if suffix != ".so"])


def _digest(facts: object) -> str:
    """Hash some plain data. `hashlib` would load the system's OpenSSL into the host."""
    return source_hash(ascii(facts).encode()).hex()


def for_plan(plan: Plan, context: Context) -> str | None:
    """Return a plan's key, or None if its pass would rest on more than a key can hold."""
    host = context.host
    plans = (*host.plans, plan)
    has_callers_check = any(not isinstance(step, Health) for each in plans for step in each.checks)
    if has_callers_check or not host.is_this_process:
        return None
    try:
        earlier_files = [binary.path for each in host.plans for binary in each.files]
        facts = (
            _machine(),
            _settings(),
            _libraries(host),
            [FileState.read(path).lasting_part for path in earlier_files],
            [(each.candidate.path, each.steps) for each in plans],
            context.timeout,
            context.mirror.is_warm,  # a warm child's exit is not checked for `fails-at-exit`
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


def _settings() -> object:
    environment, dll_directories = loader.child_settings(preloaded=())  # those count as libraries
    prefixes = (*loader.VARIABLE_PREFIXES, *catalog.variable_prefixes(), *_RUNTIME_VARIABLES)
    variables = sorted([each for each in environment.items() if each[0].startswith(prefixes)])
    return variables, dll_directories, native.thread_stack_size(), process.memory_limits()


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


# The latest digest alone, under the loader's counts at that moment.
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
        binding = (
            library.is_global,
            library.rank,
            library.is_lazy,
            library.preloaded,
            library.aliases,
        )
        facts = FileState.read(library.path).lasting_part, binding
        result = result.plus(facts, library.path in imported)
    _known_libraries.clear()
    _known_libraries[counts] = result
    return result


def note_load(host: Host, plan: Plan, added: Sequence[FileState]) -> None:
    """Derive the digest of the libraries after a load, so that the next load need not list them.

    Listing them at every load would make a guarded start-up quadratic. The digest is filed under
    the counts that the loader has if just these files were added, in the local scope. After any
    other change the counts differ, and the libraries are listed again.
    """
    counts = tuple(host.change_counts or ())
    result = _known_libraries.pop(counts, None)
    if result is None or plan.is_global or not added:
        return
    is_imported = added[0].path.endswith(_MODULE_SUFFIXES)
    for state in added:
        result = result.plus((state.lasting_part, plan.opens[-1].flags), is_imported)
    _known_libraries[(counts[0] + len(added), *counts[1:])] = result
