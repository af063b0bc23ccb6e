"""The public calls, and `Loader`.

This module imports only what checks the arguments and starts a child. The engine is imported while
that child starts up, and what a healthy `load` does not need is imported on first use.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from . import already_loaded
from .base.deferred import CoreModule, import_core
from .base.errors import SafeloadError, own_errors_as_unavailable
from .base.results import Attempt as Attempt
from .base.results import Candidate, Conflict, Library, Module, ProbeResult, Report
from .base.shadows import StandardLibraryFirst
from .engine import request
from .engine.children.spawning import head_start
from .engine.request import CheckFunction, Names, Path, Paths, Request, Scope, Targets
from .guarding import Guard

if TYPE_CHECKING:
    from .commands import load as calls
else:
    calls = CoreModule("commands.load")

T = TypeVar("T")
FileKind = Literal["headers", "binary", "static", "bitcode"]


@contextmanager
def _importing() -> Iterator[None]:
    """Cover the import of a part of safeload that is only needed now."""
    import_core("commands.load")
    with own_errors_as_unavailable(), StandardLibraryFirst():
        yield


def load(
    target: Path,
    *,
    search: Paths = (),
    version: str | None = None,
    cuda: int | None = None,
    symbols: Names = (),
    check: CheckFunction | None = None,
    scope: Scope = "local",
    timeout: float | None = None,
    strict: bool | None = None,
) -> Library:
    """Reuse a loaded library, or load the first candidate that passes in a child.

    `target` is a short name, a soname or a path. `search` names folders to try first.
    The library must fit `version` (a PEP 440 specifier) and the `cuda` major, and export `symbols`.
    It must also pass `check`, which is given its `ctypes.CDLL` in the child.
    `timeout` bounds each probe. With `strict`, a library that has a hazard is passed over.

    Raises LoadError if nothing passes, and ProbeUnavailableError if there is no verdict.
    """
    wanted = request.parse(target, search, version, cuda, symbols, check, scope, timeout, strict)
    with head_start(wanted) as child:
        return calls.load(wanted, calls.Pool(first_child=child))


async def aload(
    target: Path,
    *,
    search: Paths = (),
    version: str | None = None,
    cuda: int | None = None,
    symbols: Names = (),
    check: CheckFunction | None = None,
    scope: Scope = "local",
    timeout: float | None = None,
    strict: bool | None = None,
) -> Library:
    """Do what `load` does, without blocking the event loop on a probe.

    Cancelling the call kills the child.
    """
    wanted = request.parse(target, search, version, cuda, symbols, check, scope, timeout, strict)
    return await calls.aload(wanted, calls.Pool())


def probe(
    target: Path,
    *,
    search: Paths = (),
    version: str | None = None,
    cuda: int | None = None,
    symbols: Names = (),
    check: CheckFunction | None = None,
    scope: Scope = "local",
    timeout: float | None = None,
    strict: bool | None = None,
) -> ProbeResult:
    """Say what `load` would do, and load nothing."""
    wanted = request.parse(target, search, version, cuda, symbols, check, scope, timeout, strict)
    return calls.probe_result(calls.dry_run(wanted, calls.Pool()))


def load_all(
    targets: Targets,
    *,
    search: Paths = (),
    cuda: int | None = None,
    scope: Scope = "local",
    timeout: float | None = None,
    strict: bool | None = None,
) -> dict[Any, Library]:
    """Load a set of libraries, once all have passed together.

    `targets` may map each target to its own `version`, `symbols` and `check`.
    """
    wanted = request.parse_many(targets, search, cuda, scope, timeout, strict)
    libraries = calls.load_all(list(wanted.values()), calls.Pool())
    return dict(zip(wanted, libraries, strict=True))


def load_first(
    targets: Targets,
    *,
    search: Paths = (),
    cuda: int | None = None,
    scope: Scope = "local",
    timeout: float | None = None,
    strict: bool | None = None,
) -> Library:
    """Load the first of several targets that works. The arguments are those of `load_all`.

    The result, and the error if no target works, have the attempts on every target that was tried.
    """
    wanted = request.parse_many(targets, search, cuda, scope, timeout, strict)
    if not wanted:
        raise ValueError("targets is empty: name at least one library")
    return calls.load_first(list(wanted.values()), calls.Pool())


def find(target: Path, *, search: Paths = (), cuda: int | None = None) -> list[Candidate]:
    """List the files that a load would try, best first. None of them is opened."""
    wanted = request.parse(target, search, cuda=cuda, timeout=request.DEFAULT_TIMEOUT, strict=False)
    return calls.find(wanted)


def locate(kind: FileKind, name: str) -> Candidate:
    """Find NVIDIA's headers, a tool, or a static or bitcode library.

    The installation of a library that is already loaded is preferred.
    """
    request.require_supported()
    with _importing():
        from .commands.locate import locate_all
    with own_errors_as_unavailable(TypeError, ValueError):
        return locate_all(kind, name, request.parse_cuda(None))[0]


def loaded(pid: int | None = None) -> list[Module]:
    """List the libraries in this process, or in another, which is neither stopped nor entered."""
    modules = _modules_of(pid)
    with _importing():
        from .commands.loaded import with_owners
    with own_errors_as_unavailable():
        return with_owners(modules)


def _modules_of(pid: int | None) -> list[Module]:
    request.require_supported()
    if pid is None:
        pid = os.getpid()
    if not isinstance(pid, int) or isinstance(pid, bool):
        raise TypeError(f"pid must be an integer, not {pid!r}")
    if pid <= 0:
        raise ValueError(f"pid must be positive, not {pid}")
    with own_errors_as_unavailable():
        try:
            return already_loaded.modules(pid)
        except ProcessLookupError:
            raise SafeloadError(f"there is no running process with the id {pid}") from None
        except PermissionError:
            raise SafeloadError(
                f"permission to read process {pid} is denied: run this as its user, or as root"
            ) from None


def conflicts(pid: int | None = None) -> list[Conflict]:
    """List the problems among the libraries of this process, or of another. Errors come first."""
    modules = _modules_of(pid)
    with _importing():
        from .commands.conflicts import conflicts_of_process
    with own_errors_as_unavailable():
        return [each.to_conflict() for each in conflicts_of_process(pid or os.getpid(), modules)]


def check_environment(
    packages: Names = (),
    *,
    strict: bool | None = None,
    imports: Names = (),
    gpus: Names = (),
    driver: str | None = None,
) -> Report:
    """Check that the installed packages' native code works. Nothing is loaded in this process.

    `packages` names the distributions to check; the default is all that have native code.
    `imports` names further modules to import, such as the program's own.
    `gpus` and `driver` name another machine to judge for, as ["A100"] and "535".
    The report is `ok` unless it has an error or, with `strict`, a warning.
    """
    request.require_supported()
    names = request.parse_names(packages, "packages")
    modules = request.parse_names(imports, "imports")
    is_strict, timeout = request.parse_strict(strict), request.parse_timeout(None)
    with _importing():
        from .commands.check import check
        from .commands.machines import Machine
    machine = Machine(request.parse_names(gpus, "gpus"), driver)
    with own_errors_as_unavailable(ValueError):
        return check(names, modules, is_strict, timeout, machine).report


def guard(*, strict: bool | None = None, timeout: float | None = None) -> Guard:
    """From now on, open every extension module and ctypes or cffi library in a child first.

    A file that is damaged, or that crashes, hangs or exits there, is not opened here. Its import
    raises UnsafeImportError instead, and ctypes and cffi raise LoadError.
    With `strict`, nothing is opened that has not passed without a hazard.
    """
    with _importing():
        from .guarding.guard import resolve, start
    request.require_supported()
    return start(resolve(strict, timeout))


def import_module(name: str, *, timeout: float | None = None) -> ModuleType:
    """Import a module, once it has been imported in a child that mirrors this process.

    Raises UnsafeImportError if it crashed, hung or exited there, or the loader refused it.
    """
    return _import_module(name, calls.Pool(), None, timeout)


def _import_module(
    name: str, pool: calls.Pool, strict: bool | None, timeout: float | None
) -> ModuleType:
    with _importing():
        from .guarding.imports import guarded_import
    request.require_supported()
    return guarded_import(name, pool, strict, timeout)


def run_isolated(
    func: Callable[..., T],
    *args: Any,
    load: Targets = (),
    timeout: float | None = None,
) -> T:
    """Call `func(*args)` in a fresh process, after loading the `load` targets there.

    Raises what `func` raises, or ChildDiedError if the process crashes or outlasts `timeout`.
    """
    with _importing():
        from .commands import isolated
    recipe = isolated.Recipe.parse(load, timeout)
    result: T = isolated.run_isolated(isolated.PickledCall.of(func, args, {}), recipe)
    return result


class Loader:
    """Pays for mirroring the host once for a run of loads. Threads may share a Loader.

    `search`, `cuda`, `timeout` and `strict` are defaults for its calls.
    A call's own `search` comes first.
    The child ends on `close`, after `idle` seconds without a call, and with this process.
    """

    def __init__(
        self,
        search: Paths = (),
        cuda: int | None = None,
        timeout: float | None = None,
        idle: float = 60,
        *,
        strict: bool | None = None,
    ) -> None:
        self._defaults = {"cuda": cuda, "timeout": timeout, "strict": strict}
        self._search = request.parse(
            "any", search, cuda=cuda, timeout=timeout, strict=strict
        ).search
        self._pool = calls.Pool(request.parse_seconds(idle, "idle"))

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the child. The libraries stay loaded, and each later call starts its own child."""
        self._pool.close()

    def load(self, target: Path, **keywords: Any) -> Library:
        """Do what `safeload.load` does, with the warm child."""
        return calls.load(self._parse(target, **keywords), self._pool)

    async def aload(self, target: Path, **keywords: Any) -> Library:
        """Do what `safeload.aload` does, with the warm child."""
        return await calls.aload(self._parse(target, **keywords), self._pool)

    def probe(self, target: Path, **keywords: Any) -> ProbeResult:
        """Do what `safeload.probe` does. The child then holds more than the host, so it ends.

        That exit can show the hazard `fails-at-exit`, which `Loader.load` would not see.
        """
        return calls.probe_result(calls.dry_run(self._parse(target, **keywords), self._pool))

    def load_all(
        self,
        targets: Targets,
        *,
        search: Paths = (),
        cuda: int | None = None,
        scope: Scope = "local",
        timeout: float | None = None,
        strict: bool | None = None,
    ) -> dict[Any, Library]:
        """Do what `safeload.load_all` does, with the warm child."""
        keywords = self._with_defaults(search=search, cuda=cuda, timeout=timeout, strict=strict)
        wanted = request.parse_many(targets, scope=scope, **keywords)
        libraries = calls.load_all(list(wanted.values()), self._pool)
        return dict(zip(wanted, libraries, strict=True))

    def import_module(self, name: str, *, timeout: float | None = None) -> ModuleType:
        """Do what `safeload.import_module` does. The child keeps the imports for the next call."""
        keywords = self._with_defaults(timeout=timeout)
        return _import_module(name, self._pool, keywords["strict"], keywords["timeout"])

    def _parse(self, target: Path, **keywords: Any) -> Request:
        unknown = keywords.keys() - {*request.SHARED_KEYS, *request.MEMBER_KEYS}
        if unknown:
            raise TypeError(f"Loader got an unexpected keyword argument {min(unknown)!r}")
        return request.parse(target, **self._with_defaults(**keywords))

    def _with_defaults(self, **keywords: Any) -> dict[str, Any]:
        keywords["search"] = request.parse_search(keywords.get("search")) + self._search
        for name, default in self._defaults.items():
            if keywords.get(name) is None:
                keywords[name] = default
        return keywords
