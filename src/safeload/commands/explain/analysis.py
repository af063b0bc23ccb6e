"""Turns the evidence on one Python into problems, with the common diagnosis.

This must run in that Python's own environment, since its children repeat imports and loads.
"""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ... import catalog
from ...advice.problems import problem_for
from ...already_loaded import LoadedLibrary
from ...base import causes, files
from ...base.errors import ProbeUnavailableError
from ...base.modules import top_package, with_parents
from ...base.problems import Problem
from ...base.results import Candidate, Module
from ...catalog import owners, wheels
from ...catalog.packages import module_holding
from ...engine.children.mirror import Mirror
from ...engine.diagnosis.diagnose import diagnose
from ...engine.diagnosis.import_errors import with_native_cause
from ...engine.host import Host
from ...engine.planning.plan import Plan
from ...engine.probe import Demands, probe
from ...engine.trial.opinions import Context
from ...engine.verdict import Remedy, Verdict
from ...steps.opening import Open
from ...system import CONFINED, headers
from ..check import findings, records, sources
from ..conflicts import conflicts_among
from ..gpu_faults import GpuCheck
from ..machines import Machine
from ..series import import_plan
from . import changes, failed_loads
from .crashes import problem_from_stack
from .evidence import Crash, Load, Python

_MAX_DIAGNOSES = 5  # of one kind, for all the Pythons together
_MAX_NESTED_IMPORTS = 100  # of extension modules, that an init function makes
_SHOWN_LOADS = 3  # after a failure


@dataclass(frozen=True)
class Question:
    """What to explain about one Python: a crash if there is one, and what else has gone wrong."""

    python: Python
    crash: Crash | None = None
    has_failed: bool = False  # the process or the command has ended with an error
    applies_rules: bool = False  # those of `check` and `conflicts`
    suggests_changes: bool = False  # for `--try-fixes`


@dataclass(frozen=True)
class Answer:
    """What an analysis has found."""

    crashs_problem: Problem | None = None
    is_diagnosed: bool = False  # that problem has come from repeating the crash in a child
    problems: tuple[Problem, ...] = ()
    changes: tuple[Remedy, ...] = ()  # that are worth a trial on the program, the likeliest first


