"""Checks one package: imports it in a fresh process, then opens its other native files there."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ...advice.messages import explain_caveats
from ...base import files, paths
from ...base.causes import ChildDeath, ImportRaised, MissingDependency, Unusable
from ...base.results import Candidate, Conflict
from ...catalog.packages import Package, RecordedFile
from ...engine.dependencies import DependencyFinder
from ...engine.plan import Plan
from ...engine.planner import make_plan
from ...engine.trial import Context, try_plan
from ...engine.verdict import Verdict
from ...steps.importing import ExitCalled, Imported, loads_in
from ...steps.opening import Open
from ...system import headers, native
from ..series import ImportSeries, exit_hazard
from .findings import Finding
from .root_causes import RootCauses

_FOR_LINKING_ONLY = {"stubs", "sysroot"}  # the folders of files that nothing ever loads


@dataclass(frozen=True)
class PackageResult:
    """The result of checking one package."""

    package: Package
    findings: list[Finding]
    imported: list[str]  # the modules that import alone


class PackageCheck:
    """The check of one package. `series` is a process that has imported nothing yet."""

    def __init__(self, package: Package, causes: RootCauses, series: ImportSeries) -> None:
        self._package = package
        self._causes = causes
        self._series = series
        self._tried: set[str] = set()  # the files that an import has opened, or tried to
        self._has_opened_any = False  # whether `_open` has run in the current child

    def run(self) -> PackageResult:
        """Import the package, open its other files, and exit."""
        modules, series = self._package.modules(), self._series
        found = [finding for name in modules for finding in self._import(name)]
        # A file may depend on what the import sets up, so stop here if an import has failed.
        if series.imported == modules:
            found += self._open_the_rest()
            found += self._exit() if series.imported else []
        return PackageResult(self._package, found, series.imported)

    def _import(self, name: str) -> Iterator[Finding]:
        """Import one module, and yield what went wrong.

        A crash or a hang is an error. So is a failure to open one of the package's own files, even
        if the package catches that failure. A call of `exit` is treated as an exception.
        """
        verdict = self._series.try_import(name)
        if any(isinstance(event, ExitCalled) for event in verdict.events):
            verdict = verdict._replace(cause=ImportRaised(f"SystemExit: {verdict.output[-200:]}"))
        if not (verdict.passed or isinstance(verdict.cause, ImportRaised)):
            verdict = self._series.diagnose(verdict, name)
            yield self._finding(verdict, "import-failed", "error", f"import {name} fails")
            return

        for load in loads_in(verdict.events).values():
            added = load.added_paths
            self._tried.update([paths.absolute(load.call.path), *added])
            yield from self._hazard_findings(added[0] if added else "", load.hazards, "warning")
        swallowed = self._series.swallowed_failures(verdict, name)
        own = [each for each in swallowed if self._is_own(each)]
        for each in own:
            yield self._finding(each, "load-failed", "error", f"import {name} fails to open a file")
        if isinstance(verdict.cause, ImportRaised) and not own:
            yield self._exception_finding(name, verdict.cause, _failed_init(verdict), swallowed)

    def _is_own(self, verdict: Verdict) -> bool:
        """Say whether a failed load was of one of this package's files, which may be gone."""
        path = verdict.candidate.path
        if isinstance(verdict.cause, MissingDependency) and os.path.dirname(verdict.cause.name):
            path = verdict.cause.name
        owner = self._causes.owner_of(path)
        return owner is not None and owner.package is self._package

    def _exception_finding(
        self, name: str, cause: ImportRaised, failed_init: str | None, swallowed: Sequence[Verdict]
    ) -> Finding:
        """Make the finding for an import that raised an exception.

        It is an error if native code is the likely cause: a load failed before an ImportError or an
        OSError, an extension's init function failed, or all extensions are for another Python. Any
        other exception is a note.
        """
        package, prefix = self._package, f"import {name} raises {_one_line(cause.text)}"
        root = self._causes.fault_of(package)
        if swallowed and not root and cause.text.startswith(("ImportError", "OSError")):
            return self._finding(swallowed[-1], "import-failed", "error", prefix)

        remedy = f"use a build of {package.name} that fits this Python and its other packages"
        paths: list[str] = []
        if failed_init:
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
        return Finding(
            root or ("raised", paths[0] if paths else package), conflict, package, cause.text
        )

    def _open_the_rest(self) -> Iterator[Finding]:
        """Open the native files that no import has opened.

        A failure is a warning if the file is an extension module, or if it crashes or hangs. Any
        other failure is a note. A package's notes merge into one, unless they have a known root.
        """
        rest = [file for file in self._package.files if file.path not in self._tried]
        verdicts = self._open_with_retries(list(filter(_is_loadable_here, rest)))
        for file, verdict in verdicts.items():
            if verdict.passed:
                severity = "warning" if file.is_extension else "note"
                yield from self._hazard_findings(file.path, verdict.hazards, severity)
                continue
            is_crash = isinstance(verdict.cause, ChildDeath) and verdict.cause.status != "exited"
            if file.is_extension or is_crash:
                yield self._finding(
                    verdict, "load-failed", "warning", "a file that no import opens fails"
                )
                continue
            # A plug-in may need a library, or symbols, that only the program that uses it supplies.
            finding = self._finding(
                verdict, "load-failed", "note", "an optional library does not load"
            )
            is_shared_root = self._causes.is_known(finding.root)
            yield finding if is_shared_root else replace(finding, root=("optional", self._package))

    def _open_with_retries(self, unopened: Sequence[RecordedFile]) -> dict[RecordedFile, Verdict]:
        """Open each file, and return its verdict.

        A file may need a sibling that comes later, or a dependency that its user would preload. So
        those dependencies are opened, and the refused files are retried until a round fixes none.
        """
        verdicts = self._open_each(unopened)
        refused = [file for file in verdicts if verdicts[file].refusal]
        context = self._series.context()
        for path in _preloads_for(refused, context):
            self._open(path, context)
        while refused:
            verdicts |= self._open_each(refused)
            if not any(verdicts[file].passed for file in refused):
                break
            refused = [file for file in refused if verdicts[file].refusal]
        # The first finding leads a merged problem, and a crash says more than a refusal.
        return dict(sorted(verdicts.items(), key=lambda item: item[1].refusal is not None))

    def _open_each(self, unopened: Sequence[RecordedFile]) -> dict[RecordedFile, Verdict]:
        verdicts, context = {}, self._series.context()
        for file in unopened:
            was_alone = not self._has_opened_any
            verdict = self._open(file.path, context)
            death = verdict.cause
            if isinstance(death, ChildDeath) and death.status != "timeout" and not was_alone:
                # An earlier file may have caused the crash. Retry in the new child, which has none.
                verdicts[file] = verdict  # which stands if the new process gives none
                verdict = self._open(file.path, context)
            if isinstance(verdict.cause, ImportRaised):
                break  # a new process cannot import the package, so no file can be judged there
            verdicts[file] = verdict
        return verdicts

    def _open(self, path: str, context: Context) -> Verdict:
        call = Open(os.fsencode(paths.long(path)), native.flags_for("import", path, None))
        verdict = try_plan(Plan.for_call(call, self._series.dll_directories), context)
        self._has_opened_any = not verdict.is_crash
        return verdict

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
            yield Finding(("hazard", name, *hazards), conflict)

    def _exit(self) -> list[Finding]:
        if self._series.exit() is None:
            return []
        # That process had also opened files that a program never would. So exit a second time: the
        # series starts a new process for that, which has only the imports.
        death = self._series.exit()
        if death is None:
            return []
        opened = self._series.importers
        paths = [file.path for file in self._package.files if files.identity(file.path) in opened]
        conflict = exit_hazard(", ".join(self._series.imported), death, paths)
        conflict = conflict._replace(packages=(self._package.name,))
        return [Finding(("exit", self._package), conflict, self._package, ("exit", death.ending))]

    def _finding(self, verdict: Verdict, kind: str, severity: str, prefix: str) -> Finding:
        return self._causes.finding_for(verdict, self._package, kind, severity, prefix)


def _failed_init(verdict: Verdict) -> str | None:
    """Return the path of the extension module whose init function made an import fail."""
    number = (verdict.reply(Imported) or Imported()).failed_init
    load = None if number is None else loads_in(verdict.events).get(number)
    return load.call.path if load else None


def _one_line(text: str) -> str:
    return " ".join(text.split())[:300].rstrip(".")


def _preloads_for(refused: Sequence[RecordedFile], context: Context) -> list[str]:
    """List the dependencies that `safeload.load` would preload. Extension modules get none."""
    preloads, finder = [], DependencyFinder(in_any_package=True)
    for file in refused:
        if not file.is_extension:
            with suppress(Unusable):
                plan = make_plan(Candidate(file.path, "path"), False, context.host, finder)
                preloads += [call.path for call in plan.opens[:-1]]
    return list(dict.fromkeys(preloads))


def _is_loadable_here(file: RecordedFile) -> bool:
    if file.is_for_another_python or not _FOR_LINKING_ONLY.isdisjoint(file.relative.split("/")):
        return False
    binary = headers.try_read(file.path)
    return binary.is_library if binary else file.is_extension
