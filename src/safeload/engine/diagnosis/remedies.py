"""Proposes the remedies for a failure that a child can try, and tries them.

A remedy is an order, a scope, a preload, a folder or a variable. `advice` offers one only if the
load has passed with it.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ... import catalog
from ...already_loaded import LoadedLibrary
from ...base import causes, files
from ...base.errors import ProbeUnavailableError
from ...base.results import Candidate
from ...catalog import owners
from ...steps import Step
from ...steps.opening import Replayed
from ...system import headers, loader, machine
from ...system.binary import BadBinary, Binary
from ..children import replay
from ..host import Host
from ..planning import planner
from ..planning.dependencies import DependencyFinder
from ..planning.plan import Plan
from ..trial import outcomes
from ..trial.opinions import Context, try_plan
from ..verdict import Remedy, Verdict

_MAX_COPIES = 3  # that are tried in place of one library
_SPARE_TLS = 16384  # bytes, for the libraries that are loaded before and after one
_POOLS = ("OMP", "OPENBLAS", "MKL", "RAYON")
ONE_THREAD_PER_POOL = Remedy(variables=tuple([(f"{pool}_NUM_THREADS", "1") for pool in _POOLS]))
# The libraries that a file most often uses without declaring them.
_COMMONLY_UNDECLARED = (
    *("libm.so.6", "libmvec.so.1", "librt.so.1", "libdl.so.2", "libpthread.so.0", "libutil.so.1"),
    *("libresolv.so.2", "libgcc_s.so.1", "libstdc++.so.6", "libatomic.so.1", "libgomp.so.1"),
    *("libgfortran.so.5", "libz.so.1", "libbz2.so.1", "liblzma.so.5", "libcrypt.so.1"),
    *("libuuid.so.1", "libcrypto.so.3", "libssl.so.3", "libblas.so.3", "liblapack.so.3"),
)


# What the installed files show


def with_installed_copies(verdict: Verdict, host: Host) -> Verdict:
    """Add to a failure what other installed files show: which library lacks a symbol, or is where.

    `host` is the process in which the load has failed.
    """
    cause = verdict.cause
    if isinstance(cause, causes.MissingDependency) and not os.path.dirname(cause.name):
        return verdict._replace(cause=_locate_missing(cause, verdict.plan, host))
    if isinstance(cause, causes.UndefinedSymbol) and cause.provider is None and verdict.plan:
        # An import with no version names no library. Another copy of one may have the symbol.
        for dependent, provider in verdict.plan.bindings:
            is_suspect = dependent.path == cause.dependent and not loader.is_runtime(provider.name)
            if is_suspect and next(_better_copies(cause, provider.path, verdict.plan), None):
                cause = cause._replace(provider=provider.path)
                return verdict._replace(cause=cause, culprit=host.library_named(provider.path))
    return verdict


def with_next_missing(verdict: Verdict, result: Verdict, host: Host) -> Verdict | None:
    """Widen a failure, if a remedy has led an import on to a load that lacks other libraries."""
    first, second = verdict.cause, with_installed_copies(result, host).cause
    if not (
        isinstance(first, causes.MissingDependency) and isinstance(second, causes.MissingDependency)
    ):
        return None
    absent, elsewhere = first.absent + second.absent, first.elsewhere + second.elsewhere
    wider = first._replace(absent=_unique(absent), elsewhere=_unique(elsewhere))
    return verdict._replace(cause=wider).with_diagnosis(remedies=()) if wider != first else None


def _locate_missing(
    cause: causes.MissingDependency, plan: Plan | None, host: Host
) -> causes.MissingDependency:
    """Look for every library that a load lacks, and for every library that those lack in turn.

    The loader reports only the first. A fix for that one alone would lead to the next error.
    """
    missing: list[tuple[Binary | None, str]] = [*plan.missing] if plan else []
    if cause.name not in [name for _, name in missing]:
        missing.insert(0, (None, cause.name))
    absent, elsewhere = [], []
    for dependent, name in missing:
        copy = next(_finder_of(plan).copies(name, dependent), None)
        if copy is None:
            absent.append(name)
            continue
        with suppress(causes.Unusable):
            own_plan = _plan_load(copy.path, False, host)
            elsewhere += [call.path for call in own_plan.opens if not call.is_global]
            absent += [each for _, each in own_plan.missing]
    return cause._replace(absent=_unique(absent), elsewhere=_unique(elsewhere))


def _better_copies(cause: causes.Cause, provider: str, plan: Plan) -> Iterator[Binary]:
    """Yield the other copies of a dependency that have the symbol, or that break no rule."""
    in_use = headers.try_read(provider)
    dependent_path, symbol = "", None
    if isinstance(cause, causes.UndefinedSymbol):
        dependent_path, symbol = cause.dependent, cause.symbol
    elif isinstance(cause, causes.BrokenRule):
        dependent_path = cause.problem.paths[0]
    dependent = headers.try_read(dependent_path)
    if in_use is None:
        return
    for copy in _finder_of(plan).copies(in_use.name, dependent):
        is_forbidden = dependent and any(catalog.binding_conflicts([(dependent, copy)]))
        if copy.identity != in_use.identity and _defines(copy, symbol) and not is_forbidden:
            yield copy


def _likely_definers(cause: causes.UndefinedSymbol, host: Host) -> Iterator[str]:
    """Yield the libraries that define a symbol which a file uses without declaring its library.

    They are looked for in the file's package, among common system libraries, and among the
    libraries that are loaded in the local scope.
    """
    owner = owners.installer_of(cause.dependent)
    paths = itertools.chain(
        [file.path for file in owner.package.files] if owner else [],
        filter(None, map(loader.resolve, _COMMONLY_UNDECLARED)),
        (library.path for library in host.libraries if not library.is_global),
    )
    for library in filter(None, map(headers.try_read, dict.fromkeys(paths))):
        if library.path != cause.dependent and _defines(library, cause.symbol):
            yield library.path


def _defines(library: Binary, symbol: str | None) -> bool:
    try:
        return library.is_library and not library.missing_exports([symbol] if symbol else [])
    except BadBinary:
        return False


def _finder_of(plan: Plan | None) -> DependencyFinder:
    return DependencyFinder(plan.finder.search if plan else ())


def _plan_load(path: str, is_global: bool, host: Host) -> Plan:
    """Plan what `safeload.load(path)` would do. Raises Unusable."""
    finder = DependencyFinder(in_any_package=True)
    return planner.make_plan(Candidate(path, "path"), is_global, host, finder)


def _unique(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


# What may help


def proposals(verdict: Verdict, plan: Plan, host: Host) -> Iterator[Remedy]:
    """Yield the remedies that are worth a trial, the most convenient first."""
    another_order = Remedy(is_early=True, module=plan.module)
    if isinstance(verdict.cause, causes.Interference):
        yield another_order
    yield from _for_symptom(verdict, host)
    is_copy_in_the_way = isinstance(verdict.cause, causes.SonameTaken | causes.LoadedCopyUnfit)
    is_dependency_in_the_way = isinstance(verdict.cause, causes.UndefinedSymbol | causes.BrokenRule)
    if verdict.culprit and (is_copy_in_the_way or (is_dependency_in_the_way and plan.module)):
        yield another_order


def _for_symptom(verdict: Verdict, host: Host) -> Iterator[Remedy]:
    match symptom := verdict.symptom:
        case causes.MissingDependency(absent=(), elsewhere=[_, *_] as paths):
            yield Remedy(preloads=paths)
            yield from _searching_first(_unique([os.path.dirname(path) for path in paths]), host)
        case causes.UndefinedSymbol(provider=None, symbol=str(symbol)) if loader.HAS_SCOPES:
            if not symbol.startswith(("Py", "_Py")):
                for path in itertools.islice(_likely_definers(symptom, host), _MAX_COPIES):
                    yield Remedy(preloads=(path,), is_global=True)
                    yield from preloading_at_start(path)
        case causes.UndefinedSymbol(provider=str(provider)):
            yield from _with_another_copy(symptom, provider, verdict, host)
        case causes.BrokenRule(problem=problem) if verdict.culprit:
            yield from _with_another_copy(symptom, problem.paths[1], verdict, host)
        case causes.LoaderLimit():
            yield from _with_more_room(symptom)
        case causes.ChildDeath(check=causes.CALLERS_CHECK, status="crashed" | "exited"):
            # A library may open plug-ins that count on its symbols without naming it.
            if loader.HAS_SCOPES and verdict.plan and not verdict.plan.is_global:
                yield Remedy(is_global=True)
        case causes.ChildDeath(status="crashed" | "exited") if machine.tight_limits():
            yield ONE_THREAD_PER_POOL


def _with_another_copy(
    cause: causes.Cause, provider: str, verdict: Verdict, host: Host
) -> Iterator[Remedy]:
    plan = verdict.plan or Plan(verdict.candidate)
    copies = list(itertools.islice(_better_copies(cause, provider, plan), _MAX_COPIES))
    if verdict.culprit:  # the first copy that is loaded serves every later dependent
        yield from (Remedy(preloads=(copy.path,), is_early=True) for copy in copies)
        return
    is_needed = any(
        os.path.dirname(each.path) == os.path.dirname(provider) for each in host.libraries
    )
    if copies and not is_needed:
        yield from without_folder(os.path.dirname(provider))
    for copy in copies:
        yield Remedy(preloads=(copy.path,))
        if not loader.is_system(os.path.dirname(copy.path)):
            yield from _searching_first((os.path.dirname(copy.path),), host)


def _searching_first(folders: tuple[str, ...], host: Host) -> Iterator[Remedy]:
    """Add folders to the search, unless they would replace a library that the host has loaded.

    A trial could not show that, since a child replays the host's libraries by their paths.
    """
    if sys.platform == "win32":
        yield Remedy(dll_directories=folders)
        return
    for name, library in host.by_key.items():
        rivals = {files.identity(os.path.join(each, os.path.basename(name))) for each in folders}
        if rivals - {None, library.identity}:
            return
    search_path = ":".join(_unique([*folders, *loader.library_path()]))
    yield Remedy(variables=(("LD_LIBRARY_PATH", search_path),))


def without_folder(folder: str) -> Iterator[Remedy]:
    """Take a folder off LD_LIBRARY_PATH, if it is there."""
    search_path = list(loader.library_path())
    others = [each for each in search_path if files.identity(each) != files.identity(folder)]
    if others != search_path and os.name != "nt":
        yield Remedy(variables=(("LD_LIBRARY_PATH", ":".join(others)),))


def _with_more_room(limit: causes.LoaderLimit) -> Iterator[Remedy]:
    if limit.resource == "executable-stack":
        yield _appending("GLIBC_TUNABLES", "glibc.rtld.execstack=2")
        return
    binary = headers.try_read(limit.file)
    size = (binary.tls_size if binary else 0) + _SPARE_TLS
    yield _appending("GLIBC_TUNABLES", f"glibc.rtld.optional_static_tls={size}")
    yield from preloading_at_start(limit.file)


def preloading_at_start(path: str) -> Iterator[Remedy]:
    """Every program that Python starts inherits LD_PRELOAD, and those have no Python symbols."""
    with suppress(BadBinary):
        if not any(name.startswith("Py") for _, name in headers.read(path).imports()):
            yield _appending("LD_PRELOAD", path)


def _appending(variable: str, entry: str) -> Remedy:
    present = loader.variables_at_start().get(variable)
    return Remedy(variables=((variable, f"{present}:{entry}" if present else entry),))


# The trial


def try_remedy(remedy: Remedy, plan: Plan, context: Context) -> Verdict:
    """Try a plan in a host that has been changed as a remedy says."""
    host = Host.of(context.host.libraries, context.host.imports)
    host = host.started_with(dict(remedy.variables), remedy.dll_directories)
    context.mirror.end_child()  # the loader reads its variables only as it starts
    try:
        if remedy.is_early:
            return _try_before_host(remedy.preloads, plan, context._replace(host=host))
        for path in remedy.preloads:
            host = host.after(_plan_load(path, remedy.is_global, host))
        plan = planner.plan_again(plan, host)
        if remedy.is_global and not remedy.preloads:
            plan = plan.made_global()
        return outcomes.static_conflict(plan, host) or try_plan(plan, context._replace(host=host))
    except causes.Unusable as error:
        return Verdict(plan.candidate, error.cause)
    except ProbeUnavailableError:  # as when Python cannot start with that variable
        return Verdict(plan.candidate, causes.LoaderRefusal("load-error", "no child could be run"))


def _try_before_host(preloads: Sequence[str], plan: Plan, context: Context) -> Verdict:
    """Load some preloads, or else the candidate, in an empty child. Then replay the host there.

    The replay is made as part of the plan. A death in the mirror's own replay would be held against
    the host's library in every later probe. The host's libraries and imports must all work, except
    those that also fail in a child when nothing goes before them.
    """
    host, empty = context.host, Host.of()
    try_plan(Plan(plan.candidate), context._replace(host=Host.of(host.libraries)))
    replayable = [each for each in host.libraries if each not in context.mirror.gaps.left_out]
    replays = tuple(
        replay.steps_for(replay.in_order(replayable), host.imports, (), context.timeout)
    )

    if preloads:
        first = _plan_load(preloads[0], False, empty)
        later_host = Host.of([*map(LoadedLibrary.for_file, first.files), *host.libraries])
        plan = planner.plan_again(plan, later_host)
        if conflict := outcomes.static_conflict(plan, later_host):
            return conflict
        plan = plan._replace(opens=first.opens, checks=(*replays, *plan.opens, *plan.checks))
    else:
        plan = planner.plan_again(plan, empty)
        plan = plan._replace(checks=(*plan.checks, *replays))

    context = context._replace(host=empty)
    verdict = try_plan(plan, context)
    refusals = _replay_errors(plan, verdict)
    if refusals:
        context.mirror.end_child()
        usual = Plan(plan.candidate, checks=replays)
        for step in refusals.keys() - _replay_errors(usual, try_plan(usual, context)).keys():
            return Verdict(plan.candidate, causes.LoaderRefusal("load-error", refusals[step]))
    return verdict


def _replay_errors(plan: Plan, verdict: Verdict) -> dict[Step, str]:
    answered = zip(plan.steps, verdict.trial.replies, strict=False)
    return {
        step: reply.refusal
        for step, reply in answered
        if isinstance(reply, Replayed) and reply.refusal
    }