class Analysis:
    """Explains the Pythons of a program. What several have in common is explained once.

    Whatever a child repeats here runs confined, so the program's work is never done twice.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._seen: dict[str, set[object]] = defaultdict(set)
        self._remedies: list[Remedy] = []  # that a child has tried

    def answer(self, question: Question) -> Answer:
        """Find the problems of a Python, and of its crash."""
        python, crash = question.python, question.crash
        loads = python.loads(crash.pid if crash else None)
        found, problems = self.without_children(question), list[Problem]()
        with suppress(ProbeUnavailableError):
            if crash and (diagnosed := self._repeat_crash(crash, loads)):
                found = Answer(diagnosed, is_diagnosed=True)
            problems += self._failed_import(python, loads)
            is_import_explained = bool(problems) or found.is_diagnosed
            problems += self._failed_loads(question, loads, is_import_explained)
        if question.applies_rules and self._is_new(
            "libraries", (frozenset(python.libraries), question.has_failed)
        ):
            broken = _broken_rules(python, loads, question.has_failed)
            problems += _beside_exception(broken, python)
        is_wanted = question.has_failed and question.suggests_changes
        suggested = changes.suggest(python, crash, self._remedies) if is_wanted else []
        return replace(found, problems=tuple(problems), changes=tuple(suggested))

    def without_children(self, question: Question) -> Answer:
        """Say what the evidence alone shows."""
        crash = question.crash
        return Answer(problem_from_stack(crash, question.python) if crash else None)

    def _is_new(self, kind: str, key: object) -> bool:
        seen = self._seen[kind]
        is_new = key not in seen and len(seen) < _MAX_DIAGNOSES
        seen.update([key] if is_new else [])
        return is_new

    # A crash

    def _repeat_crash(self, crash: Crash, loads: list[Load]) -> Problem | None:
        """Diagnose a crash in `dlopen` or in an init function, if a child has it too."""
        load = crash.running_load if crash.phase == "loading" else None
        if crash.phase == "initializing":
            # The init function's frame is the outermost, unless it has ended in a tail call.
            imports = {files.identity(each.tried): each for each in loads if each.is_import}
            on_stack = [imports.get(files.identity(each.library)) for each in crash.inner_frames]
            load = next(filter(None, [*reversed(on_stack), *reversed(imports.values())]), None)
        if load is None or not self._is_new("crashes", (crash.library, crash.signal)):
            return None

        module = _module_of(load) if load.is_import else None
        earlier = loads[: loads.index(load)] if load in loads else loads
        if module and crash.phase == "initializing":
            verdict = self._repeat(import_plan(module), _host_after(earlier, without=module))
        else:
            importer = module and top_package(module)
            call = Open(os.fsencode(load.tried), load.flags, module, importer)
            verdict = self._repeat(Plan.for_call(call), _host_after(earlier))
        if verdict is None or not verdict.is_dangerous:
            return None
        verdict = verdict.with_diagnosis(frame=None)  # the program's own stack shows that
        if module:
            return problem_for(verdict, "import-failed", "error", f"import {module} fails")
        return problem_for(verdict, "load-failed", "error", "it fails in a child too")

    def _repeat(self, plan: Plan, host: Host) -> Verdict | None:
        """Diagnose a plan in a confined child. Return None unless native code fails there."""
        with Mirror(CONFINED) as mirror:
            mirror.run(Host.of(), [], self.timeout, CONFINED)
            if not mirror.can_watch and sys.platform != "win32":
                return None  # this system refuses the filter, so nothing would be confined
            context = Context(host, mirror, self.timeout)
            verdict = with_native_cause(
                probe(plan, context, Demands(checks_exit=False)), plan, host
            )
            mirror.end_child()
            if verdict.passed or verdict.is_unproven:
                return None
            # The program has printed the same, and that may hold a secret.
            verdict = diagnose(verdict, plan, context).with_trial(output="")
        self._remedies += [remedy for remedy, _ in verdict.diagnosis.remedies]
        return verdict

    # An uncaught exception

    def _failed_import(self, python: Python, loads: list[Load]) -> Iterator[Problem]:
        if python.absent_module in causes.OPTIONAL_EXTENSIONS:
            cause = causes.AbsentExtension(python.absent_module)
            lacking = Verdict(Candidate(python.executable, "path"), cause)
            yield problem_for(lacking, "import-failed", "error", f"import {cause.module} fails")
            return
        module = _module_that_failed(python, loads)
        if module and self._is_new("imports", module):
            verdict = self._repeat(import_plan(module), _host_after(loads, without=module))
            if verdict:
                yield problem_for(verdict, "import-failed", "error", f"import {module} fails")

    # Failed loads

    def _failed_loads(
        self, question: Question, loads: list[Load], is_import_explained: bool
    ) -> Iterator[Problem]:
        """Explain the loads that failed, and for which no other file has stood in.

        After a failure the last few are shown as notes, since nothing shows which of them matters.
        A load is a warning, with its fixes, if this machine could satisfy it. So is the very last
        load before a crash, or before an exception that speaks of a library.
        """
        groups = failed_loads.unanswered_loads(loads)
        if is_import_explained:
            groups = [group for group in groups if not group[0].is_by_python]
        # Python may load a standard module while it prints a traceback.
        own_loads = [
            each for each in loads if each.is_direct and not (each.path and each.is_pythons_own)
        ]
        is_end_native = bool(question.crash) or question.python.looks_native

        for group in groups:
            installed = failed_loads.first_installed(group)
            load = installed or group[0]
            is_shown = question.has_failed and group in groups[-_SHOWN_LOADS:]
            kind = "shown loads" if is_shown else "loads"
            if not (is_shown or installed) or not self._is_new(kind, load.name):
                continue
            verdict = self._diagnose_refusal(load, _host_after(loads[: loads.index(load)]))
            is_last = is_end_native and own_loads[-1] in group
            if verdict and (is_last or failed_loads.could_be_satisfied(verdict)):
                yield failed_loads.problem_for_load(verdict, "warning", load, group)
            elif is_shown:
                yield failed_loads.problem_for_load(verdict, "note", load, group)

    def _diagnose_refusal(self, load: Load, host: Host) -> Verdict | None:
        plan = Plan.for_call(Open.for_path(load.tried))
        with Mirror(CONFINED) as mirror:
            missing = failed_loads.diagnose_missing(load, plan, Context(host, mirror, self.timeout))
        if missing:
            self._remedies += missing.working_remedies
            return missing
        verdict = self._repeat(plan, host)
        return verdict if verdict and not verdict.is_crash else None  # the program has survived it


def _broken_rules(python: Python, loads: Sequence[Load], has_failed: bool) -> list[Problem]:
    """Apply the rules of `check` to what a Python has loaded, or has tried to.

    A conflict that merely exists is a note, since nothing shows it to be the cause of a failure.
    """
    modules = [Module(path, None, False) for path in python.libraries]
    conflicts = conflicts_among(modules, Machine(), may_run=lambda binary: False)
    owned = filter(
        None, map(catalog.owner_of_path, {*python.libraries, *[each.tried for each in loads]})
    )
    names = {owner.package.name for owner in owned}
    recorded = findings.merge(records.examine(owners.packages(), names)) if names else ()
    return [
        *(_gpu_problems(python) if has_failed else ()),
        *[each if each.severity == "error" else each.as_note() for each in conflicts],
        *[each.as_note() for each in recorded],
    ]


def _gpu_problems(python: Python) -> list[Problem]:
    """Compare the loaded GPU code with the GPUs. Without the driver, no kernel was launched."""
    has_driver = any(catalog.is_driver(os.path.basename(path)) for path in python.libraries)
    problems = GpuCheck.of_files(Machine(), python.libraries).problems()
    return [each if has_driver else each.as_note() for each in problems]


def _beside_exception(broken: list[Problem], python: Python) -> list[Problem]:
    """Make notes of broken rules after an ordinary exception, which is not shown to be their doing.

    A kernel that cannot be launched raises just such an exception.
    """
    if python.importing is None or python.looks_native:
        return broken
    return [each if each.kind == "gpu-code" else each.as_note() for each in broken]


def _host_after(loads: Sequence[Load], without: str | None = None) -> Host:
    """Describe a process that has made some loads.

    With `without`, a child repeats the imports that own them too, except that module's package.
    """
    libraries: dict[files.Identity, LoadedLibrary] = {}
    made_global, imports = [], {}
    root, importer = None, None
    for load in loads:
        if load.is_direct:
            root = load
            owner = catalog.owner_of_path(load.tried) if load.path else None
            importer = module_holding(owner.file) if owner else None
        binary = headers.try_read(load.path) if load.path else None
        is_repeated_later = without and importer and importer in with_parents(without)
        if binary is None or is_repeated_later:
            continue
        library = libraries.setdefault(
            binary.identity, LoadedLibrary.for_file(binary, importer=importer)
        )
        if load.is_global:
            made_global.append(library)
        if without and importer and load is root and load.is_by_python:
            imports[binary.path] = [importer]
    in_scope = Host.of(libraries.values()).with_dependencies(made_global)
    scoped = [each._replace(is_global=each in in_scope) for each in libraries.values()]
    return Host.of(scoped, imports or None)


def _module_of(load: Load) -> str | None:
    """Name the extension module that an import has loaded."""
    if owner := owners.installer_of(load.tried):
        return owner.file.module
    folders = [folder for folder in sys.path if load.tried.startswith(os.path.join(folder, ""))]
    relative = os.path.relpath(load.tried, max(folders, key=len)) if folders else ""
    return relative.partition(".")[0].replace(os.sep, ".") or None


def _module_that_failed(python: Python, loads: Sequence[Load]) -> str | None:
    """Name the native package's module whose import has ended in the uncaught exception.

    An ordinary exception has none: one that neither looks native nor follows a failed load.
    The traceback shows the Python modules that were being imported. A top-level extension module
    has no frame there, but it is the last one that was loaded and has not stayed.
    """
    own_loads = [load for load in loads if load.is_by_python]
    follows_failure = any(not each.path and os.path.isfile(each.tried) for each in own_loads)
    follows_failure |= bool(own_loads) and not own_loads[-1].path
    if python.importing is None or not (python.looks_native or follows_failure):
        return None
    importing = list(python.importing)
    for load in reversed([each for each in own_loads if each.is_import][-_MAX_NESTED_IMPORTS:]):
        extension = _module_of(load)
        if extension and not load.is_pythons_own and top_package(extension) not in python.imported:
            importing.append(extension)
            break

    installed = wheels.installed() if importing else []
    for name in reversed(importing):
        for package in installed:
            tops = {*package.top_modules, *[top_package(each.module) for each in package.files]}
            if top_package(name) in tops and (package.files or sources.may_load_libraries(package)):
                # The package's outermost import, which may prepare a top-level extension's load.
                return next(each for each in importing if top_package(each) in tops)
    return None
