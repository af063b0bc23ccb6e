"""Turns the evidence on one Python into problems, with the common diagnosis.

This must run in that Python's own environment, since its children repeat imports and loads.
"""

from __future__ import annotations

import os
import re
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from ... import catalog
from ...advice import packages
from ...advice.problems import problem_for, without_a_fix
from ...already_loaded import LoadedLibrary
from ...base import causes, files
from ...base.errors import ProbeUnavailableError
from ...base.modules import with_parents
from ...base.results import Candidate, Conflict, Module
from ...catalog import owners, search, wheels
from ...catalog.packages import module_holding
from ...engine import outcomes, planner
from ...engine.diagnose import diagnose, find_remedies
from ...engine.host import Host
from ...engine.mirror import Mirror
from ...engine.plan import Plan
from ...engine.trial import Context, try_plan
from ...engine.verdict import Verdict
from ...steps.opening import Open
from ...system import CONFINED, headers, loader
from ..check import sources
from ..conflicts import conflicts_among
from ..series import ImportSeries, Leftovers, import_plan
from .evidence import Crash, Python, is_by_python, is_import
from .loader_log import Load

_MAX_DIAGNOSES = 5  # of one kind, for all the Pythons together
_OPENMP_RUNTIMES = ("gomp", "omp", "iomp5")
_FOR_A_FORK = "a fork lacks the threads that OpenMP waits for, so use the start method 'spawn'"


