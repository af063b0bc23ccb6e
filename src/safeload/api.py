"""The public calls. What a healthy `load` does not need is imported on first use."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType

from . import already_loaded
from .base.errors import SafeloadError, own_errors_as_unavailable
from .base.lazy import LazyModule
from .base.results import Candidate, Conflict, Library, Module, ProbeResult, Report
from .catalog.search import best_first, cuda_of_path
from .engine import calls, request
from .engine.host import HostSnapshot
from .engine.mirror import Mirror
from .guarding import Guard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .base import hints as hints
else:
    hints = LazyModule("safeload.base.hints")


def load(
    target: hints.Path,
    *,
    search: hints.Paths = (),
    version: str | None = None,
    cuda: int | None = None,
    symbols: hints.Names = (),
    check: hints.CheckFunction | None = None,
    scope: hints.Scope = "local",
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
    library = calls.already_met(wanted)
    if library is None:
        with Mirror() as mirror:
            (library,) = calls.load_all([wanted], mirror)
    return library


async def aload(
    target: hints.Path,
    *,
    search: hints.Paths = (),
    version: str | None = None,
    cuda: int | None = None,
    symbols: hints.Names = (),
    check: hints.CheckFunction | None = None,
    scope: hints.Scope = "local",
    timeout: float | None = None,
    strict: bool | None = None,
) -> Library:
    """Do what `load` does, without blocking the event loop on a probe.

    Cancelling the call kills the child.
    """
    with own_errors_as_unavailable():
        from .engine.background import load_in_thread
    wanted = request.parse(target, search, version, cuda, symbols, check, scope, timeout, strict)
    return calls.already_met(wanted) or await load_in_thread(wanted, Mirror())


def probe(
    target: hints.Path,
    *,
    search: hints.Paths = (),
    version: str | None = None,
    cuda: int | None = None,
    symbols: hints.Names = (),
    check: hints.CheckFunction | None = None,
    scope: hints.Scope = "local",
    timeout: float | None = None,
    strict: bool | None = None,
) -> ProbeResult:
    """Say what `load` would do, and load nothing."""
    wanted = request.parse(target, search, version, cuda, symbols, check, scope, timeout, strict)
    with Mirror() as mirror:
        return calls.probe_result(calls.dry_run(wanted, mirror))


def load_all(
    targets: hints.Targets,
    *,
    search: hints.Paths = (),
    cuda: int | None = None,
    scope: hints.Scope = "local",
    timeout: float | None = None,
    strict: bool | None = None,
) -> dict[hints.Any, Library]:
    """Load a set of libraries, once all have passed together.

    `targets` may map each target to its own `version`, `symbols` and `check`.
    """
    wanted = request.parse_many(targets, search, cuda, scope, timeout, strict)
    with Mirror() as mirror:
        libraries = calls.load_all(list(wanted.values()), mirror)
    return dict(zip(wanted, libraries, strict=True))


def load_first(
    targets: hints.Targets,
    *,
    search: hints.Paths = (),
    cuda: int | None = None,
    scope: hints.Scope = "local",
    timeout: float | None = None,
    strict: bool | None = None,
) -> Library:
    """Load the first of several targets that works. The arguments are those of `load_all`.

    The result, and the error if no target works, have the attempts on every target that was tried.
    """
    with own_errors_as_unavailable():
        from .engine import first
    wanted = request.parse_many(targets, search, cuda, scope, timeout, strict)
    if not wanted:
        raise ValueError("targets is empty: name at least one library")
    with Mirror() as mirror:
        return first.load_first(list(wanted.values()), mirror)


def find(
    target: hints.Path, *, search: hints.Paths = (), cuda: int | None = None
) -> list[Candidate]:
    """List the files that a load would try, best first. None of them is opened."""
    wanted = request.parse(target, search, cuda=cuda, timeout=request.DEFAULT_TIMEOUT, strict=False)
    with own_errors_as_unavailable():
        if wanted.cuda is None:
            loaded_majors = HostSnapshot.take().cuda_majors()
            return list(best_first(wanted.target, wanted.search, loaded_majors))
        found = best_first(wanted.target, wanted.search, [wanted.cuda])
        return [each for each in found if cuda_of_path(each.path) in (None, wanted.cuda)]


def locate(kind: hints.FileKind, name: str) -> Candidate:
    """Find NVIDIA's headers, a tool, or a static or bitcode library.

    The installation of a library that is already loaded is preferred.
    """
    request.require_supported()
    with own_errors_as_unavailable():
        from .commands.locate import locate_all

        return locate_all(kind, name, request.parse_cuda(None))[0]


def loaded(pid: int | None = None) -> list[Module]:
    """List the libraries in this process, or in another, which is neither stopped nor entered."""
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
    modules = loaded(pid)
    with own_errors_as_unavailable():
        from .commands.conflicts import conflicts_of_process

        return conflicts_of_process(pid or os.getpid(), modules)


def check_environment(packages: hints.Names = (), *, strict: bool | None = None) -> Report:
    """Check that the installed packages' native code works. Nothing is loaded in this process.

    `packages` names the distributions to check; the default is all that have native files.
    The report is `ok` unless it has an error or, with `strict`, a warning.
    """
    request.require_supported()
    names = request.parse_names(packages, "packages")
    is_strict, timeout = request.parse_strict(strict), request.parse_timeout(None)
    with own_errors_as_unavailable():
        from .commands.check import check

        return check(names, is_strict, timeout)


def guard(*, strict: bool | None = None, timeout: float | None = None) -> Guard:
    """From now on, open every extension module and ctypes or cffi library in a child first.

    A file that is damaged, or that crashes, hangs or exits there, is not opened here. Its import
    raises UnsafeImportError instead, and ctypes and cffi raise LoadError.
    With `strict`, nothing is opened that has not passed without a hazard.
    """
    with own_errors_as_unavailable():
        from .guarding import policy
    request.require_supported()
    return policy.guard_process(policy.resolve(strict, timeout))


def import_module(name: str, *, timeout: float | None = None) -> ModuleType:
    """Import a module, once it has been imported in a child that mirrors this process.

    Raises UnsafeImportError if it crashed, hung or exited there, or the loader refused it.
    """
    with own_errors_as_unavailable():
        from .guarding.imports import guarded_import
    request.require_supported()
    return guarded_import(name, Mirror(), None, timeout)


def run_isolated(
    func: Callable[..., hints.T],
    *args: hints.Any,
    load: hints.Targets = (),
    timeout: float | None = None,
) -> hints.T:
    """Call `func(*args)` in a fresh process, after loading the `load` targets there.

    Raises what `func` raises, or ChildDiedError if the process crashes or outlasts `timeout`.
    """
    with own_errors_as_unavailable():
        from .commands.isolated import call_in_fresh_process
    if not callable(func):
        raise TypeError(f"func must be a function, not {func!r}")
    seconds = None if timeout is None else request.parse_seconds(timeout, "timeout")
    return call_in_fresh_process(func, args, request.parse_many(load).values(), seconds)
