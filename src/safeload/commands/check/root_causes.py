"""Traces a failure in a child back to its root cause among the installed packages."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ... import catalog
from ...advice import missing
from ...advice.report import explain
from ...base import causes, paths
from ...base.results import Conflict
from ...catalog import requirements
from ...catalog.packages import Owner, Package
from ...engine.host import dependencies_first
from ...engine.verdict import Verdict
from ...system import headers, loader
from . import records
from .findings import Finding

_NO_DRIVER = "no driver"


class RootCauses:
    """Assigns roots to failures, using the faults that the packages' records have revealed.

    The errors among `from_records` are indexed by file and by package. A later failure that
    involves such a file or package gets the same root, and so merges with that error.
    """

    def __init__(self, installed: Sequence[Package], from_records: Sequence[Finding]) -> None:
        self._from_records = from_records
        self._by_key = {package.key: package for package in installed}
        self._by_name = {package.name: package for package in installed if package.files}
        self._files = {
            _key(file.path): Owner(each, file) for each in installed for file in each.files
        }
        self._file_faults: dict[str, Hashable] = {}  # by a file's path, and by its name
        self._package_faults: dict[Package, Hashable] = {}
        for finding in from_records:
            if finding.conflict.severity == "error":
                for path in finding.conflict.paths:
                    self._file_faults[_key(path)] = finding.root
                    self._file_faults[loader.name_key(os.path.basename(path))] = finding.root
                for name in finding.conflict.packages:
                    self._package_faults.setdefault(self._by_name[name], finding.root)

    def owner_of(self, path: str) -> Owner | None:
        """Return the package that has recorded a file, and its record of that file."""
        return self._files.get(_key(path))

    def required_by(self, package: Package) -> list[Package]:
        """List a package's direct and indirect requirements, each before its own requirements."""

        def providers(dependent: Package) -> list[Package]:
            needs = requirements.needs_of(dependent, self._by_key)
            return [need.provider for need in needs if need.provider]

        return dependencies_first([package], providers)[-2::-1]  # reversed, without `package`

    def records_concerning(
        self, chosen: Sequence[Package], found: Sequence[Finding]
    ) -> list[Finding]:
        """Pick the records' findings that name a chosen package, or that explain a failure."""
        names, roots = {package.name for package in chosen}, {finding.root for finding in found}
        return [
            finding
            for finding in self._from_records
            if finding.root in roots or not names.isdisjoint(finding.conflict.packages)
        ]

    def is_known(self, root: Hashable) -> bool:
        """Say whether a root is the lack of a driver, or a fault that the records show."""
        return root == _NO_DRIVER or any(root == each.root for each in self._from_records)

    def fault_of(self, package: Package) -> Hashable:
        """Return the root of a fault in the files of a package, or of one that it requires."""
        if not self._package_faults:
            return None
        roots = map(self._package_faults.get, [package, *self.required_by(package)])
        return next(filter(None, roots), None)

    def finding_for(
        self, verdict: Verdict, package: Package, kind: str, severity: str, prefix: str
    ) -> Finding:
        """Turn a failed load into a finding. The message starts with `prefix`."""
        path, cause = verdict.candidate.path, verdict.symptom
        blamed = _blamed_file(cause) or path
        corruption = self._corruption(cause, blamed)
        if corruption:
            return corruption

        explanation = explain(verdict)
        problem = explanation.problem
        if path not in problem and not problem.startswith(blamed):
            problem = f"{path}: {problem}"
        remedy = explanation.remedy or f"use another version or build of {package.name}"
        if isinstance(cause, causes.ChildDeath) and cause.status == "timeout":
            remedy = "if it is only slow, raise SAFELOAD_TIMEOUT"
        root = self._root_of(cause, blamed, explanation.status)
        if root == _NO_DRIVER:
            kind, severity = "load-failed", "note"
        # A missing library has no path, so a baseline identifies it by its name.
        absent = [cause.name] if isinstance(cause, causes.MissingDependency) else []
        owner = self.owner_of(blamed)
        names = tuple(dict.fromkeys([package.name, *([owner.package.name] if owner else [])]))
        conflict = Conflict(
            kind, severity, (blamed, *absent), f"{prefix}: {problem}", remedy, names
        )
        if isinstance(cause, causes.ChildDeath) and cause.check == causes.IMPORT_CHECK:
            return Finding(root, conflict, package, symptom=cause.ending)  # no file is to blame
        return Finding(root, conflict, package)

    def blame_requirements(self, found: Sequence[Finding]) -> list[Finding]:
        """Merge failures that a package only inherits from a package that it requires.

        If importing numpy raises, then importing scipy raises the same exception, and no file can
        be blamed for either. A finding whose `symptom` also occurs in a required package takes that
        package's root. If several match, the deepest requirement wins. Inherited findings are moved
        to the end, so that `merge` takes the message from the original one.
        """
        by_symptom = {(each.package, each.symptom): each for each in found if each.symptom}
        own, inherited = [], []
        for finding in found:
            source = None
            if finding.package and finding.symptom:
                for required in self.required_by(finding.package):
                    source = by_symptom.get((required, finding.symptom), source)
            if source:
                inherited.append(replace(finding, root=source.root))
            else:
                own.append(finding)
        return own + inherited

    def _root_of(self, cause: causes.Cause | None, blamed: str, status: str) -> Hashable:
        """Return the root of a failed load. The first of these that applies is the root:

        1. The lack of a driver.
        2. A recorded fault in the blamed file, in the missing library, or, for an undefined
           symbol, in one of the blamed file's dependencies.
        3. A recorded fault in the package that owns the blamed file.
        4. A violated requirement that explains a missing library or an undefined symbol.
        5. The failure itself: its status, with the library, package or file that is at fault.
        """
        suspects = [_key(blamed)]
        if isinstance(cause, causes.MissingDependency):
            if catalog.is_driver(cause.name):
                return _NO_DRIVER
            suspects += [loader.name_key(cause.name), _key(cause.name)]
        elif isinstance(cause, causes.UndefinedSymbol):
            binary = headers.try_read(blamed)
            suspects += map(loader.name_key, binary.needed if binary else ())
        for suspect in suspects:
            if suspect in self._file_faults:
                return self._file_faults[suspect]

        owner = self.owner_of(blamed)
        if owner and owner.package in self._package_faults:
            return self._package_faults[owner.package]
        if isinstance(cause, causes.MissingDependency):
            violation = missing.violated_requirement(cause)
            return records.violation_root(violation) if violation else (status, cause.name)
        if isinstance(cause, causes.UndefinedSymbol):
            if violation := requirements.violation_for_file(blamed, cause.provider):
                return records.violation_root(violation)
            # The root is not the symbol, because a library that is too old lacks many symbols.
            return status, cause.provider or (owner.package if owner else blamed)
        return status, blamed

    def _corruption(self, cause: causes.Cause | None, blamed: str) -> Finding | None:
        """Report a file that has crashed as damaged, if its hash differs from its record.

        Files are not hashed up front: that is slow, and a patched file that works is no problem.
        """
        owner = self.owner_of(blamed)
        is_crash = isinstance(cause, causes.ChildDeath | causes.StartupException)
        if owner is None or not is_crash or owner.package in self._package_faults:
            return None
        if owner.file.is_as_recorded() is False:
            detail = f"{blamed} does not load, and is no longer the file that was installed"
            return records.damage(owner.package, [blamed], detail)
        return None


def _blamed_file(cause: causes.Cause | None) -> str | None:
    match cause:
        case causes.BadFile() | causes.ChildDeath() | causes.LoaderLimit():
            return cause.file
        case causes.MissingDependency() | causes.UndefinedSymbol():
            return cause.dependent
    return None


def _key(path: str) -> str:
    return os.path.normcase(paths.absolute(path))
