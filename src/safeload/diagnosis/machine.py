"""`safeload doctor`: probes each of NVIDIA's libraries that this environment has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from .. import request
from .._util import files
from ..binary import Binary
from ..request import Request
from ..results import Candidate
from ..search import candidates
from ..system import loader
from ..vendors.nvidia import driver, driver_rules, libraries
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
    problems = driver_rules.conflicts(_files_in_use(reports), always_start=True)
    return DoctorReport(reports, list(problems))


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
    """List the chosen files, and the driver that the system loader would give them."""
    paths = [report.chosen.path for report in reports if report.chosen and report.chosen.path]
    # Unlike the search, the system loader would take a stub.
    loaders_driver = driver.library()
    if loaders_driver and files.identity(loaders_driver) not in map(files.identity, paths):
        paths.insert(0, loaders_driver)
    return [binary for binary in map(loader.try_read, paths) if binary]
