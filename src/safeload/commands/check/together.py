"""Puts the packages that each work alone into one process, and finds the pairs that clash."""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from ...advice.remedies import IN_ITS_OWN_PROCESS
from ...advice.report import explain
from ...base.causes import ChildDeath, ImportRaised
from ...base.record import Record
from ...base.results import Conflict
from ...base.text import one_line
from ...catalog.packages import Package
from ...engine.host import Host
from ...engine.plan import Plan
from ...engine.verdict import Verdict
from ...system import headers, loader
from ...system.binary import BadBinary, Binary
from ..conflicts import conflicts_of_child
from ..series import ImportSeries, import_plan
from .findings import Finding
from .package import PackageResult
from .root_causes import RootCauses, how_it_fails


class TogetherCheck:
    """The check of one order of packages. `open_series` starts a fresh process."""

    def __init__(self, causes: RootCauses, open_series: Callable[[], ImportSeries]) -> None:
        self._causes = causes
        self._open_series = open_series

    def run(self, order: Sequence[PackageResult]) -> list[Finding]:
        """Load the packages in order, examine the process, and have it exit."""
        found = []
        with self._open_series() as series:
            for result in order:
                if failure := _load(result, series):
                    verdict = series.diagnose(failure.verdict, failure.plan)
                    found.append(self._order_finding(failure.module, result.package, verdict))
            snapshot = series.snapshot()
            found += map(Finding.of, conflicts_of_child(snapshot))
            found += self._borrowed_copies(snapshot)
            death = series.exit()
        return found + (self._exit_clash(order) if death else [])

    # A load that fails

    def _order_finding(self, module: str, package: Package, verdict: Verdict) -> Finding:
        explanation, culprit = explain(verdict), verdict.culprit
        problem, remedy = explanation.problem, explanation.remedy
        if isinstance(verdict.symptom, ImportRaised):
            problem = f"it raises {one_line(verdict.symptom.text)}"
        if not verdict.working_remedies:  # it works alone, so that much is known to help
            remedy = IN_ITS_OWN_PROCESS

        paths, packages = [verdict.candidate.path], [package.name]
        earlier = "the other packages"
        if culprit:
            paths.append(culprit.path)
            owner = self._causes.owner_of(culprit.path)
            packages += [owner.package.name] if owner and owner.package is not package else []
            earlier = f"import {culprit.importer}" if culprit.importer else culprit.path
        message = f"import {module} works alone, but fails after {earlier}: {problem}"
        conflict = Conflict(
            "import-order", "warning", tuple(paths), message, remedy or "", tuple(packages)
        )
        # The root is the unordered pair of packages that own the two files. That merges all the
        # packages that import the failing file, and the same conflict as seen in the reverse order.
        owners = [self._causes.owner_of(path) for path in paths]
        pair = frozenset(owner.package if owner else package for owner in owners)
        return Finding(("import-order", pair), conflict, how=how_it_fails(verdict))

    # A bundled library that another package's copy replaces

    def _borrowed_copies(self, process: Host) -> Iterator[Finding]:
        """Find each package that bundles a dependency, and has got another package's copy instead.

        The loader serves a name with the first library that has it, whatever an RPATH says.
        """
        for library in process.loaded:
            user = self._causes.owner_of(library.path)
            if user is None:
                continue
            for name in library.needs:
                served = process.by_key.get(name)
                lender = self._causes.owner_of(served.path) if served else None
                if lender is None or lender.package is user.package:
                    continue
                copies = [file.path for file in user.package.files if file.name == name]
                own = headers.try_read(copies[0]) if copies else None
                other = headers.try_read(lender.file.path)
                if own and other and _differ(own, other, library.needs):
                    yield _borrowed_copy_finding(user.package, own, lender.package, other.path)

    # An exit that fails

    def _exit_clash(self, order: Sequence[PackageResult]) -> list[Finding]:
        """Find two packages that make a normal exit fail, although neither does so alone.

        Two bisections find them: the first package after which the exit fails, and then the first
        package that has to come before that one.
        """
        suspects = [result for result in order if result.exits_normally]
        death = self._exit_after(suspects)
        if death is None:
            return []

        def count_needed(before: Sequence[PackageResult], after: Sequence[PackageResult]) -> int:
            def fails(count: int) -> bool:
                return self._exit_after([*before[:count], *after]) is not None

            return bisect_left(range(len(before)), True, key=fails)

        *earlier, last = suspects[: max(count_needed(suspects, []), 1)]
        count = count_needed(earlier, [last])
        if count == 0:  # it fails alone after all, though not each time
            return []
        first = earlier[count - 1]
        names = last.package.name, first.package.name
        message = f"with both {names[1]} and {names[0]} loaded, the process {death.ending} at exit"
        remedy = f"use {names[1]} and {names[0]} in separate processes, or other versions of them"
        conflict = Conflict("import-order", "warning", (), message, remedy, names)
        root = "import-order", frozenset([first.package, last.package])
        return [Finding(root, conflict, how=f"fails-at-exit with {first.package.key}")]

    def _exit_after(self, results: Sequence[PackageResult]) -> ChildDeath | None:
        with self._open_series() as series:
            for result in results:
                _load(result, series)
            return series.exit()


class _Failure(Record):
    module: str
    plan: Plan
    verdict: Verdict


def _load(result: PackageResult, series: ImportSeries) -> _Failure | None:
    """Import a package, and open its other extension modules. Stop at the first that fails."""
    for name in result.imported:
        verdict = series.try_import(name)
        if not verdict.passed:
            return _Failure(name, import_plan(name), verdict)
    for file in result.extensions:
        plan = series.open_plan(file.path, file.module)
        verdict = series.try_open(plan)
        if not verdict.passed:
            return _Failure(file.module, plan, verdict)
    return None


def _differ(own: Binary, served: Binary, users_needs: Sequence[str]) -> bool:
    """Say whether two copies of a library differ in a way that matters to a file that needs one.

    Wheels patch their libraries' search paths and the names of their dependencies. That is harmless
    unless the user of the library also links such a dependency, and so would now have two.
    """
    lost = set(map(loader.name_key, own.needed)) - set(map(loader.name_key, served.needed))
    if not lost.isdisjoint(users_needs):
        return True
    with suppress(BadBinary):
        if own.build_id() and served.build_id():
            return own.build_id() != served.build_id()
        return set(own.exports()) != set(served.exports())
    return False


def _borrowed_copy_finding(user: Package, own: Binary, lender: Package, served: str) -> Finding:
    name = os.path.basename(own.path)
    message = (
        f"{user} and {lender} bundle different copies of {name}. "
        f"If {lender.name} is imported first, {user.name} gets {served}"
    )
    remedy = f"use {user.name} and {lender.name} in separate processes, or other versions of them"
    names = user.name, lender.name
    conflict = Conflict("import-order", "warning", (own.path, served), message, remedy, names)
    return Finding(("import-order", frozenset([user, lender])), conflict, how="another copy")
