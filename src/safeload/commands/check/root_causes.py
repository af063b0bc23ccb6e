"""Traces a failure in a child back to its root cause among the installed packages."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ... import catalog
from ...advice import missing, packages, symbols
from ...advice.messages import explain_cause
from ...advice.problems import lacking, problem_for
from ...base import causes, paths
from ...base.problems import Fixes
from ...base.text import one_line
from ...catalog import requirements
from ...catalog.packages import Owner, Package, normalise
from ...engine.host import dependencies_first
from ...engine.verdict import Verdict
from ...system import headers, loader
from . import records
from .findings import Finding

_NO_DRIVER = "no driver"
_PATH_OR_ADDRESS = re.compile(r"\S*([/\\]|0x)\S*")


class RootCauses:
    """Assigns roots to failures, using the faults that the packages' records have revealed.

    A later failure that involves a lost or damaged file gets that file's root, and so merges with
    the error about the file. Packages that have overwritten each other are a mixture, Python files
    included, so every failure of theirs gets that root.
    """

    def __init__(
        self,
        installed: Sequence[Package],
        from_records: Sequence[Finding],
        is_for_another_machine: bool,
    ) -> None:
        self._is_for_another_machine = is_for_another_machine
        self._from_records = from_records
        self._by_key = {package.key: package for package in installed}
        self._by_name = {package.name: package for package in installed if package.files}
        self._conda_packages = {each.name: each for each in installed if each.kind == "conda"}
        self._files = {
            _key(file.path): Owner(each, file) for each in installed for file in each.files
        }
        self._file_faults: dict[str, Hashable] = {}  # by a file's path, and by its name
        self._better_fixes: dict[Hashable, Fixes] = {}  # than the records alone could give
        self._overwritten: dict[Package, Hashable] = {}
        for finding in from_records:
            if finding.problem.severity == "error":
                for path in finding.problem.paths:
                    self._file_faults[_key(path)] = finding.root
                    self._file_faults[loader.name_key(os.path.basename(path))] = finding.root
            if finding.problem.kind == "overwritten":
                for name in finding.problem.packages:
                    self._overwritten[self._by_name[name]] = finding.root

    def owner_of(self, path: str) -> Owner | None:
        """Return the package that has recorded a file, and its record of that file."""
        return self._files.get(_key(path))

    def required_by(self, package: Package) -> list[Package]:
        """List a package's direct and indirect requirements, each before its own requirements."""

        def providers(dependent: Package) -> list[Package]:
            needs = requirements.needs_of(dependent, self._by_key)
            return [need.provider for need in needs if need.provider]

        return dependencies_first([package], providers)[-2::-1]  # reversed, without `package`

    def is_complete_conda_package(self, package: Package) -> bool:
        """Say whether a package is conda's, and has all its direct and indirect requirements."""

        def providers(dependent: Package) -> list[Package]:
            return list(filter(None, map(self._conda_packages.get, dependent.conda_depends)))

        required = dependencies_first([package], providers)
        names = {name for each in required for name in each.conda_depends}
        return bool(names) and all(
            name in self._conda_packages or normalise(name) in self._by_key for name in names
        )

    def records_concerning(
        self, chosen: Sequence[Package], found: Sequence[Finding]
    ) -> list[Finding]:
        """Pick the records' findings that name a chosen package, or that explain a failure."""
        names, roots = {package.name for package in chosen}, {finding.root for finding in found}
        picked = []
        for finding in self._from_records:
            if finding.root in roots or not names.isdisjoint(finding.problem.packages):
                fixes = self._better_fixes.get(finding.root, finding.problem.fixes)
                picked.append(finding.with_problem(fixes=fixes))
        return picked

    def users_named_in(self, exception: str, package: Package) -> list[str]:
        """List the modules that an exception names, of the packages that may require `package`."""
        words = set(re.findall(r"\w+", exception))
        return [
            module
            for user in self._by_key.values()
            for module in user.top_modules
            if module in words
            and user is not package
            and any(package.key in normalise(each) for each in user.fields("Requires-Dist"))
        ]

    def is_known(self, root: Hashable) -> bool:
        """Say whether a root is the lack of a driver, or a fault that the records show."""
        return root == _NO_DRIVER or any(root == each.root for each in self._from_records)

    def is_settled(self, root: Hashable) -> bool:
        """Say whether a root's severity is beyond doubt: the lack of a driver, or a faulty file."""
        return root == _NO_DRIVER or root in self._file_faults.values()

    def fault_behind(self, package: Package, exception: str) -> Hashable:
        """Return the root of a recorded fault that explains the exception of a package's import.

        The fault is in the package, or in one that it requires. A lost or damaged file counts only
        if the exception names that file's module.
        """
        if not self._file_faults:
            return None
        words = set(re.findall(r"\w+", exception))
        for suspect in (package, *self.required_by(package)):
            if suspect in self._overwritten:
                return self._overwritten[suspect]
            for file in suspect.files:
                root = self._file_faults.get(_key(file.path))
                if root and os.path.basename(file.path).partition(".")[0] in words:
                    return root
        return None

    def finding_for(
        self, verdict: Verdict, package: Package, kind: str, severity: str, prefix: str
    ) -> Finding:
        """Turn a failed load into a finding. `prefix` starts the headline."""
        cause, blamed = verdict.symptom, verdict.blamed_file
        corruption = self._corruption(cause, blamed)
        if corruption:
            return corruption

        root = self.root_of(verdict)
        if root == _NO_DRIVER:
            kind, severity = "load-failed", "note"
        is_overwritten = root in self._overwritten.values()
        if (
            is_overwritten
            and severity == "error"
            and (found := packages.overwriting_behind(verdict))
        ):
            self._better_fixes[root] = found.fixes  # the failure shows whose copy does not work
        problem, owner = problem_for(verdict, kind, severity, prefix), self.owner_of(blamed)
        names = dict.fromkeys([package.name, *([owner.package.name] if owner else [])])
        problem = problem._replace(packages=tuple(names), how=how_it_fails(verdict))
        finding = Finding(root, problem, package)
        if isinstance(cause, causes.ChildDeath) and cause.check == causes.IMPORT_CHECK:
            return replace(finding, symptom=cause.ending)  # no file is to blame
        if isinstance(cause, causes.InitRaised):
            return replace(
                finding, root=self.fault_behind(package, cause.text) or root, symptom=cause.text
            )
        return finding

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

    def root_of(self, verdict: Verdict) -> Hashable:
        """Return the root of a failed load. The first of these that applies is the root:

        1. The lack of a driver. For another machine, so is a symbol that this one's driver lacks.
        2. A recorded fault in the blamed file, in the missing library, or, for an undefined
           symbol, in one of the blamed file's dependencies.
        3. The overwriting of the package that owns the blamed file.
        4. A violated requirement that explains a missing library or an undefined symbol.
        5. The failure itself: its kind, with the library, package or file that is at fault.
        """
        cause = verdict.symptom
        kind, blamed = type(cause).__name__, verdict.blamed_file
        suspects = [_key(blamed)]
        if isinstance(cause, causes.MissingDependency):
            if catalog.is_driver(cause.name):
                return _NO_DRIVER
            suspects += [loader.name_key(cause.name), _key(cause.name)]
        elif isinstance(cause, causes.UndefinedSymbol):
            if self._is_for_another_machine and symbols.driver_that_lacks(cause, verdict):
                return _NO_DRIVER
            binary = headers.try_read(blamed)
            suspects += map(loader.name_key, binary.needed if binary else ())
        for suspect in suspects:
            if suspect in self._file_faults:
                return self._file_faults[suspect]

        owner = self.owner_of(blamed)
        if owner and owner.package in self._overwritten:
            return self._overwritten[owner.package]
        if isinstance(cause, causes.MissingDependency):
            violation = missing.violated_requirement(cause)
            return records.violation_root(violation) if violation else (kind, cause.name)
        if isinstance(cause, causes.UndefinedSymbol):
            if violation := requirements.violation_for_file(blamed, cause.provider):
                return records.violation_root(violation)
            # The root is not the symbol, because a library that is too old lacks many symbols.
            return kind, cause.provider or (owner.package if owner else blamed)
        return kind, owner.package if owner and isinstance(cause, causes.ForeignBuild) else blamed

    def _corruption(self, cause: causes.Cause | None, blamed: str) -> Finding | None:
        """Report a file that has crashed as damaged, if its hash differs from its record.

        Files are not hashed up front: that is slow, and a patched file that works is no problem.
        """
        owner = self.owner_of(blamed)
        is_crash = isinstance(cause, causes.ChildDeath | causes.StartupException)
        if owner is None or not is_crash:
            return None
        if owner.package in self._overwritten or _key(blamed) in self._file_faults:
            return None  # the records have shown that already
        if owner.file.is_as_recorded() is False:
            detail = f"{blamed} does not load, and is no longer the file that was installed"
            return records.damage(owner.package, [blamed], detail)
        return None


def is_absent_library(root: Hashable) -> bool:
    """Say whether a root is a library that was not found, and that no record accounts for."""
    return isinstance(root, tuple) and root[0] == causes.MissingDependency.__name__


def how_it_fails(verdict: Verdict) -> str:
    """Describe a failure for a baseline, without anything that varies between machines."""
    match verdict.symptom:
        case causes.ChildDeath(status="timeout"):
            return "hangs"
        case causes.ChildDeath(ending=ending):
            return ending
        case causes.MissingDependency():
            return f"needs {' '.join(map(os.path.basename, lacking(verdict)))}"
        case causes.UndefinedSymbol(symbol=symbol, version=version):
            return f"needs {symbol or version}"
        case causes.ImportRaised(text=text) | causes.InitRaised(text=text):
            return f"raises {one_line(_PATH_OR_ADDRESS.sub('', text), 300)}"
    return explain_cause(verdict).kind


def _key(path: str) -> str:
    return os.path.normcase(paths.absolute(path))
