"""The cache's key: a digest of what a pass rests on, as far as that is known before the probe."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import source_hash

from ... import catalog
from ...base import __version__, paths
from ...base.files import FileState
from ...base.modules import module_path
from ...base.record import Record
from ...steps import PROTOCOL_VERSION
from ...steps.health import Health
from ...system import headers, loader, machine, native
from ..host import Host
from ..planning.plan import Plan
from ..state import state
from ..trial.opinions import Context

# The prefixes of the variables that common runtimes read in their constructors.
_RUNTIME_VARIABLES = ("OMP_", "GOMP_", "OPENBLAS_")
_STANDARD_FOLDERS = ("lib-dynload", "DLLs")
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
            _libraries(host).bearing_on(plan.candidate.path),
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
    return _digest((interpreter, machine.kernel_version(), machine.processor_features(), drivers))


def _settings() -> object:
    environment, dll_directories = loader.child_settings(preloaded=())  # those count as libraries
    prefixes = (*loader.VARIABLE_PREFIXES, *catalog.variable_prefixes(), *_RUNTIME_VARIABLES)
    variables = sorted([each for each in environment.items() if each[0].startswith(prefixes)])
    return variables, dll_directories, native.thread_stack_size(), machine.memory_limits()


class _Libraries(Record):
    """The host's libraries, as far as they can affect a load.

    Extension modules are local, and programs import them in an order that varies from run to run:
    SciPy, for one, imports NumPy's parts in the order of a set. So the modules of another package
    count only as that package, and those of the candidate's own package do not count. A library
    that modules have brought in counts if the candidate needs it.
    """

    in_order: str = ""  # a digest of all the others, with their scope
    packages: tuple[tuple[str, object], ...] = ()  # each one's folder, and its first module
    brought_in: tuple[tuple[str, object], ...] = ()  # each dependency's name, and its file

    def plus(self, file: FileState, binding: object, is_imported: bool) -> _Libraries:
        if not is_imported:
            return self._replace(in_order=_digest((self.in_order, file.lasting_part, binding)))
        if not file.path.endswith(_MODULE_SUFFIXES):
            binary = headers.try_read(file.path)
            name = loader.name_key(binary.name if binary else file.path)
            return self._replace(brought_in=(*self.brought_in, (name, file.lasting_part)))
        package = _package_folder(file.path)
        if package is None or package in dict(self.packages):
            return self
        return self._replace(packages=(*self.packages, (package, file.lasting_part)))

    def bearing_on(self, candidate: str) -> object:
        binary, own = headers.try_read(candidate), _package_folder(candidate)
        needed = set(map(loader.name_key, binary.needed if binary else ()))
        return (
            self.in_order,
            sorted([each for each in self.packages if each[0] != own]),
            sorted([each for each in self.brought_in if each[0] in needed]),
        )


def _package_folder(path: str) -> str | None:
    """Return the top-level package that a file is in, or None for a standard module."""
    folder = os.path.dirname(path)
    if os.path.basename(folder) in _STANDARD_FOLDERS:
        return None
    return _top_package_of(folder) or path


@functools.cache
def _top_package_of(folder: str) -> str | None:
    """Return the ancestor of a folder that lies directly in an entry of `sys.path`, if any."""
    sites = set(module_path())
    while folder not in sites and (parent := os.path.dirname(folder)) != folder:
        if parent in sites:
            return folder
        folder = parent
    return None


def _libraries(host: Host) -> _Libraries:
    """Digest the host's libraries. Raises OSError if the file of one is gone."""
    counts = tuple(host.change_counts or ())
    known: _Libraries | None = state.library_digest.get(counts)
    if known:
        return known
    modules = [library for library in host.loaded if library.path.endswith(_MODULE_SUFFIXES)]
    imported = {each.path for each in host.with_dependencies(modules) if not each.is_global}
    result = _Libraries()
    for library in host.loaded:
        if library.deleted:
            raise FileNotFoundError(library.path)
        binding = (library.rank, library.is_lazy, library.preloaded) if library.is_global else None
        result = result.plus(FileState.read(library.path), binding, library.path in imported)
    state.library_digest.clear()
    state.library_digest[counts] = result
    return result


def note_load(host: Host, plan: Plan, added: Sequence[FileState]) -> None:
    """Derive the digest of the libraries after a load, so that the next load need not list them.

    Listing them at every load would make a guarded start-up quadratic. The digest is filed under
    the counts that the loader has if just these files were added, in the local scope. After any
    other change the counts differ, and the libraries are listed again.
    """
    counts = tuple(host.change_counts or ())
    result = state.library_digest.pop(counts, None)
    if result is None or plan.is_global or not added:
        return
    is_imported = added[0].path.endswith(_MODULE_SUFFIXES)
    for each in added:
        result = result.plus(each, None, is_imported)
    state.library_digest[(counts[0] + len(added), *counts[1:])] = result
