"""`safeload doctor --import`: imports modules in a fresh process, and reports on that process."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..already_loaded import LoadedLibrary
from ..causes import ChildDeath, ImportRaised
from ..isolation.import_trial import ImportTrial, check_name
from ..isolation.imports import exception_of
from ..results import Conflict
from ..vendors.nvidia import libraries
from .conflicts import conflicts_in
from .leftovers import Leftovers
from .report import Copy, DoctorReport, ImportReport, LibraryReport
from .series import ImportSeries, exit_hazard


def examine_imports(
    names: Sequence[str], timeout: float, show_progress: Callable[[str], None]
) -> DoctorReport:
    """Import modules in order, and report on a process that has all those that import."""
    for name in names:
        check_name(name)
    with Leftovers() as leftovers, ImportSeries(timeout, leftovers) as series:
        imports = [_try_import(series, name, show_progress) for name in names]
        snapshot = series.snapshot()
        problems = conflicts_in(snapshot)
        show_progress("exiting")
        if series.exit():
            problems += _exit_problems(series, leftovers)
    return DoctorReport(_nvidia_libraries_among(snapshot.loaded), problems, imports)


def _try_import(
    series: ImportSeries, name: str, show_progress: Callable[[str], None]
) -> ImportReport:
    show_progress(f"importing {name}")
    trial = ImportTrial(name)
    verdict = series.try_import(trial)
    if verdict.passed:
        return ImportReport(name, output=verdict.output)

    show_progress(f"finding out why {name} failed")
    if isinstance(verdict.cause, ImportRaised):
        verdicts = trial.swallowed_failures(verdict, series.snapshot())
    else:
        verdicts = [trial.find_culprit(verdict, series.snapshot(), series.timeout)]
    error = exception_of(verdict)
    if error is None and isinstance(verdict.cause, ChildDeath):
        error = f"the process {verdict.cause.fate}"
    return ImportReport(name, error or "the process died", verdicts, verdict.output)


def _exit_problems(failing: ImportSeries, leftovers: Leftovers) -> list[Conflict]:
    """Name the first import after which a normal exit fails."""
    with ImportSeries(failing.timeout, leftovers) as series:
        for name in failing.imported:
            series.try_import(ImportTrial(name))
            death = series.exit()
            if death:
                paths = [path for path, owner in series.importers.items() if owner == name]
                return [exit_hazard(name, death, paths)]
    return []


def _nvidia_libraries_among(loaded: Sequence[LoadedLibrary]) -> list[LibraryReport]:
    reports = []
    for library in loaded:
        entry = libraries.by_file_name(library.key)
        if entry and not entry.is_part:
            reports.append(LibraryReport(entry.name, Copy.read(library.file, "loaded")))
    return reports
