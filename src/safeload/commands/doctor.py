"""`safeload doctor`: reports on NVIDIA's libraries and on the driver.

`examine_machine` probes every library that is installed. `examine_imports` serves `--import`, and
reports on the libraries that some imports load. Both return a `DoctorReport`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from .. import catalog
from ..advice.problems import problem_for
from ..advice.remedies import as_tried_fix
from ..advice.report import attempts_for, explain
from ..base import files
from ..base.causes import ChildDeath, ImportRaised, MissingDependency
from ..base.problems import Problem
from ..base.results import Candidate
from ..catalog import owners, search
from ..catalog.packages import Package
from ..catalog.vendors.nvidia import libraries
from ..engine import request
from ..engine.request import Request
from ..engine.verdict import Remedy, Verdict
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

Item = dict[str, Any]  # of a list in the JSON
_OUTPUT_LINES = 12  # of an import that has raised


@dataclass
class DoctorReport:
    """Everything that one run of `doctor` found."""

    machine: Machine
    gpu_check: GpuCheck
    problems: list[Problem]
    libraries: list[Item]
    imports: list[Item]
    failures: list[Problem]  # of the libraries and imports, whose items have them as "attempts"

    @property
    def ok(self) -> bool:
        """Whether no library and no import failed, and no problem is an error."""
        return findings.are_tolerable([*self.failures, *self.problems], is_strict=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the whole JSON value."""
        return {
            "ok": self.ok,
            "environment": describe_environment(),
            "driver": {
                "path": self.machine.driver_path,
                "version": self.machine.driver_version,
                "cuda": self.machine.newest_cuda,
            },
            "gpus": self.machine.gpu_facts(),
            "imports": self.imports,
            "libraries": self.libraries,
            "problems": [problem.to_conflict().to_dict() for problem in self.problems],
        }


def _describe_copy(copy: Candidate | None) -> Item:
    """Describe one file of a library, without running it."""
    binary = headers.try_read(copy.path) if copy else None
    owner = catalog.owner_of_path(binary.path) if binary else None
    return {
        "path": copy.path if copy else None,
        "found_via": copy.found_via if copy else None,
        "version": catalog.version_of(binary) if binary else None,
        "cuda": catalog.cuda_of(binary) if binary else None,
        "package": owner.package.name if owner else None,
    }


def _library_item(name: str, chosen: Candidate | None) -> Item:
    item = {"name": name, "ok": chosen is not None, "status": "ok", **_describe_copy(chosen)}
    return item | {"attempts": [], "error": None, "shadowed": [], "plain": None}


# `safeload doctor`: probes each of NVIDIA's libraries that this environment has.


def examine_machine(machine: Machine, show_progress: Callable[[str], None]) -> DoctorReport:
    """Report on every library that is found or pinned, and on the driver."""
    requests = [request.parse(entry.name) for entry in libraries.LIBRARIES]
    found = [each for each in requests if each.target.file or any(_copies_of(each))]
    probes = probe_all(found, show_progress)
    paths = [each.chosen.candidate.path for each in probes if each.chosen]
    in_use = list(filter(None, map(headers.try_read, paths)))
    # The probes chose each library's dependencies, and report bad bindings. Each had a process of
    # its own, so two CUDA majors among them are no mix.
    together = [each for each in catalog.process_conflicts(in_use) if each.kind != "mixed-major"]
    conflicts = [*_plain_programs_problems(in_use), *together, *locate.header_conflicts(in_use)]
    installed = owners.packages()
    gpu_check = GpuCheck.of_packages(machine, installed)
    problems = [*driver_faults.of_machine(machine, in_use), *gpu_check.problems()]
    problems += [*_wheel_problems(installed), *map(with_packages, conflicts)]
    problems.sort(key=lambda each: each.rank)
    failures = [problem for probe in probes for problem in _failures_of(probe)]
    return DoctorReport(machine, gpu_check, problems, list(map(_probed_item, probes)), [], failures)


def _copies_of(wanted: Request) -> Iterator[Candidate]:
    return search.in_search_order(wanted.target, ())


