"""Imports one package in a fresh process, and opens there the files that the import did not."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ...advice.messages import explain_doubts
from ...base import paths
from ...base.causes import ChildDeath, ImportRaised, MissingDependency, StepError, Unusable
from ...base.paths import absolute
from ...base.results import Candidate, Conflict
from ...catalog.packages import Package, RecordedFile
from ...engine import native_calls, traces
from ...engine.dependencies import DependencyFinder, LoaderChoice
from ...engine.host import HostSnapshot
from ...engine.import_trial import ImportTrial
from ...engine.plan import make_plan
from ...engine.record import ImportRecord
from ...engine.replica import Outcome
from ...engine.verdict import Verdict
from ...steps.hooks import Call
from ...system import headers, native
from ..series import ImportSeries, Leftovers, exit_hazard
from .findings import Finding
from .root_causes import RootCauses


@dataclass(frozen=True)
class TrialResult:
    """What came of one package."""

    package: Package
    findings: list[Finding]
    imported: list[str]  # the modules that import alone

    def has_imports(self) -> bool:
        """Say whether any module imports."""
        return bool(self.imported)


class PackageTrial:
    """The trial of one package."""

    def __init__(
        self, package: Package, causes: RootCauses, timeout: float, leftovers: Leftovers
    ) -> None:
        self._package = package
        self._causes = causes
        self._series = ImportSeries(timeout, leftovers)
        self._tried: set[str] = set()  # the files that an import has opened, or tried to

    def run(self) -> TrialResult:
        """Try the package, and end its processes."""
        with self._series as series:
            modules = self._package.modules()
            found = [finding for name in modules for finding in self._import(name)]
            # Without its package, a file may fail for lack of what the import would have done.
            if series.imported == modules:
                found += self._open_the_rest()
                found += self._exit() if series.imported else []
            return TrialResult(self._package, found, series.imported)

    def _import(self, name: str) -> Iterator[Finding]:
        trial = ImportTrial(name)
        verdict = self._series.try_import(trial)
        record = ImportRecord.read(verdict.events)
        if record.has_called_exit:
            verdict = verdict._replace(cause=ImportRaised(f"SystemExit: {verdict.output[-200:]}"))
        if not (verdict.passed or isinstance(verdict.cause, ImportRaised)):
            verdict = trial.find_culprit(verdict, HostSnapshot([]), self._series.timeout)
            yield self._finding(verdict, "import-failed", "error", f"import {name} fails")
            return

        for load in record.loads.values():
            self._tried.update([absolute(load.call.name), *(load.added or ())])
            yield from self._hazards(load.added[0] if load.added else "", load.hazards, "warning")
        swallowed = (
            trial.swallowed_failures(verdict, self._series.snapshot()) if record.refused else []
        )
        own = [each for each in swallowed if self._is_own(each)]
        for each in own:
            yield self._finding(each, "load-failed", "error", f"import {name} fails to open a file")
        if isinstance(verdict.cause, ImportRaised) and not own:
            yield self._exception(name, verdict.cause, record, swallowed)

    def _is_own(self, verdict: Verdict) -> bool:
        """Say whether a failed load was of one of this package's files, which may be gone."""
        path = verdict.candidate.path
        if isinstance(verdict.cause, MissingDependency) and os.path.dirname(verdict.cause.name):
            path = verdict.cause.name
        owner = self._causes.owner_of(path)
        return owner is not None and owner.package is self._package

    def _exception(
        self, name: str, cause: ImportRaised, record: ImportRecord, swallowed: Sequence[Verdict]
    ) -> Finding:
        """Judge an import that ended in an ordinary exception. Native code may be behind it."""
        package, occasion = self._package, f"import {name} raises {_headline(cause.text)}"
        root = self._causes.fault_of(package)
        if swallowed and not root and cause.text.startswith(("ImportError", "OSError")):
            return self._finding(swallowed[-1], "import-failed", "error", occasion)

        remedy = f"use a build of {package.name} that fits this Python and its other packages"
        paths: list[str] = []
        if record.failed_init:
            paths = [record.failed_init.call.name]
            occasion += f", in the init function of {paths[0]}"
        elif all(file.is_for_another_python for file in self._extension_like()):
            paths = [file.path for file in self._extension_like()]
            occasion += "; its extension modules are for another Python" if paths else ""
        if not paths:
            remedy = "no native load failed, so go by that message, and run pip check"
        severity = "error" if paths else "note"
        conflict = Conflict(
            "import-failed", severity, tuple(paths), occasion, remedy, (package.name,)
        )
        return Finding(
            root or ("raised", paths[0] if paths else package), conflict, package, cause.text
        )

    def _extension_like(self) -> list[RecordedFile]:
        return [
            file for file in self._package.files if file.is_for_another_python or file.is_extension
        ]

    def _open_the_rest(self) -> Iterator[Finding]:
        rest = [file for file in self._package.files if file.path not in self._tried]
        unopened = UnopenedFiles(self._series, rest)
        for file, verdict in unopened.failures():
            is_dead = isinstance(verdict.cause, ChildDeath) and verdict.cause.status != "exited"
            if file.is_extension or is_dead:
                yield self._finding(
                    verdict, "load-failed", "warning", "a file that no import opens fails"
                )
                continue
            # A plug-in may count on a library, or on symbols, that only its own user supplies.
            finding = self._finding(
                verdict, "load-failed", "note", "an optional library does not load"
            )
            is_shared_root = self._causes.is_known(finding.root)
            yield finding if is_shared_root else replace(finding, root=("optional", self._package))
        for file, hazards in unopened.hazards.items():
            yield from self._hazards(file.path, hazards, "warning" if file.is_extension else "note")

    def _hazards(self, path: str, hazards: Sequence[str], severity: str) -> Iterator[Finding]:
        owner = self._causes.owner_of(path) if hazards else None
        if hazards:
            name = owner.package.name if owner else self._package.name
            message = f"{path} {explain_doubts(tuple(hazards), None).problem}"
            conflict = Conflict(
                "hazard", severity, (path,), message, f"use another build of {name}", (name,)
            )
            yield Finding(("hazard", name, *hazards), conflict)

    def _exit(self) -> list[Finding]:
        if self._series.exit() is None:
            return []
        # That process had also opened files that a program never would. The next has only imports.
        death = self._series.exit()
        if death is None:
            return []
        paths = [file.path for file in self._package.files if file.path in self._series.importers]
        conflict = exit_hazard(", ".join(self._series.imported), death, paths)
        conflict = conflict._replace(packages=(self._package.name,))
        return [Finding(("exit", self._package), conflict, self._package, ("exit", death.fate))]

    def _finding(self, verdict: Verdict, kind: str, severity: str, occasion: str) -> Finding:
        return self._causes.finding_for(verdict, self._package, kind, severity, occasion)


