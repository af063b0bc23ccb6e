"""Finds the faults that show in the packages' records, without running any code.

These are files that are overwritten, missing or damaged, and violated requirements.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from ...advice import packages
from ...base import files
from ...base.problems import Problem, either
from ...catalog import installers, requirements
from ...catalog.packages import Package
from ...catalog.requirements import Need
from ...system import headers
from ...system.binary import BadBinary
from ..gpu_faults import compiler_mismatches
from .findings import Finding


def examine(installed: Sequence[Package], names: Collection[str] = ()) -> list[Finding]:
    """Examine every package that has native files, or only those of some names."""
    native = [each for each in installed if each.files and (not names or each.name in names)]
    by_key = {package.key: package for package in installed}
    needs = [need for package in native for need in requirements.needs_of(package, by_key)]
    found = [
        Finding(("overwritten", each.packages), each)
        for each in packages.overwritten(installed)
        if any(package.name in each.packages for package in native)
    ]
    # The fix for an overwritten file is to reinstall. That also restores missing and damaged files,
    # so those are not reported for the same packages.
    overwriting = {name for finding in found for name in finding.problem.packages}
    for package in native:
        if package.name not in overwriting:
            found += _missing(package)
            found += _damaged(package)
    violated = [
        each for each in needs if each.is_violated and each.provider and each.provider.files
    ]
    compilers = [
        each for each in compiler_mismatches(installed) if not names or each.packages[0] in names
    ]
    return found + list(map(_violation, violated)) + list(map(Finding.of, compilers))


def _missing(package: Package) -> Iterator[Finding]:
    usable = [file.path for file in package.files if not file.is_for_another_python]
    paths = [path for path in usable if files.identity(path) is None]
    if paths:
        fact = f"{packages.first_and_count(paths)} should be there"
        yield _reinstall_finding(package, "missing-file", paths, "has lost a file", fact)


def _damaged(package: Package) -> Iterator[Finding]:
    defects = {}
    for file in package.files:
        try:
            if files.identity(file.path):
                headers.read(file.path)
        except BadBinary as error:
            # A package may ship a file for another system, or a placeholder, on purpose.
            as_recorded = file.is_as_recorded() if error.cause.defect != "forbidden" else True
            if as_recorded is False or (as_recorded is None and error.cause.defect == "damaged"):
                defects[file.path] = error.cause.detail
    if defects:
        (path, detail), *others = defects.items()
        more = f", and {len(others)} more of its files are damaged" if others else ""
        yield damage(package, list(defects), f"{path} {detail}{more}")


def damage(package: Package, paths: Sequence[str], detail: str) -> Finding:
    """Make the finding for a package's unusable files."""
    return _reinstall_finding(package, "damaged", paths, "has a damaged file", detail)


def _reinstall_finding(
    package: Package, kind: str, paths: Sequence[str], fault: str, fact: str
) -> Finding:
    fixes, names = either(installers.reinstall(package)), (package.name,)
    problem = Problem(kind, "error", tuple(paths), f"{package} {fault}", (fact,), fixes, names)
    return Finding((kind, package), problem)


def _violation(need: Need) -> Finding:
    assert need.provider is not None
    names = need.dependent.name, need.provider.name
    headline, fixes = packages.describe_violation(need), packages.for_violation(need)
    problem = Problem("requirement", "warning", (), headline, (), fixes, names)
    return Finding(violation_root(need), problem._replace(how=f"requires {need.specification}"))


def violation_root(need: Need) -> tuple[str, ...]:
    """Return the root that a violated requirement shares with the failures that it causes."""
    return "requirement", need.dependent.key, need.provider.key if need.provider else ""