def _probed_item(probe: ProbeReport) -> Item:
    """Describe a library: its usable copy if any, its probe, and the copies that were not tried."""
    chosen = probe.chosen.candidate if probe.chosen else None
    tried = {files.identity(verdict.candidate.path) for verdict in probe.verdicts}
    copies = {files.identity(each.path): _describe_copy(each) for each in _copies_of(probe.request)}
    untried = {identity: copy for identity, copy in copies.items() if identity not in tried}
    binary = headers.try_read(chosen.path) if chosen else None
    by_loader = loader.resolve(binary.name) if binary else None
    plain = untried.pop(files.identity(by_loader), None) if by_loader else None
    status = "unavailable" if _expected_failure(probe) else probe.status
    item = _library_item(probe.request.target.name, chosen) | probe.to_dict()
    return item | {"status": status, "shadowed": list(untried.values()), "plain": plain}


def _failures_of(probe: ProbeReport) -> Iterable[Problem]:
    if expected := _expected_failure(probe):
        headline = f"{probe.request.target.name} is unavailable: {explain(expected).headline}"
        return [Problem("load-failed", "note", (), headline)]
    return probe.problems()


def _expected_failure(probe: ProbeReport) -> Verdict | None:
    """Find a failure for lack of a driver or of an optional dependency, which is no fault."""
    entry = libraries.by_name(probe.request.target.name)
    for verdict in () if probe.chosen else probe.verdicts:
        cause = verdict.symptom
        if isinstance(cause, MissingDependency) and (
            catalog.is_driver(cause.name) or (entry and entry.is_optional)
        ):
            return verdict
    return None


def _plain_programs_problems(in_use: Sequence[Binary]) -> Iterator[Problem]:
    """Apply the rules to the dependencies that the system loader finds with no help."""
    for binary in in_use:
        found = filter(None, [loader.resolve(name, [binary]) for name in binary.needed])
        bindings = [(binary, each) for each in filter(None, map(headers.try_read, found))]
        probed = as_tried_fix(Remedy(preloads=(binary.path,)))
        with suppress(BadBinary):
            for problem in catalog.binding_conflicts(bindings):
                headline = f"without safeload.load, {problem.headline}"
                yield problem._replace(severity="warning", headline=headline, fixes=(probed,))


def _wheel_problems(installed: Sequence[Package]) -> list[Problem]:
    """Compare NVIDIA's packages with their records, and with what other packages require."""
    names = {package.name for package in filter(_is_nvidia_package, installed)}
    found = findings.merge(records.examine(installed))
    return [problem for problem in found if not names.isdisjoint(problem.packages)]


def _is_nvidia_package(package: Package) -> bool:
    entries = filter(None, [libraries.by_file_name(file.name) for file in package.files])
    return any(catalog.vendor_of(entry).ships(package, entry) for entry in entries)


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
        problems = conflicts_of_child(snapshot, machine)
        if series.exit():
            problems += _exit_problems(series, leftovers)
    gpu_check = GpuCheck.of_files(machine, [library.path for library in snapshot.loaded])
    problems += gpu_check.problems()
    loaded = [
        _library_item(entry.name, Candidate(library.file, "loaded"))
        for library in snapshot.loaded
        if (entry := libraries.by_file_name(library.key)) and not entry.is_part
    ]
    items, failures = [item for item, _ in imports], [each for _, each in imports if each]
    return DoctorReport(machine, gpu_check, problems, loaded, items, failures)


def _try_import(
    series: ImportSeries, name: str, show_progress: Callable[[str], None]
) -> tuple[Item, Problem | None]:
    """Import a module. Its item has attempts only if native code has made the import fail."""
    show_progress(f"importing {name}")
    verdict = series.try_import(name)
    output, error = verdict.trial.output, verdict.exception
    item = {"module": name, "ok": verdict.passed, "error": None, "attempts": [], "output": output}
    if verdict.passed:
        return item, None

    ending = verdict.cause.ending if isinstance(verdict.cause, ChildDeath) else "died"
    item["error"] = error = error or f"the process {ending}"
    failure, headline = series.with_native_cause(verdict, name), f"import {name} fails"
    if isinstance(failure.cause, ImportRaised):  # whose text and output may have advice
        lines = [*error.splitlines(), *output.splitlines()[-_OUTPUT_LINES:]]
        quoted = tuple(f"| {line}" for line in lines if line.strip())
        return item, Problem("import-failed", "error", (), headline, quoted)
    failure = series.diagnose(failure, import_plan(name))
    item["attempts"] = [attempt.to_dict() for attempt in attempts_for([failure])]
    return item, problem_for(failure, "import-failed", "error", headline)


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
