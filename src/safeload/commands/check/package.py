"""Checks one package: imports it in a fresh process, then opens its other native files there."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ...advice.messages import explain_caveats
from ...base import files, paths
from ...base.causes import ChildDeath, ImportRaised, MissingDependency
from ...base.modules import with_parents
from ...base.results import Conflict
from ...base.text import shell_command
from ...catalog.packages import Package, RecordedFile, module_name
from ...engine.outcomes import has_alternative
from ...engine.verdict import Verdict
from ...steps.importing import ExitCalled, Imported, loads_in
from ..series import ImportSeries, exit_hazard, import_plan
from . import sources
from .findings import Finding
from .root_causes import RootCauses, how_it_fails, one_line, paths_of
from .unopened import UnopenedFiles

_UNOPENED = "a file that no import opens fails"
_REFUSED_EXTENSION = "an extension module does not load"
_OPTIONAL_EXTENSION = "an optional extension module does not load"
# An exception that has these words is about a library, whatever its type.
_ABOUT_A_LIBRARY = re.compile(r"librar|undefined symbol|\.so\b|\.dll\b", re.IGNORECASE)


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

    def __init__(self, package: Package, causes: RootCauses, series: ImportSeries) -> None:
        self._package = package
        self._causes = causes
        self._series = series
        self._result = PackageResult(package, has_native_code=bool(package.files))
        self._tried: set[str] = set()  # the files that an import has opened, or tried to
        self._loaded: set[str] = set()  # those of them that it has opened
        self._refused_extensions: list[Verdict] = []
        self._submodule_errors: dict[str, list[Finding]] = {}
        self._first_note: Finding | None = None

    def run(self, modules: Sequence[str]) -> PackageResult:
        """Import some modules, open the package's other files, and exit."""
        result = self._result
        for name in modules:
            result.findings += self._import(name)
        result.imported = list(self._series.imported)
        # A file may depend on what the import sets up, so stop here if an import has failed.
        if result.imported == modules:
            result.findings += self._open_the_rest()
            result.findings += self._exit() if result.imported or result.extensions else []
        for verdict in list(self._refused_extensions):
            result.findings += self._judge_refused_extension(verdict)
        return result

    # Imports

    def _import(self, name: str) -> Iterator[Finding]:
        """Import one module, and yield what went wrong.

        A crash or a hang is an error. A call of `exit` is treated as an exception.
        """
        verdict = self._series.try_import(name)
        loads = list(loads_in(verdict.events).values())
        self._result.has_native_code |= any(each.importer in with_parents(name) for each in loads)
        if any(isinstance(event, ExitCalled) for event in verdict.events):
            verdict = verdict._replace(cause=ImportRaised(f"SystemExit: {verdict.output[-200:]}"))
        if not (verdict.passed or isinstance(verdict.cause, ImportRaised)):
            verdict = self._series.diagnose(verdict, import_plan(name))
            yield self._finding(verdict, "import-failed", "error", f"import {name} fails")
            return

        for load in loads:
            added = load.added_paths
            self._loaded.update(added)
            self._tried.update([paths.absolute(load.call.path), *added])
            yield from self._hazard_findings(added[0] if added else "", load.hazards, "warning")

        refused = self._series.refused_loads(verdict, name)
        swallowed = [each for each in refused if not has_alternative(each, verdict)]
        for each in filter(self._is_own, refused):
            assert each.failed_load is not None
            if each not in swallowed:
                note = self._optional_finding(each, f"import {name} takes another file instead")
                yield replace(note, conflict=note.conflict._replace(remedy="none is needed"))
            elif verdict.passed and each.failed_load.module:
                self._refused_extensions.append(each)
            else:  # the package has no working module to fall back on, even if it says nothing
                prefix = f"import {name} fails to open a file"
                yield self._finding(each, "load-failed", "error", prefix)
        if not (verdict.passed or any(map(self._is_own, swallowed))):
            yield self._exception_finding(name, verdict, swallowed)

    def _is_own(self, verdict: Verdict) -> bool:
        """Say whether a failed load was of one of this package's files, which may be gone."""
        path = verdict.candidate.path
        if isinstance(verdict.cause, MissingDependency) and os.path.dirname(verdict.cause.name):
            path = verdict.cause.name
        owner = self._causes.owner_of(path)
        return owner is not None and owner.package is self._package

    def _exception_finding(
        self, name: str, verdict: Verdict, swallowed: Sequence[Verdict]
    ) -> Finding:
        """Make the finding for an import that raised an exception.

        It is an error if native code is the likely cause: a failed load led to the exception, an
        extension's init function failed, or all extensions are for another Python. Any other
        exception is a note.
        """
        assert isinstance(verdict.cause, ImportRaised)
        package, exception = self._package, verdict.cause.text
        prefix = f"import {name} raises {one_line(exception)}"
        root = self._causes.fault_behind(package, exception)
        if swallowed and not root and _has_led_to(exception, swallowed[-1], verdict):
            return self._finding(swallowed[-1], "import-failed", "error", prefix)

        remedy = f"use a build of {package.name} that fits this Python and its other packages"
        paths: list[str] = []
        if failed_init := _failed_init(verdict):
            paths = [failed_init]
            prefix += f", in the init function of {paths[0]}"
        elif not any(file.is_extension for file in package.files):
            paths = [file.path for file in package.files if file.is_for_another_python]
            prefix += "; its extension modules are for another Python" if paths else ""
        if not paths:
            remedy = "no native load failed, so go by that message, and run pip check"
        severity = "error" if paths else "note"
        conflict = Conflict(
            "import-failed", severity, tuple(paths), prefix, remedy, (package.name,)
        )
        root = root or ("raised", paths[0] if paths else package)
        return Finding(root, conflict, package, exception, how_it_fails(verdict))

    def _judge_refused_extension(self, verdict: Verdict) -> Iterator[Finding]:
        """Find out whether the package needs an extension module that the loader has refused.

        The modules that mention the extension are imported. If one of them fails because of native
        code, that is an error. If they do without the extension, the refusal is a note. If no
        module mentions it, only a user's program can import it, and the refusal is a warning.

        conda splits a project's optional libraries off into packages, such as libarrow-flight. So a
        missing library is optional if conda has installed all that the package requires.
        """
        path = verdict.candidate.path
        if self._causes.is_settled(self._causes.root_of(verdict)):
            yield self._finding(verdict, "load-failed", "note", _REFUSED_EXTENSION)
            return
        is_missing = isinstance(verdict.cause, MissingDependency)
        if is_missing and self._causes.is_complete_conda_package(self._package):
            yield self._optional_finding(verdict, _OPTIONAL_EXTENSION)
            return
        modules = sources.modules_mentioning(self._package, module_name(path))
        errors = next(filter(None, map(self._errors_of_submodule, modules)), [])
        if errors:
            yield from errors
            yield self._finding(verdict, "load-failed", "note", _REFUSED_EXTENSION)
        elif not modules and verdict.failed_load is None:
            yield self._finding(verdict, "load-failed", "warning", _UNOPENED)
        elif path not in self._loaded:  # or else a module has prepared what the file needs
            yield self._optional_finding(verdict, _OPTIONAL_EXTENSION)

    def _errors_of_submodule(self, name: str) -> list[Finding]:
        if name not in self._submodule_errors:
            found = [] if name in self._series.imported else list(self._import(name))
            self._submodule_errors[name] = [f for f in found if f.conflict.severity == "error"]
        return self._submodule_errors[name]

    # The files that no import opens

    def _open_the_rest(self) -> Iterator[Finding]:
        """Open the native files that no import has opened.

        An extension module that crashes or hangs is an error, and a library that does is a warning.
        A library that the loader refuses is a note: a plug-in may need a library, or symbols, that
        only the program that uses it supplies.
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
                yield self._finding(verdict, "load-failed", "error", "an extension module fails")
            elif file.is_extension:
                self._refused_extensions.append(verdict)
            elif is_crash:
                yield self._finding(verdict, "load-failed", "warning", _UNOPENED)
            else:
                yield self._optional_finding(verdict, "an optional library does not load")

    def _hazard_findings(
        self, path: str, hazards: Sequence[str], severity: str
    ) -> Iterator[Finding]:
        if hazards:
            owner = self._causes.owner_of(path)
            name = owner.package.name if owner else self._package.name
            message = f"{path} {explain_caveats(tuple(hazards), None).problem}"
            conflict = Conflict(
                "hazard", severity, (path,), message, f"use another build of {name}", (name,)
            )
            yield Finding(("hazard", name, *hazards), conflict, how=" ".join(hazards))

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
        conflict = exit_hazard(", ".join(self._series.imported), death, paths)
        conflict = conflict._replace(packages=(self._package.name,))
        root, symptom = ("exit", self._package), ("exit", death.ending)
        return [Finding(root, conflict, self._package, symptom, "fails-at-exit")]

    def _optional_finding(self, verdict: Verdict, prefix: str) -> Finding:
        """Make a note. A package's notes merge into one, unless they have a known root.

        Only the first of those is shown, so only the first is worth the search for a remedy.
        """
        if self._causes.is_known(self._causes.root_of(verdict)):
            return self._finding(verdict, "load-failed", "note", prefix)
        if self._first_note is None:
            finding = self._finding(verdict, "load-failed", "note", prefix)
            self._first_note = replace(finding, root=("optional", self._package))
            return self._first_note
        paths, how = paths_of(verdict), how_it_fails(verdict)
        conflict = self._first_note.conflict._replace(
            paths=paths,
            message=f"{prefix}: {paths[0]} ({how})",
            remedy=f"to see why, run {shell_command('safeload', 'probe', paths[0])}",
        )
        return replace(self._first_note, conflict=conflict, how=how)

    def _finding(self, verdict: Verdict, kind: str, severity: str, prefix: str) -> Finding:
        return self._causes.finding_for(verdict, self._package, kind, severity, prefix)


def _failed_init(verdict: Verdict) -> str | None:
    """Return the path of the extension module whose init function made an import fail."""
    number = (verdict.reply(Imported) or Imported()).failed_init
    load = None if number is None else loads_in(verdict.events).get(number)
    return load.call.path if load else None


def _has_led_to(exception: str, refused: Verdict, whole: Verdict) -> bool:
    """Judge whether a failed load is the reason for an exception that does not quote its error.

    An ImportError or an OSError is taken to be that. Any other exception must speak of a library,
    and must follow the failure with no other load between.
    """
    if exception.startswith(("ImportError", "OSError")):
        return True
    assert refused.failed_load is not None
    is_latest = refused.failed_load.number == max(loads_in(whole.events))
    is_absent_module = exception.startswith("ModuleNotFoundError")
    return is_latest and not is_absent_module and bool(_ABOUT_A_LIBRARY.search(exception))
