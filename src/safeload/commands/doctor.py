"""`safeload doctor`: reports on NVIDIA's libraries and on the driver.

`examine_machine` probes every library that is installed. `examine_imports` serves `--import`, and
reports on the libraries that some imports load. Both return a `DoctorReport`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from .. import catalog
from ..advice.remedies import as_fix
from ..advice.report import attempts_for, explain
from ..already_loaded import LoadedLibrary
from ..base import files
from ..base.causes import ChildDeath, ImportRaised, MissingDependency
from ..base.problems import Problem
from ..base.results import Candidate
from ..catalog import owners, search
from ..catalog.packages import Package
from ..catalog.vendors.nvidia import libraries
from ..engine import request
from ..engine.diagnosis import remedies
from ..engine.request import Request
from ..engine.verdict import Verdict
from ..system import headers, loader
from ..system.binary import BadBinary, Binary
from . import driver_faults, locate
from .check import findings, records
from .conflicts import conflicts_of_child, with_packages
from .facts import describe_environment
from .gpu_faults import GpuCheck
from .machines import Machine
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
    plain: Copy | None = None  # another copy, which the system loader finds by the same name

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
            "plain": asdict(self.plain) if self.plain else None,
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
    problems: Sequence[Problem]
    machine: Machine
    gpu_table: list[list[str]]
    imports: Sequence[ImportReport] = ()
    environment: str = field(default_factory=describe_environment)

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
                "path": self.machine.driver_path,
                "version": self.machine.driver_version,
                "cuda": self.machine.newest_cuda,
            },
            "gpus": self.machine.gpu_facts(),
            "imports": [each.to_dict() for each in self.imports],
            "libraries": [library.to_dict() for library in self.libraries],
            "problems": [problem.to_conflict().to_dict() for problem in self.problems],
        }


# `safeload doctor`: probes each of NVIDIA's libraries that this environment has.


def examine_machine(machine: Machine, show_progress: Callable[[str], None]) -> DoctorReport:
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
    # The probes chose each library's dependencies, and report bad bindings. Each had a process of
    # its own, so two CUDA majors among them are no mix.
    together = [each for each in catalog.process_conflicts(in_use) if each.kind != "mixed-major"]
    installed = owners.packages()
    nvidia_packages = list(filter(_is_nvidia_package, installed))
    gpu_check = GpuCheck.of_packages(machine, installed)
    problems = [
        *driver_faults.machine_conflicts(machine, in_use),
        *gpu_check.problems(),
        *_wheel_problems(installed, nvidia_packages),
        *map(
            with_packages,
            [*_plain_programs_problems(in_use), *together, *locate.header_conflicts(in_use)],
        ),
    ]
    return DoctorReport(
        reports,
        sorted(problems, key=lambda each: findings.SEVERITIES.index(each.severity)),
        machine,
        gpu_check.table(),
    )


def _plain_programs_problems(in_use: Sequence[Binary]) -> Iterator[Problem]:
    """Apply the rules to the dependencies that the system loader finds with no help."""
    for binary in in_use:
        found = filter(None, [loader.resolve(name, [binary]) for name in binary.needed])
        bindings = [(binary, each) for each in filter(None, map(headers.try_read, found))]
        with suppress(BadBinary):
            for problem in catalog.binding_conflicts(bindings):
                without = remedies.without_folder(os.path.dirname(problem.paths[1]))
                yield problem._replace(
                    severity="warning",
                    headline=f"without safeload.load, {problem.headline}",
                    fixes=tuple(map(as_fix, without)) or problem.fixes,
                )


def _wheel_problems(installed: Sequence[Package], own: Sequence[Package]) -> list[Problem]:
    """Compare NVIDIA's packages with their records, and with what other packages require."""
    names = {package.name for package in own}
    found = findings.merge(records.examine(installed))
    return [problem for problem in found if not names.isdisjoint(problem.packages)]


def _is_nvidia_package(package: Package) -> bool:
    entries = filter(None, [libraries.by_file_name(file.name) for file in package.files])
    return any(catalog.vendor_of(entry).ships(package, entry) for entry in entries)


def _library_report(wanted: Request, found: list[Candidate], probe: ProbeReport) -> LibraryReport:
    chosen = None
    if probe.ok:
        verdict = probe.verdicts[-1]
        chosen = Copy.read(verdict.candidate.path, verdict.candidate.found_via)
        chosen = replace(
            chosen, version=verdict.selection.version
        )  # the probe may have a better version
    tried = {files.identity(verdict.candidate.path) for verdict in probe.verdicts}
    untried = [candidate for candidate in found if files.identity(candidate.path) not in tried]
    binary = headers.try_read(chosen.path) if chosen and chosen.path else None
    by_loader = files.identity(loader.resolve(binary.name) or "") if binary else None
    copies = {files.identity(each.path): Copy.read(each.path, each.found_via) for each in untried}
    plain = copies.pop(by_loader, None) if by_loader else None
    return LibraryReport(wanted.target.name, chosen, probe, list(copies.values()), plain)


# `safeload doctor --import`: imports modules in a fresh process, and reports on that process.


def examine_imports(
    names: Sequence[str], timeout: float, machine: Machine, show_progress: Callable[[str], None]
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
    gpu_check = GpuCheck.of_files(machine, [library.path for library in snapshot.loaded])
    if machine.is_named:  # so this machine's driver does not count
        binaries = list(filter(None, [library.intact for library in snapshot.loaded]))
        problems = [each for each in problems if each.kind != "driver"]
        problems += driver_faults.machine_conflicts(machine, binaries)
    problems += gpu_check.problems()
    loaded = _nvidia_libraries_among(snapshot.loaded)
    return DoctorReport(loaded, problems, machine, gpu_check.table(), imports)


def _try_import(
    series: ImportSeries, name: str, show_progress: Callable[[str], None]
) -> ImportReport:
    show_progress(f"importing {name}")
    verdict = series.try_import(name)
    if verdict.passed:
        return ImportReport(name, output=verdict.trial.output)

    show_progress(f"finding out why {name} failed")
    failure = series.with_native_cause(verdict, name)
    is_native = not isinstance(failure.cause, ImportRaised)
    verdicts = [series.diagnose(failure, import_plan(name))] if is_native else []
    error = verdict.exception
    if error is None and isinstance(verdict.cause, ChildDeath):
        error = f"the process {verdict.cause.ending}"
    return ImportReport(name, error or "the process died", verdicts, verdict.trial.output)


def _exit_problems(failing: ImportSeries, leftovers: Leftovers) -> list[Problem]:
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
