"""`safeload check`: finds out whether the native code of the installed packages works.

`check` runs four stages, and each stage produces `findings`. `records` needs no child, `package`
imports one package alone, with the help of `unopened` and `sources`, and `together` imports them
all. `root_causes` gives each finding a root, so that one fault is reported once, however many
packages it breaks. `baseline` compares the findings with those of a saved report.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial

import psutil

from ...base.modules import find_spec
from ...base.problems import Problem
from ...base.results import REPORT_FORMAT, Report
from ...base.text import near_name
from ...catalog import owners
from ...catalog.packages import Package, normalise
from ...catalog.vendors.nvidia import libraries
from ...engine import request
from ...system import headers
from .. import driver_faults, facts
from ..gpu_faults import GpuCheck
from ..machines import Machine
from ..probes import run_all
from ..series import ImportSeries, Leftovers
from . import baseline, findings, records, sources
from .findings import Finding
from .package import PackageCheck, PackageResult
from .root_causes import RootCauses
from .together import TogetherCheck

_MEMORY_PER_CHILD = 1 << 30  # importing PyTorch takes half of this


@dataclass(frozen=True)
class Examination:
    """A report, its problems as data, and the findings that those merge."""

    report: Report
    problems: tuple[Problem, ...]
    failures: dict[Finding, list[baseline.Failure]]
    gpu_table: list[list[str]]


def check(
    names: Sequence[str],
    imports: Sequence[str],
    is_strict: bool,
    timeout: float,
    machine: Machine,
    show_progress: Callable[[str], None] = lambda text: None,
) -> Examination:
    """Check the named packages, or else all that may have native code. Also import some modules."""
    programs = list(map(_as_package, dict.fromkeys(imports)))
    show_progress("reading the packages' records")
    installed = owners.packages()
    chosen = _choose(names, installed)

    # 1. Compare the files with their records, and the versions with the requirements. This covers
    # every package, because a fault in any package may break a chosen one.
    roots = RootCauses(installed, records.examine(installed), machine.is_named)

    with Leftovers() as leftovers:
        open_series = partial(ImportSeries, timeout, leftovers)

        # 2. Import each package in a fresh process, and open its other native files there.
        # The largest go first, so that the run does not end waiting for one slow import.
        def alone(package: Package, is_cancelled: Callable[[], bool]) -> PackageResult:
            is_named = package in programs
            modules = package.top_modules if is_named else sources.modules_to_import(package)
            with open_series(is_cancelled) as series:
                return PackageCheck(package, roots, series).run(modules)

        largest_first = programs + sorted(chosen, key=_import_cost, reverse=True)
        progress = "imported alone: {}"
        results = run_all(alone, largest_first, show_progress, progress, _max_children())
        native = [each for each in results if each.has_native_code and each.package in chosen]
        native.sort(key=lambda result: result.package.key)

        # 3. Load the working packages into one process, in alphabetical order and in reverse.
        def together(order: list[PackageResult], is_cancelled: Callable[[], bool]) -> list[Finding]:
            return TogetherCheck(roots, machine, partial(open_series, is_cancelled)).run(order)

        working = [result for result in native if result.imported or result.extensions]
        orders = [working] if working else []
        if len(working) > 1:
            orders.append(working[::-1])
        progress = "orders of all together that are done: {}"
        found_together = run_all(together, orders, show_progress, progress, _max_children())

    # A package that turns out to have no native code is left out, unless the caller has named it.
    checked = [result.package for result in native]
    wanted = [each for each in results if names or each.package in (*checked, *programs)]
    found = list(itertools.chain(*[result.findings for result in wanted], *found_together))
    found += [_nothing_native(package) for package in chosen if names and package not in checked]

    # 4. Compare the packages with the driver and the GPUs. Make one problem of each root cause.
    gpu_check = GpuCheck.of_packages(machine, chosen)
    of_machine = [*_driver_problems(machine, chosen), *gpu_check.problems()]
    found = roots.records_concerning(chosen, found) + found + list(map(Finding.of, of_machine))
    found = roots.blame_requirements(found)
    problems = findings.merge(found)
    failures = {finding: baseline.failures_of(finding, roots) for finding in found}
    report = Report(
        REPORT_FORMAT,
        findings.are_tolerable(problems, is_strict),
        facts.machine_facts(machine),
        tuple(map(facts.package_facts, checked)),
        tuple([problem.to_conflict() for problem in problems]),
        facts.describe_environment(),
        tuple(map(asdict, dict.fromkeys(itertools.chain(*failures.values())))),
    )
    return Examination(report, problems, failures, gpu_check.table())


def _as_package(module: str) -> Package:
    """Describe one of the caller's own modules as a package that has no files."""
    request.check_module_name(module)
    top = module.partition(".")[0]
    if find_spec(top) is None:
        raise ValueError(f"there is no module named {top!r} to import")
    return Package("wheel", module, "", "", top_modules=[module])


def _may_have_native_code(package: Package) -> bool:
    if package.key == "safeload":
        return False
    return bool(package.files or package.has_own_finder or sources.may_load_libraries(package))


def _nothing_native(package: Package) -> Finding:
    headline = f"nothing native was found in {package}"
    fact = "It has no native file, and its import loads none. --import takes one of its modules"
    problem = Problem("not-native", "note", (), headline, (fact,), packages=(package.name,))
    return Finding(("not-native", package), problem)


def _choose(names: Sequence[str], installed: Sequence[Package]) -> list[Package]:
    if not names:
        return list(filter(_may_have_native_code, installed))
    by_key = {package.key: package for package in installed}
    by_key |= {normalise(each.name): each for each in installed if each.kind == "conda"}
    for name in names:
        if normalise(name) not in by_key:
            raise ValueError(f"no package named {name!r} is installed{_name_hint(name, installed)}")
    return list(dict.fromkeys(by_key[normalise(name)] for name in names))


def _name_hint(name: str, installed: Sequence[Package]) -> str:
    for package in installed:
        if name in package.top_modules:
            return f"; the module {name} belongs to {package.name}"
    guess = near_name(name, [package.key for package in installed])
    return f". Did you mean {guess!r}?" if guess else ""


def _import_cost(package: Package) -> int:
    return sum(file.size or 0 for file in package.files) if package.modules() else 0


def _max_children() -> int:
    """Return how many children fit in the memory that is free now."""
    return max(psutil.virtual_memory().available // _MEMORY_PER_CHILD, 1)


def _driver_problems(machine: Machine, chosen: Sequence[Package]) -> list[Problem]:
    """Say whether the driver starts, and can run NVIDIA's libraries among these packages."""
    recorded = [file for package in chosen for file in package.files]
    binaries = [
        headers.try_read(file.path) for file in recorded if libraries.by_file_name(file.name)
    ]
    return list(driver_faults.of_machine(machine, list(filter(None, binaries))))