class Analysis:
    """Explains the Pythons of one environment. What several have in common is explained once."""

    def __init__(self, has_failed: bool, applies_rules: bool, timeout: float) -> None:
        self._has_failed = has_failed  # the command has ended with an error
        self._applies_rules = applies_rules  # those of `conflicts`
        self._timeout = timeout
        self._crashes: dict[object, Crash] = {}
        self._seen: dict[str, set[object]] = {"imports": set(), "loads": set(), "libraries": set()}

    def add_problems(self, python: Python) -> None:
        """Fill in the problems of a Python, and of each of its crashes."""
        for crash in python.crashes:
            self._explain_crash(crash, python)
        with suppress(ProbeUnavailableError):
            python.problems += self._failed_import(python)
            python.problems += self._failed_loads(python)
        opened = [load.tried for load in python.loads if load.is_open]
        if self._applies_rules and self._is_new("libraries", frozenset(opened)):
            modules = [Module(path, None, False) for path in dict.fromkeys(opened)]
            python.problems += conflicts_among(modules, lambda path: None, lambda binary: False)

    def _is_new(self, kind: str, key: object) -> bool:
        seen = self._seen[kind]
        is_new = key not in seen and len(seen) < _MAX_DIAGNOSES
        seen.update([key] if is_new else [])
        return is_new

    # Crashes and hangs

    def _explain_crash(self, crash: Crash, python: Python) -> None:
        key = crash.phase, crash.library, crash.signal
        if crash.phase in ("loading", "initializing"):
            same = self._crashes.setdefault(key, crash)
            if same is crash and len(self._crashes) <= _MAX_DIAGNOSES:
                with suppress(ProbeUnavailableError):
                    crash.problem = self._repeat_crash(crash, python)
            crash.problem = same.problem if same.is_diagnosed or same is crash else None
            crash.is_diagnosed = crash.problem is not None
        if crash.problem is None:
            crash.problem = _problem_from_stack(crash, python)

    def _repeat_crash(self, crash: Crash, python: Python) -> Conflict | None:
        """Diagnose a crash in `dlopen` or in an init function, if a child has it too."""
        loads = python.loads_of(crash.pid)
        load = crash.running_load
        if crash.phase == "initializing":
            # The init function's frame is the outermost, unless it has ended in a tail call.
            imports = {files.identity(each.tried): each for each in filter(is_import, loads)}
            on_stack = [imports.get(files.identity(each.library)) for each in crash.inner_frames]
            load = next(filter(None, [*reversed(on_stack), *reversed(imports.values())]), None)
        if load is None or load not in loads:
            return None

        module = _module_of(load) if is_import(load) else None
        plan = import_plan(module) if module else Plan.for_call(Open.for_path(load.tried))
        verdict = self._repeat(plan, loads[: loads.index(load)], lambda each: each.is_dangerous)
        if verdict is None:
            return None
        verdict = verdict._replace(frame=None)  # the program's own stack shows that
        if module:
            return problem_for(verdict, "import-failed", "error", f"import {module} fails")
        return problem_for(verdict, "load-failed", "error", "it fails in a child too")

    def _repeat(
        self, plan: Plan, earlier: Sequence[Load], is_the_failure: Callable[[Verdict], bool]
    ) -> Verdict | None:
        """Diagnose a plan in a fresh process: alone, or else after what the program did earlier."""
        for history in ((), earlier):
            with Leftovers() as leftovers, ImportSeries(self._timeout, leftovers) as series:
                _replay(history, series, plan.module)
                verdict = try_plan(plan, series.context())
                if plan.checks and plan.module:
                    verdict = series.with_native_cause(verdict, plan.module)
                if is_the_failure(verdict):
                    # The program has printed the same, and that may hold a secret.
                    verdict = series.diagnose(verdict, plan)._replace(output="")
                    return None if isinstance(verdict.cause, causes.ImportRaised) else verdict
        return None

    # An uncaught exception

    def _failed_import(self, python: Python) -> Iterator[Conflict]:
        module = _module_that_failed(python)
        if module and self._is_new("imports", module):
            verdict = self._repeat(import_plan(module), python.loads, lambda each: not each.passed)
            if verdict:
                yield problem_for(verdict, "import-failed", "error", f"import {module} fails")

    # Failed loads

    def _failed_loads(self, python: Python) -> Iterator[Conflict]:
        """Explain the failed loads that matter. Programs try many libraries that they do without.

        A load matters if its file exists, or if an installed package has the library: that is how
        a program falls back to the processor in silence. So may native code's last load
        before a failure. None does if a file of a like name has loaded in its place.
        """
        direct = [load for load in python.loads if load.is_direct]
        opened = {key for load in python.loads if load.is_open for key in _families(load)}
        explained = [each.problem for each in python.crashes if each.is_diagnosed] + python.problems
        is_import_explained = any(each and each.kind == "import-failed" for each in explained)
        has_ended_badly = bool(python.crashes) or (self._has_failed and python.importing is None)
        in_crashes = [crash.running_load for crash in python.crashes]

        for load in direct:
            if load.is_open or _families(load)[0] in opened or load in in_crashes:
                continue
            if is_import_explained and is_by_python(load):
                continue
            asker = "the program" if is_by_python(load) else os.path.basename(load.by)
            prefix = f"{asker} could not open {os.path.basename(load.name)}"
            if os.path.isfile(load.tried) or _is_in_a_package(load.name):
                severity = "warning"
            elif has_ended_badly and load is direct[-1] and not is_by_python(load):
                severity, prefix = "note", f"{prefix}, which may be unrelated"
            else:
                continue
            if self._is_new("loads", (load.name, load.by)):
                verdict = self._diagnose_refusal(load, python)
                if verdict:
                    yield problem_for(verdict, "load-failed", severity, prefix)

    def _diagnose_refusal(self, load: Load, python: Python) -> Verdict | None:
        """Diagnose a load that the loader has refused, in a child that confines the libraries."""
        loads = python.loads_of(load.pid)
        earlier = [each.tried for each in loads[: loads.index(load)] if each.is_open]
        binaries = filter(None, map(headers.try_read, dict.fromkeys(earlier)))
        host = Host.of(list(map(LoadedLibrary.for_file, binaries)))
        plan = Plan.for_call(Open.for_path(load.tried))
        with Mirror(CONFINED) as mirror:
            context = Context(host, mirror, self._timeout)
            if load.lacking or not os.path.isfile(load.tried):
                return _diagnose_missing(load, plan, context)
            damage = planner.damage_among([load.tried])
            verdict = Verdict(plan.candidate, damage) if damage else try_plan(plan, context)
            # A pass means that the program has only asked whether the file was loaded.
            return diagnose(verdict, plan, context) if damage or verdict.refusal else None


