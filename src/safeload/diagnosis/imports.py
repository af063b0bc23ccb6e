"""`safeload doctor --import`: imports modules in a fresh process, and reports on that process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

from .. import already_loaded
from ..already_loaded import LoadedLibrary, importers
from ..causes import ChildDeath, ImportRaised
from ..errors import ChildDiedError
from ..isolation.functions import FreshProcess
from ..isolation.import_trial import ImportTrial, check_name
from ..isolation.imports import exception_of
from ..isolation.record import ImportRecord
from ..planning.snapshot import HostSnapshot, Imports
from ..probing.exits import MAX_EXIT_SECONDS
from ..results import Conflict
from ..vendors.nvidia import libraries
from .conflicts import conflicts_among
from .report import Copy, DoctorReport, ImportReport, LibraryReport


def examine_imports(
    names: Sequence[str], timeout: float, show_progress: Callable[[str], None]
) -> DoctorReport:
    """Import modules in order, and report on a process that has all those that import."""
    for name in names:
        check_name(name)
    with _Examination(timeout, show_progress) as examination:
        imports = [examination.try_import(name) for name in names]
        loaded = examination.libraries()
        origins = {library.file: library.importer for library in loaded if library.importer}
        problems = conflicts_among([library.to_module() for library in loaded], origins.get)
        problems += examination.exit_problems()
    return DoctorReport(_nvidia_libraries_among(loaded), problems, imports)


class _Examination(ExitStack):
    """A fresh process that imports one module after another. It is replaced after a failure."""

    def __init__(self, timeout: float, show_progress: Callable[[str], None]) -> None:
        super().__init__()
        self._timeout = timeout
        self._show_progress = show_progress
        self._imported: list[str] = []
        self._importers: dict[str, str | None] = {}  # by a library's path
        self._process: FreshProcess | None = None
        self._snapshot = HostSnapshot([])

    def try_import(self, name: str) -> ImportReport:
        """Import a module after those that have passed, and explain a failure."""
        self._show_progress(f"importing {name}")
        trial, before = ImportTrial(name), self._look()
        outcome = self._running().run(trial.step, self._timeout)
        verdict = trial.verdict_on(outcome, before)
        if verdict.passed:
            self._imported.append(name)
            added = ImportRecord.read(verdict.events).libraries()
            self._importers |= {library.path: library.importer or name for library in added}
            return ImportReport(name, output=verdict.output)

        self.close()  # half an import may have left libraries and modules behind
        self._process = None
        self._show_progress(f"finding out why {name} failed")
        if isinstance(verdict.cause, ImportRaised):
            verdicts = trial.swallowed_failures(verdict, before)
        else:
            verdicts = [trial.find_culprit(verdict, before, self._timeout)]
        error = exception_of(verdict)
        if isinstance(outcome.failure, ChildDeath):
            error = f"the process {outcome.failure.fate}"
        return ImportReport(name, error or "it failed", verdicts, verdict.output)

    def libraries(self) -> Sequence[LoadedLibrary]:
        """List the libraries of a process that has made the imports which passed."""
        return self._look().loaded

    def exit_problems(self) -> list[Conflict]:
        """End the process normally. If that fails, name the first import that makes it fail."""
        self._show_progress("exiting")
        death = self._running().exit(MAX_EXIT_SECONDS)
        if death is None:
            return []
        for count, name in enumerate(self._imported, 1):
            with FreshProcess() as process:
                self._import_again(process, self._imported[:count])
                death = process.exit(MAX_EXIT_SECONDS)
            if death:
                paths = tuple([path for path, owner in self._importers.items() if owner == name])
                message = f"after import {name}, the process {death.fate} in a normal exit"
                remedy = f"use another build of {name}, or end the program with os._exit"
                return [Conflict("hazard", "warning", paths, f"fails-at-exit: {message}", remedy)]
        return []

    def _running(self) -> FreshProcess:
        if self._process is None:
            self._process = self.enter_context(FreshProcess())
            self._import_again(self._process, self._imported)
        return self._process

    def _import_again(self, process: FreshProcess, names: Sequence[str]) -> None:
        for name in names:
            process.run(ImportTrial(name).step, self._timeout)

    def _look(self) -> HostSnapshot:
        """Return the process as it is, or as it last was if a thread has crashed it since."""
        with suppress(ChildDiedError):
            loaded, imports = self._running().call(_describe_process, "listing its libraries")
            loaded = [each._replace(importer=self._importers.get(each.path)) for each in loaded]
            self._snapshot = HostSnapshot(loaded, imports=imports)
        return self._snapshot


def _describe_process() -> tuple[list[LoadedLibrary], Imports]:
    loaded = already_loaded.libraries()
    return loaded, importers.modules_by_library(loaded)


def _nvidia_libraries_among(loaded: Sequence[LoadedLibrary]) -> list[LibraryReport]:
    reports = []
    for library in loaded:
        entry = libraries.by_file_name(library.key)
        if entry and not entry.is_part:
            reports.append(LibraryReport(entry.name, Copy.read(library.file, "loaded")))
    return reports
