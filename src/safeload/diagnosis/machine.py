"""`safeload doctor`: probes each of NVIDIA's libraries that this environment has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from .. import catalog, request
from .._util import files
from ..binary import Binary
from ..installed import environment
from ..installed.owners import Owner
from ..installed.package import Package
from ..request import Request
from ..results import Candidate, Conflict, Module
from ..search import candidates
from ..system import loader
from ..vendors.nvidia import driver_rules, headers, libraries
from .conflicts import conflicts_among, with_packages
from .environment import findings, records
from .probes import ProbeReport
from .report import Copy, DoctorReport, LibraryReport


def examine_machine(probe_all: Callable[[Sequence[Request]], list[ProbeReport]]) -> DoctorReport:
    """Report on every library that is found or pinned, and on the driver."""
    requests, found = [], []
    for entry in libraries.LIBRARIES:
        wanted = request.parse(entry.name)
        copies = list(candidates.in_search_order(wanted.target, ()))
        if copies or wanted.target.file:
            requests.append(wanted)
            found.append(copies)
    reports = list(map(_library_report, requests, found, probe_all(requests)))
    in_use = _files_in_use(reports)
    # Errors of binding are left to the probes, which have chosen each library's dependencies.
    modules = [Module(each.path, each.soname, False) for each in in_use]
    among = conflicts_among(modules, importer_of=lambda path: None, may_run=lambda binary: False)
    problems = [
        *driver_rules.of_machine(in_use),
        *_wheel_problems(),
        *[conflict for conflict in among if conflict.severity == "warning"],
        *map(with_packages, headers.conflicts(in_use)),
    ]
    return DoctorReport(reports, sorted(problems, key=lambda each: each.severity != "error"))


def _wheel_problems() -> list[Conflict]:
    """Compare NVIDIA's packages with their records, and with what other packages require."""
    installed = environment.packages()
    nvidias = {package.name for package in installed if _is_nvidias(package)}
    found = findings.merge(records.examine(installed))
    return [problem for problem in found if not nvidias.isdisjoint(problem.packages)]


def _is_nvidias(package: Package) -> bool:
    entries = filter(None, [libraries.by_file_name(file.name) for file in package.files])
    owner = Owner(package.kind, package.key, "", "")
    return any(catalog.vendor_of(entry).ships(owner, entry) for entry in entries)


def _library_report(wanted: Request, found: list[Candidate], probe: ProbeReport) -> LibraryReport:
    chosen = None
    if probe.ok:
        verdict = probe.verdicts[-1]
        chosen = Copy.read(verdict.candidate.path, verdict.candidate.found_via)
        chosen = replace(chosen, version=verdict.version)  # which the library may have reported
    tried = {files.identity(verdict.candidate.path) for verdict in probe.verdicts}
    untried = [candidate for candidate in found if files.identity(candidate.path) not in tried]
    shadowed = [Copy.read(candidate.path, candidate.found_via) for candidate in untried]
    return LibraryReport(wanted.target.name, chosen, probe, shadowed)


def _files_in_use(reports: Sequence[LibraryReport]) -> list[Binary]:
    paths = [report.chosen.path for report in reports if report.chosen and report.chosen.path]
    return [binary for binary in map(loader.try_read, paths) if binary]
