"""`safeload check`: finds out whether the native code of the installed packages works.

`check` runs four stages, and each stage produces `findings`. `records` needs no child, and
`package` imports one package alone. `root_causes` gives each finding a root, so that one fault is
reported once, however many packages it breaks. `baseline` compares the report with a saved one.
"""

from __future__ import annotations

import itertools
import os
import platform
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import psutil

from ... import catalog
from ...advice.report import explain
from ...base import __version__
from ...base.causes import ImportRaised, Interference
from ...base.results import REPORT_FORMAT, Conflict, Report
from ...base.text import near_name
from ...catalog import owners
from ...catalog.packages import Package, RecordedFile, normalise
from ...catalog.vendors.nvidia import driver, libraries
from ...engine.verdict import Verdict
from ...system import headers, loader, process
from ...system.binary import BadBinary
from .. import driver_faults
from ..conflicts import conflicts_of_child
from ..probes import run_all
from ..series import ImportSeries, Leftovers
from . import findings, records
from .findings import Finding
from .package import PackageCheck, PackageResult
from .root_causes import RootCauses

_MEMORY_PER_CHILD = 1 << 30  # importing PyTorch takes half of this

# The variables that a report includes. They are listed in full, because a prefix such as "LD_"
# could match a variable that holds a secret.
_VARIABLES = (
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "LD_BIND_NOW", "LD_AUDIT", "GLIBC_TUNABLES"),
    *("CUDA_PATH", "CUDA_HOME", "CUDNN_PATH", "NCCL_HOME", "CUDA_MODULE_LOADING"),
    *("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"),
    *(["PATH"] if os.name == "nt" else []),
)


def check(
    names: Sequence[str],
    is_strict: bool,
    timeout: float,
    show_progress: Callable[[str], None] = lambda text: None,
) -> Report:
    """Check the named packages, or else every package that has native files."""
    installed = owners.packages()
    chosen = _choose(names, installed)

    # 1. Compare the files with their records, and the versions with the requirements. This covers
    # every package, because a fault in any package may break a chosen one.
    show_progress("reading the packages' records")
    causes = RootCauses(installed, records.examine(installed))

    with Leftovers() as leftovers:
        open_series = partial(ImportSeries, timeout, leftovers)

        # 2. Import each package in a fresh process, and open its other native files there.
        # The largest go first, so that the run does not end waiting for one slow import.
        def alone(package: Package, is_cancelled: Callable[[], bool]) -> PackageResult:
            with open_series(is_cancelled) as series:
                return PackageCheck(package, causes, series).run()

        largest_first = sorted(chosen, key=_import_cost, reverse=True)
        progress = "checked {} packages"
        results = run_all(alone, largest_first, show_progress, progress, _max_children())

        # 3. Import the working packages into one process, in alphabetical order and in reverse.
        def together(order: list[PackageResult], is_cancelled: Callable[[], bool]) -> list[Finding]:
            with open_series(is_cancelled) as series:
                return _import_together(order, causes, series)

        working = [result for result in results if result.imported]
        working.sort(key=lambda result: result.package.key)
        orders = [working] if working else []
        if len(working) > 1:
            orders.append(working[::-1])
        progress = "imported them together in {} orders"
        found_together = run_all(together, orders, show_progress, progress, _max_children())

    found = list(itertools.chain(*[result.findings for result in results], *found_together))

    # 4. Start the driver in a child, and make one problem of each root cause.
    found = causes.records_concerning(chosen, found) + found + _driver_findings(chosen)
    problems = findings.merge(causes.blame_requirements(found))
    packages = tuple(map(_package_facts, chosen))
    return Report(
        REPORT_FORMAT,
        findings.are_tolerable(problems, is_strict),
        _machine_facts(),
        packages,
        problems,
    )


def _choose(names: Sequence[str], installed: Sequence[Package]) -> list[Package]:
    if not names:
        return [package for package in installed if package.files]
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