def _headline(text: str) -> str:
    return " ".join(text.split())[:300].rstrip(".")


# Opens a package's remaining native files, in the process that has imported the package.


_FOR_LINKING_ONLY = ("stubs", "sysroot")  # the folders of files that nothing ever loads


class UnopenedFiles:
    """All the files share one process. A file that kills it is tried again in another."""

    def __init__(self, series: ImportSeries, files: Sequence[RecordedFile]) -> None:
        self.hazards: dict[RecordedFile, list[str]] = {}
        self._series = series
        self._files = list(filter(_is_loadable_here, files))
        self._has_opened_any = False

    def failures(self) -> Iterator[tuple[RecordedFile, Verdict]]:
        """Open the files, and yield those that fail."""
        failed = self._open_each(self._files)
        refused = [file for file in failed if isinstance(failed[file].failure, StepError)]
        # A file may need a sibling that came later, or a dependency that its user would preload.
        for path in self._preloads_for(refused):
            self._open(path)
        while refused:
            still_failing = self._open_each(refused)
            failed = {file: failed[file] for file in failed if file not in refused} | still_failing
            if len(still_failing) == len(refused):
                break
            refused = [
                file for file in still_failing if isinstance(failed[file].failure, StepError)
            ]

        if not failed:
            return
        snapshot = self._series.snapshot()
        finder = LoaderChoice(tuple(self._series.dll_directories))
        for file, outcome in failed.items():
            plan, failure = native_calls.plan_for(_call(file.path)), outcome.failure
            refusal = failure if isinstance(failure, StepError) else None
            verdict = Verdict(plan.candidate, failure, output=outcome.output, refusal=refusal)
            yield file, native_calls.diagnose(verdict, plan, snapshot, finder)[0]

    def _open_each(self, files: Sequence[RecordedFile]) -> dict[RecordedFile, Outcome]:
        failed = {}
        for file in files:
            was_alone = not self._has_opened_any
            outcome = self._open(file.path)
            death = outcome.failure
            if isinstance(death, ChildDeath) and death.status != "timeout" and not was_alone:
                outcome = self._open(file.path)  # another of these files may have caused that
            if outcome.failure:
                failed[file] = outcome
            for value in outcome.values:
                hazards = traces.hazards_among(traces.effects_of(("open_as",), value))
                if hazards:
                    self.hazards[file] = list(hazards)
        return failed

    def _open(self, path: str) -> Outcome:
        outcome = self._series.run(("open_as", *_call(path).arguments))
        self._has_opened_any = not isinstance(outcome.failure, ChildDeath)
        return outcome

    def _preloads_for(self, refused: Sequence[RecordedFile]) -> list[str]:
        """List what `safeload.load` would preload. An import would do no such thing."""
        libraries = [file for file in refused if not file.is_extension]
        if not libraries:
            return []
        snapshot, preloads = self._series.snapshot(), []
        for file in libraries:
            with suppress(Unusable):
                plan = make_plan(
                    Candidate(file.path, "path"),
                    False,
                    snapshot,
                    DependencyFinder(in_any_package=True),
                )
                preloads += [call.path for call in plan.opens[:-1]]
        return list(dict.fromkeys(preloads))


def _call(path: str) -> Call:
    return Call(paths.long(path), native.flags_for("import", path, None))


def _is_loadable_here(file: RecordedFile) -> bool:
    if file.is_for_another_python or any(
        each in file.relative.split("/") for each in _FOR_LINKING_ONLY
    ):
        return False
    binary = headers.try_read(file.path)
    return binary.is_library if binary else file.is_extension
