"""Checks one package: imports it in a fresh process, then opens its other native files there."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...advice.messages import describe_hazards
from ...advice.problems import paths_of
from ...base import files, paths
from ...base.causes import ChildDeath, ImportRaised, MissingDependency
from ...base.modules import with_parents
from ...base.problems import Problem, either
from ...base.text import listed, one_line
from ...catalog.packages import Package, RecordedFile, module_name
from ...engine.trial.outcomes import has_alternative
from ...engine.verdict import Verdict
from ...steps.importing import NativeLoad, loads_in
from ...system import headers, loader
from ..series import ImportSeries, exit_hazard, import_plan
from . import sources
from .findings import Finding
from .root_causes import RootCauses, how_it_fails, is_absent_library
from .unopened import UnopenedFiles

_UNOPENED = "a file that no import opens fails"
_REFUSED_EXTENSION = "an extension module does not load"
_OPTIONAL_EXTENSION = "an optional extension module does not load"


@dataclass
class PackageResult:
    """The result of checking one package."""

    package: Package
    findings: list[Finding] = field(default_factory=list)
    imported: list[str] = field(default_factory=list)  # the modules that import alone
    extensions: list[RecordedFile] = field(default_factory=list)  # others that open after those
    exits_normally: bool = True
    has_native_code: bool = False  # it has native files, or its import has asked for a library


class PackageCheck:
    """The check of one package. `series` is a process that has imported nothing yet."""

    def __init__(self, package: Package, roots: RootCauses, series: ImportSeries) -> None:
        self._package = package
        self._roots = roots
        self._series = series
        self._result = PackageResult(package, has_native_code=bool(package.files))
        self._tried: set[str] = set()  # the files that an import has opened, or tried to
        self._loaded: set[str] = set()  # those of them that it has opened
        self._refused_extensions: list[Verdict] = []
        self._submodule_errors: dict[str, list[Finding]] = {}
        self._has_working_core = False  # the package's own import has opened one of its files
        self._first_note: Finding | None = None

    def run(self, modules: Sequence[str]) -> PackageResult:
        """Import some modules, open the package's other files, and exit."""
        result = self._result
        for name in modules:
            # A top-level extension may need what its package imports first, and has failed there.
            if import_plan(name).candidate.path not in self._tried - self._loaded:
                result.findings += self._import(name)
        result.imported = list(self._series.imported)
        self._has_working_core = any(file.path in self._loaded for file in self._package.files)
        # A file may depend on what the import sets up, so stop here if an import has failed.
        if set(modules) <= set(result.imported):
            result.findings += self._open_the_rest()
            result.findings += self._exit() if result.imported or result.extensions else []
        for verdict in list(self._refused_extensions):
            result.findings += self._judge_refused_extension(verdict)
        return result

    # Imports

    def _import(self, name: str) -> list[Finding]:
        """Import one module, and return what went wrong."""
        verdict = self._series.try_import(name)
        if isinstance(verdict.cause, ImportRaised):
            # psycopg_binary's exception says that psycopg must be imported first.
            users = self._roots.users_named_in(verdict.cause.text, self._package)
            if users and self._series.try_import(users[0]).passed:
                verdict = self._series.try_import(name)
        hazards = self._note_loads(name, verdict)
        if verdict.passed:
            return [*hazards, *self._swallowed_failures(name, verdict)]

        failure = self._series.with_native_cause(verdict, name)
        if isinstance(failure.cause, ImportRaised):
            swallowed = list(self._swallowed_failures(name, verdict))
            has_error = any(each.problem.severity == "error" for each in swallowed)
            return [*hazards, *swallowed, *([] if has_error else [self._exception(name, failure)])]
        failure = self._series.diagnose(failure, import_plan(name))
        prefix = f"import {name} fails"
        finding = self._roots.finding_for(failure, self._package, "import-failed", "error", prefix)
        return [*hazards, finding.with_problem(how=f"import {name}: {finding.problem.how}")]

    def _note_loads(self, name: str, verdict: Verdict) -> list[Finding]:
        """Note the files that an import has opened or tried, and return their hazards."""
        hazards: list[Finding] = []
        for load in loads_in(verdict.trial.events).values():
            added = load.added_paths
            self._result.has_native_code |= load.call.importer in with_parents(name)
            self._loaded.update(added)
            self._tried.update([paths.absolute(load.call.path), *added])
            hazards += self._hazard_findings(added[0] if added else "", load.hazards, "warning")
        return hazards

    def _swallowed_failures(self, name: str, verdict: Verdict) -> Iterator[Finding]:
        """Judge the package's own files that an import has failed to open, and gone without."""
        lacking: list[tuple[NativeLoad, Finding]] = []  # the loads that lack a library
        for each in filter(self._is_own, self._series.refused_loads(verdict, name)):
            load = each.trial.failed_load
            assert load is not None
            if has_alternative(each, verdict):
                note = self._optional_finding(each, f"import {name} takes another file instead")
                yield note.with_problem(fixes=())
            elif verdict.passed and load.call.module:
                self._refused_extensions.append(each)
            else:  # the package has no working module to fall back on, even if it says nothing
                error = self._finding(each, "error", f"import {name} fails to open a file")
                if is_absent_library(error.root):
                    # Files that the import has tried in turn are one problem.
                    lacking.append((load, error))
                    roots = [other.root for tried, other in lacking if load.is_in_place_of(tried)]
                    error = replace(error, root=roots[0])
                yield error

    def _is_own(self, verdict: Verdict) -> bool:
        """Say whether a failed load was of one of this package's files, which may be gone."""
        path = verdict.candidate.path
        if isinstance(verdict.cause, MissingDependency) and os.path.dirname(verdict.cause.name):
            path = verdict.cause.name
        owner = self._roots.owner_of(path)
        return owner is not None and owner.package is self._package

    def _exception(self, name: str, verdict: Verdict) -> Finding:
        """Judge an exception that no load explains.

        That is an error if the caller has asked for the import, or if the records explain it.
        """
        assert isinstance(verdict.cause, ImportRaised)
        package, exception = self._package, verdict.cause.text
        absent = [f"ModuleNotFoundError: No module named {each!r}" for each in with_parents(name)]
        if not package.root and exception.startswith(tuple(absent)):  # the caller has named it
            raise ValueError(f"there is no module named {name!r} to import")
        root = self._roots.fault_behind(package, exception)
        headline = f"import {name} raises {one_line(exception)}"
        severity = "error" if root or not package.root else "note"
        refused = [
            each.call.path for each in loads_in(verdict.trial.events).values() if each.refusal
        ]
        facts = (f"Before that, it could not open {listed(refused[-3:])}",) if refused else ()
        how = f"import {name}: {how_it_fails(verdict)}"
        problem = Problem("import-failed", severity, (), headline, facts, (), (package.name,), how)
        return Finding(root or ("raised", package), problem, package, exception)

    def _judge_refused_extension(self, verdict: Verdict) -> Iterator[Finding]:
        """Find out whether the package needs an extension module that the loader has refused.

        The modules that mention the extension are imported. If one of them fails because of native
        code, that is an error, unless the module is an optional feature. The refusal is a note if
        one of them is such a feature, or imports without the extension.
        Otherwise nothing shows that the extension is optional, and the refusal is a warning.

        conda splits a project's optional libraries off into packages, such as libarrow-flight. So a
        missing library is optional if conda has installed all that the package requires.
        """
        path = verdict.candidate.path
        if self._roots.is_settled(self._roots.root_of(verdict)):
            yield self._finding(verdict, "note", _REFUSED_EXTENSION)
            return
        is_missing = isinstance(verdict.cause, MissingDependency)
        if is_missing and self._roots.is_complete_conda_package(self._package):
            yield self._optional_finding(verdict, _OPTIONAL_EXTENSION)
            return
        is_optional = verdict.trial.failed_load is not None  # an import has gone on without it
        for module in sources.modules_mentioning(self._package, module_name(path)):
            errors = self._errors_of_submodule(module)
            if errors and not self._is_optional_feature(module, path, errors):
                yield from errors
                yield self._finding(verdict, "note", _REFUSED_EXTENSION)
                return
            is_optional |= bool(errors) or module in self._series.imported
        if not is_optional:
            yield self._finding(verdict, "warning", _UNOPENED)
        elif path not in self._loaded:  # or else a module has prepared what the file needs
            yield self._optional_finding(verdict, _OPTIONAL_EXTENSION)

    def _is_optional_feature(self, module: str, extension: str, errors: list[Finding]) -> bool:
        """Say whether a module that cannot be imported only lacks an optional library.

        The package must be written to go on without the module, or without its extension. That
        alone proves little, since many packages also catch the failure of their main extension.
        So other native code of the package must work, and nothing but a library may be lacking.
        """
        if not (self._has_working_core and all(is_absent_library(each.root) for each in errors)):
            return False
        owner = self._roots.owner_of(extension)
        names = [module, owner.file.module] if owner else [module]
        return any(sources.is_optional(self._package, name) for name in names)

    def _errors_of_submodule(self, name: str) -> list[Finding]:
        if name not in self._submodule_errors:
            found = [] if name in self._series.imported else self._import(name)
            self._submodule_errors[name] = [f for f in found if f.problem.severity == "error"]
        return self._submodule_errors[name]

    # The files that no import opens

    def _open_the_rest(self) -> Iterator[Finding]:
        """Open the native files that no import has opened.

        An extension module that crashes or hangs is an error, and a library that does is a warning.
        A library that the loader refuses is a note: a plug-in may need a library, or symbols, that
        only the program that uses it supplies. So is a plug-in that crashes, if it is built on
        another of the package's libraries, which the package would have set up first.
        """
        rest = [file for file in self._package.files if file.path not in self._tried]
        opener = UnopenedFiles(self._series)
        verdicts = opener.open_all(rest)
        self._result.extensions = opener.extensions
        for file, verdict in verdicts.items():
            is_crash = isinstance(verdict.cause, ChildDeath) and verdict.cause.status != "exited"
            if verdict.passed:
                severity = "warning" if file.is_extension else "note"
                yield from self._hazard_findings(file.path, verdict.hazards, severity)
            elif file.is_extension and verdict.is_dangerous:
                yield self._finding(verdict, "error", "an extension module fails")
            elif file.is_extension:
                self._refused_extensions.append(verdict)
            elif is_crash and not self._needs_a_sibling(file):
                yield self._finding(verdict, "warning", _UNOPENED)
            else:
                yield self._optional_finding(verdict, "an optional library does not load")

    def _needs_a_sibling(self, file: RecordedFile) -> bool:
        binary = headers.try_read(file.path)
        needed = set(map(loader.name_key, binary.needed if binary else ()))
        return any(
            each.name in needed and each.path not in self._loaded for each in self._package.files
        )

    def _hazard_findings(
        self, path: str, hazards: Sequence[str], severity: str
    ) -> Iterator[Finding]:
        if hazards:
            owner = self._roots.owner_of(path)
            name = owner.package.name if owner else self._package.name
            fact = f"{path} {describe_hazards(tuple(hazards))}"
            fixes = () if severity == "note" else either(f"use another build of {name}")
            headline = f"{name} changes the process as it loads"
            problem = Problem("hazard", severity, (path,), headline, (fact,), fixes, (name,))
            yield Finding(("hazard", name, *hazards), problem._replace(how=" ".join(hazards)))

    # The exit, and findings of any stage

    def _exit(self) -> list[Finding]:
        if self._series.exit() is None:
            return []
        self._result.extensions = []
        # That process had also opened files that a program never would. So exit a second time: the
        # series starts a new process for that, which has only the imports.
        death = self._series.exit()
        if death is None:
            return []
        self._result.exits_normally = False
        opened = self._series.importers
        paths = [file.path for file in self._package.files if files.identity(file.path) in opened]
        problem = exit_hazard(", ".join(self._series.imported), death, paths)
        problem = problem._replace(packages=(self._package.name,), how="fails-at-exit")
        root, symptom = ("exit", self._package), ("exit", death.ending)
        return [Finding(root, problem, self._package, symptom)]

    def _optional_finding(self, verdict: Verdict, prefix: str) -> Finding:
        """Make a note. A package's notes merge into one, unless they have a known root.

        Only the first of those is shown, so only the first is worth the search for a remedy.
        """
        if self._roots.is_known(self._roots.root_of(verdict)):
            return self._finding(verdict, "note", prefix)
        if self._first_note is None:
            finding = self._finding(verdict, "note", prefix)
            self._first_note = replace(finding, root=("optional", self._package))
            return self._first_note
        paths, how = paths_of(verdict), how_it_fails(verdict)
        headline, facts = f"{prefix} ({self._package})", (f"{paths[0]} ({how})",)
        return self._first_note.with_problem(
            paths=paths, headline=headline, facts=facts, fixes=(), how=how
        )

    def _finding(self, verdict: Verdict, severity: str, prefix: str) -> Finding:
        if verdict.is_crash and verdict.plan:
            verdict = self._series.diagnose(verdict, verdict.plan)
        else:
            verdict = self._series.find_remedies(verdict)
        return self._roots.finding_for(verdict, self._package, "load-failed", severity, prefix)
