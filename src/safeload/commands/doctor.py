"""`safeload doctor`: reports on NVIDIA's libraries and on the driver.

`examine_machine` probes every library that is installed. `examine_imports` serves `--import`, and
reports on the libraries that some imports load. Both return a `DoctorReport`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from .. import catalog
from ..advice.report import attempts_for, explain
from ..already_loaded import LoadedLibrary
from ..base import files
from ..base.causes import ChildDeath, ImportRaised, MissingDependency
from ..base.results import Candidate, Conflict, Module
from ..catalog import owners, search
from ..catalog.packages import Package
from ..catalog.vendors.nvidia import driver, libraries
from ..engine import request
from ..engine.request import Request
from ..engine.verdict import Verdict
from ..system import headers
from . import driver_faults, locate
from .check import findings, records
from .conflicts import conflicts_among, conflicts_of_child, with_packages
from .facts import describe_environment
from .probes import ProbeReport, probe_all
from .series import ImportSeries, Leftovers, exit_hazard, import_plan


@dataclass(frozen=True)
class Copy:
    """One file of a library."""

    path: str | None = None
    found_via: str | None = None
    version: str | None = None
    cuda: int | None = None
    package: str | None = None

    @classmethod
    def read(cls, path: str, found_via: str) -> Copy:
        """Describe a file without running it."""
        binary = headers.try_read(path)
        if binary is None:
            return cls(path, found_via)
        owner = catalog.owner_of(binary)
        package = owner.package.name if owner else None
        return cls(path, found_via, catalog.version_of(binary), catalog.cuda_of(binary), package)


@dataclass(frozen=True)
class LibraryReport:
    """One library: its usable copy if any, its probe, and the copies that were not tried."""

    name: str
    chosen: Copy | None
    probe: ProbeReport = field(default_factory=ProbeReport)
    shadowed: Sequence[Copy] = ()

    @property
    def expected_failure(self) -> Verdict | None:
        """A failure for lack of a driver or of an optional dependency, which is not a problem."""
        entry = libraries.by_name(self.name)
        is_optional = entry is not None and entry.is_optional
        for verdict in self.probe.verdicts:
            cause = verdict.cause
            if isinstance(cause, MissingDependency) and catalog.is_driver(cause.name):
                return verdict
            if is_optional and explain(verdict).status == "missing-dependency":
                return verdict
        return None

    @property
    def has_failed(self) -> bool:
        """Whether the library has neither a usable copy nor an expected failure."""
        return self.chosen is None and self.expected_failure is None

    def to_dict(self) -> dict[str, Any]:
        """Return an item of "libraries"."""
        return {
            "name": self.name,
            **self.probe.to_dict(),
            "ok": self.chosen is not None,
            **asdict(self.chosen or Copy()),
            "shadowed": [asdict(copy) for copy in self.shadowed],
        }


@dataclass(frozen=True)
class ImportReport:
    """The outcome of one import. It has verdicts only if native code made the import fail."""

    module: str
    error: str | None = None
    verdicts: Sequence[Verdict] = ()
    output: str = ""  # the end of the import's output

    def to_dict(self) -> dict[str, Any]:
        """Return an item of "imports"."""
        attempts = [attempt.to_dict() for attempt in attempts_for(self.verdicts)]
        return {
            "module": self.module,
            "ok": not self.error,
            "error": self.error,
            "attempts": attempts,
            "output": self.output,
        }


@dataclass(frozen=True)
class DoctorReport:
    """Everything that one run of `doctor` found."""

    libraries: Sequence[LibraryReport]
    problems: Sequence[Conflict]
    imports: Sequence[ImportReport] = ()
    environment: str = field(default_factory=describe_environment)
    driver_path: str | None = field(default_factory=driver.library)
    driver_version: str | None = field(default_factory=driver.version)
    driver_cuda: str | None = field(default_factory=driver_faults.newest_cuda)

    @property
    def ok(self) -> bool:
        """Whether no library and no import failed, and no problem is an error."""
        return not (
            any(library.has_failed for library in self.libraries)
            or any(each.error for each in self.imports)
            or any(problem.severity == "error" for problem in self.problems)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the whole JSON value."""
        return {
            "ok": self.ok,
            "environment": self.environment,
            "driver": {
                "path": self.driver_path,
                "version": self.driver_version,
                "cuda": self.driver_cuda,
            },
            "imports": [each.to_dict() for each in self.imports],
            "libraries": [library.to_dict() for library in self.libraries],
            "problems": [problem.to_dict() for problem in self.problems],
        }


# `safeload doctor`: probes each of NVIDIA's libraries that this environment has.


