"""`safeload doctor --import`: imports modules in a fresh process, and reports on that process."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial

from .. import already_loaded
from ..already_loaded import LoadedLibrary
from ..causes import StepError
from ..child import python_steps
from ..errors import ChildDiedError
from ..isolation.functions import FreshProcess
from ..isolation.imports import ImportTrial, check_name
from ..parent import StepFailure
from ..planning.snapshot import HostSnapshot
from ..vendors.nvidia import libraries
from .conflicts import conflicts_among
from .report import Copy, DoctorReport, ImportReport, LibraryReport


def examine_imports(
    names: Sequence[str], timeout: float, show_progress: Callable[[str], None]
) -> DoctorReport:
    """Import modules in order until one fails, and report on the process as it last stood."""
    for name in names:
        check_name(name)
    imports = []
    with FreshProcess() as process:
        loaded = process.call(already_loaded.libraries, "listing its libraries")
        for name in names:
            show_progress(f"importing {name}")
            failure: StepFailure | None
            output = ""
            try:
                error, failure = process.call(partial(_import_here, name), name, timeout)
                if error is None:
                    loaded = process.call(already_loaded.libraries, "listing its libraries")
            except ChildDiedError as death:
                assert process.death is not None
                error, failure = f"the process {process.death.fate}", process.death
                output = death.output

            verdicts = []
            if failure:
                show_progress(f"finding out why {name} failed")
                trial = ImportTrial(name)
                verdict = trial.verdict_on(failure, output)
                verdicts.append(trial.find_culprit(verdict, HostSnapshot(loaded), timeout))
            imports.append(ImportReport(name, error, verdicts))
            if error:
                break
    problems = conflicts_among([library.to_module() for library in loaded])
    return DoctorReport(_nvidia_libraries_among(loaded), problems, imports)


def _import_here(name: str) -> tuple[str | None, StepError | None]:
    """Run in the child. Return the exception as text, and the loader's refusal behind it."""
    try:
        importlib.import_module(name)
    except BaseException as error:
        refusal = python_steps.loader_refusal(error)
        return f"{type(error).__name__}: {error}", StepError(refusal) if refusal else None
    return None, None


def _nvidia_libraries_among(loaded: Sequence[LoadedLibrary]) -> list[LibraryReport]:
    reports = []
    for library in loaded:
        entry = libraries.by_file_name(library.key)
        if entry and not entry.is_part:
            reports.append(LibraryReport(entry.name, Copy.read(library.file, "loaded")))
    return reports