def _import_together(
    working: Sequence[PackageResult], causes: RootCauses, series: ImportSeries
) -> list[Finding]:
    """Import packages that each work alone into one process, and report those that fail there.

    A module that fails is left out, and the rest continue. At the end, the rules of `safeload
    conflicts` are applied to the process.
    """
    found = []
    for result in working:
        for name in result.imported:
            verdict = series.try_import(name)
            if not verdict.passed:
                verdict = series.diagnose(verdict, name)
                found.append(_order_finding(name, result.package, verdict, causes))
    return found + list(map(Finding.of, conflicts_of_child(series.snapshot())))


def _order_finding(module: str, package: Package, verdict: Verdict, causes: RootCauses) -> Finding:
    explanation, culprit = explain(verdict), verdict.culprit
    problem, remedy = explanation.problem, explanation.remedy
    if isinstance(verdict.symptom, ImportRaised):
        problem = f"it raises {' '.join(verdict.symptom.text.split())}"
    if culprit is None and not isinstance(verdict.cause, Interference):
        remedy = f"import {module} first, or in a process of its own"

    paths, packages = [verdict.candidate.path], [package.name]
    earlier = "the other packages"
    if culprit:
        paths.append(culprit.path)
        owner = causes.owner_of(culprit.path)
        packages += [owner.package.name] if owner and owner.package is not package else []
        earlier = f"import {culprit.importer}" if culprit.importer else culprit.path
    message = f"import {module} works alone, but fails after {earlier}: {problem}"
    conflict = Conflict(
        "import-order", "warning", tuple(paths), message, remedy or "", tuple(packages)
    )
    # The root is the unordered pair of packages that own the two files. That merges all packages
    # that import the failing file, and the same conflict as seen in the reverse order.
    owners = [causes.owner_of(path) for path in paths]
    pair = frozenset(owner.package if owner else package for owner in owners)
    return Finding(("import-order", pair), conflict)


def _driver_findings(chosen: Sequence[Package]) -> list[Finding]:
    """Say whether the driver starts, and can run NVIDIA's libraries among these packages."""
    paths = [
        file.path
        for package in chosen
        for file in package.files
        if libraries.by_file_name(file.name)
    ]
    binaries = filter(None, map(headers.try_read, paths))
    # A package's own copy of the driver is not the one in use.
    users = [each for each in binaries if not catalog.is_driver(each.name)]
    return list(map(Finding.of, driver_faults.machine_conflicts(users)))


# The report's description of the machine and the packages. It names no user and no host.


def _machine_facts() -> dict[str, Any]:
    """Describe what native code depends on, outside the packages."""
    glibc, home = loader.glibc_version(), os.path.expanduser("~").rstrip(os.sep)
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return {
        "python": platform.python_version(),
        "safeload": __version__,
        "system": f"{platform.system()} {platform.release()}",
        "libc": f"glibc {glibc}" if glibc else None,
        "processor": platform.machine(),
        "features": process.processor_features(),
        "cores": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / (1 << 30)),
        "driver": driver.version(),
        "driver_cuda": driver_faults.newest_cuda(),
        "variables": {name: _abbreviate_home(home, value) for name, value in variables.items()},
    }


def _abbreviate_home(home: str, value: str) -> str:
    """Write the home folder as "~" in a list of paths. LD_PRELOAD may separate them by spaces."""
    if not home:
        return value
    separators = re.escape(f"{os.pathsep} ")
    at_start_of_entry = (
        rf"(?<![^{separators}]){re.escape(home)}(?![^{separators}{re.escape(os.sep)}])"
    )
    return re.sub(at_start_of_entry, "~", value)


def _package_facts(package: Package) -> dict[str, Any]:
    """Describe a package, and its native files as they are on disk."""
    files = list(map(_file_facts, package.files))
    return {"name": package.name, "version": package.version, "files": files}


def _file_facts(file: RecordedFile) -> dict[str, Any]:
    size = os.path.getsize(file.path) if os.path.isfile(file.path) else None
    try:
        build_id = headers.read(file.path).build_id()
    except BadBinary:
        build_id = None
    return {"path": file.relative, "size": size, "build_id": build_id}