def examine_machine(show_progress: Callable[[str], None]) -> DoctorReport:
    """Report on every library that is found or pinned, and on the driver."""
    requests, found = [], []
    for entry in libraries.LIBRARIES:
        wanted = request.parse(entry.name)
        copies = list(search.in_search_order(wanted.target, ()))
        if copies or wanted.target.file:
            requests.append(wanted)
            found.append(copies)
    reports = list(map(_library_report, requests, found, probe_all(requests, show_progress)))
    paths = [report.chosen.path for report in reports if report.chosen and report.chosen.path]
    in_use = list(filter(None, map(headers.try_read, paths)))
    # Keep only the warnings. The probes chose each library's dependencies, and report bad bindings.
    modules = [Module(each.path, each.soname, False) for each in in_use]
    conflicts = conflicts_among(
        modules, importer_of=lambda path: None, may_run=lambda binary: False
    )
    problems = [
        *driver_faults.machine_conflicts(in_use),
        *_wheel_problems(),
        *[conflict for conflict in conflicts if conflict.severity == "warning"],
        *map(with_packages, locate.header_conflicts(in_use)),
    ]
    return DoctorReport(reports, sorted(problems, key=lambda each: each.severity != "error"))


def _wheel_problems() -> list[Conflict]:
    """Compare NVIDIA's packages with their records, and with what other packages require."""
    installed = owners.packages()
    nvidia_packages = {package.name for package in installed if _is_nvidia_package(package)}
    found = findings.merge(records.examine(installed))
    return [problem for problem in found if not nvidia_packages.isdisjoint(problem.packages)]


def _is_nvidia_package(package: Package) -> bool:
    entries = filter(None, [libraries.by_file_name(file.name) for file in package.files])
    return any(catalog.vendor_of(entry).ships(package, entry) for entry in entries)


def _library_report(wanted: Request, found: list[Candidate], probe: ProbeReport) -> LibraryReport:
    chosen = None
    if probe.ok:
        verdict = probe.verdicts[-1]
        chosen = Copy.read(verdict.candidate.path, verdict.candidate.found_via)
        chosen = replace(chosen, version=verdict.version)  # the probe may have a better version
    tried = {files.identity(verdict.candidate.path) for verdict in probe.verdicts}
    untried = [candidate for candidate in found if files.identity(candidate.path) not in tried]
    shadowed = [Copy.read(candidate.path, candidate.found_via) for candidate in untried]
    return LibraryReport(wanted.target.name, chosen, probe, shadowed)


# `safeload doctor --import`: imports modules in a fresh process, and reports on that process.


def examine_imports(
    names: Sequence[str], timeout: float, show_progress: Callable[[str], None]
) -> DoctorReport:
    """Import modules in order in a fresh process, leaving out those that fail, and report on it."""
    for name in names:
        request.check_module_name(name)
    with Leftovers() as leftovers, ImportSeries(timeout, leftovers) as series:
        imports = [_try_import(series, name, show_progress) for name in names]
        snapshot = series.snapshot()
        problems = conflicts_of_child(snapshot)
        show_progress("exiting")
        if series.exit():
            problems += _exit_problems(series, leftovers)
    return DoctorReport(_nvidia_libraries_among(snapshot.loaded), problems, imports)


def _try_import(
    series: ImportSeries, name: str, show_progress: Callable[[str], None]
) -> ImportReport:
    show_progress(f"importing {name}")
    verdict = series.try_import(name)
    if verdict.passed:
        return ImportReport(name, output=verdict.output)

    show_progress(f"finding out why {name} failed")
    failure = series.with_native_cause(verdict, name)
    is_native = not isinstance(failure.cause, ImportRaised)
    verdicts = [series.diagnose(failure, import_plan(name))] if is_native else []
    error = verdict.exception
    if error is None and isinstance(verdict.cause, ChildDeath):
        error = f"the process {verdict.cause.ending}"
    return ImportReport(name, error or "the process died", verdicts, verdict.output)


def _exit_problems(failing: ImportSeries, leftovers: Leftovers) -> list[Conflict]:
    """Name the first import after which a normal exit fails."""
    with ImportSeries(failing.timeout, leftovers) as series:
        for name in failing.imported:
            series.try_import(name)
            death = series.exit()
            if death:
                paths = [each.path for each in series.snapshot().loaded if each.importer == name]
                return [exit_hazard(name, death, paths)]
    return []


def _nvidia_libraries_among(loaded: Sequence[LoadedLibrary]) -> list[LibraryReport]:
    reports = []
    for library in loaded:
        entry = libraries.by_file_name(library.key)
        if entry and not entry.is_part:
            reports.append(LibraryReport(entry.name, Copy.read(library.file, "loaded")))
    return reports