def _diagnose_missing(load: Load, plan: Plan, context: Context) -> Verdict:
    """Diagnose a load for which the log shows that a library was not found.

    A plug-in may need whatever its program has set up, which no child has. So the load is not
    repeated, and a remedy has only to make the missing libraries load.
    """
    if load.lacking:
        refusal = causes.StepError(f"{load.lacking.name}: cannot open shared object file")
        verdict = outcomes.for_failed_open(refusal, load.tried, plan, context.host)
    elif is_by_python(load):
        verdict = Verdict(
            Candidate(load.name, "system"), causes.MissingDependency(None, load.name, True)
        )
    else:
        verdict = Verdict(
            Candidate(load.by, "path"), causes.MissingDependency(load.by, load.name, True)
        )
    names = [name for _, name in verdict.plan.missing] if verdict.plan else [load.name]
    opens = [plan.opens[0]._replace(name=os.fsencode(name)) for name in names]
    return find_remedies(verdict, plan._replace(opens=tuple(opens)), context)


def _problem_from_stack(crash: Crash, python: Python) -> Conflict | None:
    """Say what the stack alone shows. A hang in Python code is no problem of native code."""
    library, package = crash.library, crash.package
    if library is None and crash.is_hung:
        return None
    name = loader.parse_name(os.path.basename(library or ""))
    owner = owners.installer_of(library) if library else None
    if crash.is_hung and crash.pid != python.pid and name and name.stems[-1] in _OPENMP_RUNTIMES:
        remedy = _FOR_A_FORK
    elif library and owner and owner.file.is_as_recorded() is False:
        remedy = packages.replace_file(library, is_defect_seen=True)
    elif crash.signal == signal.SIGILL:
        remedy = "use a build for this processor, or build it from source here"
    elif crash.is_hung:
        remedy = "if it is only slow, raise --timeout"
    else:
        remedy = without_a_fix(package)
    message = f"process {crash.pid} {crash.ending}" + (f" in {library}" if library else "")
    kind, names = "hang" if crash.is_hung else "crash", (package.name,) if package else ()
    return Conflict(kind, "error", (library,) if library else (), message, remedy, names)


def _replay(history: Sequence[Load], series: ImportSeries, last_module: str | None) -> None:
    """Repeat the imports and the ctypes calls that have made some loads, before one more import."""
    tried = set(with_parents(last_module or ""))
    for load in history:
        if not (load.is_open and is_by_python(load)):
            continue
        owner = catalog.owner_of_path(load.tried)
        module = module_holding(owner.file) if owner else None
        if module and module not in tried:
            tried.add(module)
            series.try_import(module)
        if not is_import(load) and module not in with_parents(last_module or ""):
            series.try_open(series.open_plan(load.tried))


def _module_of(load: Load) -> str | None:
    """Name the extension module that an import has loaded."""
    if owner := owners.installer_of(load.tried):
        return owner.file.module
    folders = [folder for folder in sys.path if load.tried.startswith(os.path.join(folder, ""))]
    relative = os.path.relpath(load.tried, max(folders, key=len)) if folders else ""
    return relative.partition(".")[0].replace(os.sep, ".") or None


def _module_that_failed(python: Python) -> str | None:
    """Name the native package's module whose import has ended in the uncaught exception.

    The traceback shows the Python modules that were being imported. A top-level extension module
    has no frame there, but it is the last one loaded, and is not among the modules that stayed.
    """
    if python.importing is None:
        return None
    importing = [name for name in python.importing if name not in python.imported]
    last_load = next(filter(is_import, reversed(python.loads)), None)
    extension = _module_of(last_load) if last_load else None
    if extension and extension.partition(".")[0] not in python.imported:
        importing.append(extension)

    installed = wheels.installed() if importing else []
    for name in reversed(importing):
        top = name.partition(".")[0]
        for package in installed:
            is_its_own = top in package.top_modules or any(
                each.module.partition(".")[0] == top for each in package.files
            )
            if is_its_own and (package.files or sources.may_load_libraries(package)):
                return next(each for each in importing if each.partition(".")[0] == top)
    return None


def _families(load: Load) -> list[str]:
    """Return what a load shares with its alternatives: its name without numbers, as it was asked.

    A file that was opened by its path also stands in for a bare name, which comes second.
    """
    folder, name = os.path.split(load.name)
    stem = re.sub(r"\d+", "", name.partition(".")[0])
    return [os.path.join(folder, stem), stem]


def _is_in_a_package(name: str) -> bool:
    if os.path.dirname(name) or not loader.is_file_name(name):
        return False
    target = search.Target.for_file_name(name)
    return any(search.in_folders(target, search.package_folders(target)))
