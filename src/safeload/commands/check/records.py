"""Finds the faults that show in the packages' records, without running any code.

These are files that are overwritten, missing or damaged, and violated requirements.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...advice import remedies
from ...base import files
from ...base.results import Conflict
from ...base.text import shell_command
from ...catalog import requirements
from ...catalog.packages import Package, RecordedFile
from ...catalog.requirements import Need
from ...system import headers
from ...system.binary import BadBinary
from .findings import Finding


def examine(installed: Sequence[Package]) -> list[Finding]:
    """Examine every package that has native files."""
    native = [package for package in installed if package.files]
    by_key = {package.key: package for package in installed}
    needs = [need for package in native for need in requirements.needs_of(package, by_key)]
    found = list(_overwritten(native, needs))
    # The fix for an overwritten file is to reinstall. That also restores missing and damaged files,
    # so those are not reported for the same packages.
    overwriting = {name for finding in found for name in finding.conflict.packages}
    for package in native:
        if not overwriting or package.name not in overwriting:
            found += _missing(package)
            found += _damaged(package)
    violated = [
        each for each in needs if each.is_violated and each.provider and each.provider.files
    ]
    return found + list(map(_violation, violated))


def _overwritten(native: Sequence[Package], needs: Sequence[Need]) -> Iterator[Finding]:
    """Find the packages that have installed different files at the same path.

    Installers allow this, as with onnxruntime and onnxruntime-gpu, and the last one wins. The
    records alone show it: two packages list one path with different hashes or sizes.

    Packages that share any such path form a group, and groups that share a package are joined. So
    three builds of one project are one finding, even if no file is in all three. Only the group's
    first file is hashed, to find out whose copy is on disk.
    """
    records_by_path: dict[str, dict[Package, RecordedFile]] = defaultdict(dict)
    for package in native:
        for file in package.files:
            records_by_path[os.path.normcase(file.path)][package] = file
    groups: dict[frozenset[Package], list[str]] = {}
    for records in filter(_records_disagree, records_by_path.values()):
        overlapping = [each for each in groups if not each.isdisjoint(records)]
        paths = [path for each in overlapping for path in groups.pop(each)]
        groups[frozenset(records).union(*overlapping)] = [*paths, next(iter(records.values())).path]

    for group, paths in groups.items():
        packages = tuple(sorted(group, key=lambda package: package.key))
        records = records_by_path[os.path.normcase(paths[0])]
        on_disk = next((each for each in records if records[each].is_as_recorded()), None)
        names = tuple(package.name for package in packages)
        message = f"{' and '.join(map(str, packages))} each installed {_first_and_count(paths)}"
        if on_disk:
            message += f", and the copy on disk is {on_disk.name}'s"
        remedy = _advice_to_keep(packages, _package_to_keep(packages, on_disk, needs))
        conflict = Conflict("overwritten", "error", tuple(paths), message, remedy, names)
        yield Finding(("overwritten", packages), conflict)


def _records_disagree(records: dict[Package, RecordedFile]) -> bool:
    hashes = {file.sha256 for file in records.values()} - {None}
    sizes = {file.size for file in records.values()} - {None}
    return len(hashes) > 1 or len(sizes) > 1


def _package_to_keep(
    packages: Sequence[Package], on_disk: Package | None, needs: Sequence[Need]
) -> Package:
    """Choose which of the packages that overwrite each other the user should keep.

    A variant such as onnxruntime-gpu comes first: the user chose it, whereas the plain package is
    usually pulled in as a requirement. Next comes a package that another package requires, and then
    the package whose file is on disk.
    """

    def priority(package: Package) -> tuple[bool, ...]:
        others = [each for each in packages if each is not package]
        is_variant = any(package.key.startswith(f"{other.key}-") for other in others)
        is_required = any(need.provider is package for need in needs)
        return is_variant, is_required, package is on_disk

    return max(packages, key=priority)


def _advice_to_keep(packages: Sequence[Package], kept: Package) -> str:
    commands = {"wheel": ("pip", "uninstall", "-y"), "conda": ("conda", "remove", "--force")}
    removals = []
    for kind, command in commands.items():
        names = [package.name for package in packages if package.kind == kind]
        if names:
            removals.append(shell_command(*command, *names))
    install = remedies.reinstall_package(kept)
    return f"keep only one of them: {', then '.join([*removals, install])}"


def _missing(package: Package) -> Iterator[Finding]:
    paths = [file.path for file in package.files if files.identity(file.path) is None]
    if paths:
        message = f"{package} has lost {_first_and_count(paths)}"
        yield _reinstall_finding(package, "missing-file", paths, message)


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
    return _reinstall_finding(package, "damaged", paths, f"in {package}, {detail}")


def _reinstall_finding(package: Package, kind: str, paths: Sequence[str], message: str) -> Finding:
    remedy = remedies.reinstall_package(package)
    conflict = Conflict(kind, "error", tuple(paths), message, remedy, (package.name,))
    return Finding((kind, package), conflict)


def _violation(need: Need) -> Finding:
    assert need.provider is not None
    names = need.dependent.name, need.provider.name
    message = remedies.describe_violation(need)
    conflict = Conflict("requirement", "warning", (), message, remedies.for_violation(need), names)
    return Finding(violation_root(need), conflict, how=f"requires {need.provider.key}")


def violation_root(need: Need) -> tuple[str, ...]:
    """Return the root that a violated requirement shares with the failures that it causes."""
    return "requirement", need.dependent.key, need.provider.key if need.provider else ""


def _first_and_count(paths: Sequence[str]) -> str:
    return paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1} more"
