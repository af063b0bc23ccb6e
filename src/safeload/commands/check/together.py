"""Puts the packages that each work alone into one process, and finds the pairs that clash."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence

from ...advice.remedies import for_clash
from ...advice.report import explain
from ...base.causes import ChildDeath, ImportRaised
from ...base.problems import Problem
from ...base.text import one_line
from ...catalog.packages import Package
from ...engine.planning.plan import Plan
from ...engine.verdict import Verdict
from ..conflicts import conflicts_of_child, separately
from ..machines import Machine
from ..series import ImportSeries, import_plan
from .findings import Finding
from .package import PackageResult
from .root_causes import RootCauses, how_it_fails


class TogetherCheck:
    """The check of one order of packages. `open_series` starts a fresh process."""

    def __init__(
        self, roots: RootCauses, machine: Machine, open_series: Callable[[], ImportSeries]
    ) -> None:
        self._roots = roots
        self._machine = machine
        self._open_series = open_series

    def run(self, order: Sequence[PackageResult]) -> list[Finding]:
        """Load the packages in order, examine the process, and have it exit."""
        found = []
        with self._open_series() as series:
            for result in order:
                if failure := _load(result, series):
                    module, plan, verdict = failure
                    verdict = series.diagnose(verdict, plan)
                    found.append(self._order_finding(module, result.package, verdict))
            found += map(Finding.of, conflicts_of_child(series.snapshot(), self._machine))
            death = series.exit()
        return found + (self._exit_clash(order) if death else [])

    # A load that fails

    def _order_finding(self, module: str, package: Package, verdict: Verdict) -> Finding:
        symptom, culprit = explain(verdict).headline, verdict.culprit
        if isinstance(verdict.symptom, ImportRaised):
            symptom = f"it raises {one_line(verdict.symptom.text)}"
        paths, packages = [verdict.candidate.path], [package.name]
        earlier = "the other packages"
        if culprit:
            paths.append(culprit.path)
            owner = self._roots.owner_of(culprit.path)
            packages += [owner.package.name] if owner and owner.package is not package else []
            earlier = f"import {culprit.importer}" if culprit.importer else culprit.path
        headline = f"import {module} works alone, but fails after {earlier}"
        problem = Problem(
            "import-order", "warning", tuple(paths), headline, (symptom,), for_clash(verdict)
        )
        problem = problem._replace(packages=tuple(packages), how=how_it_fails(verdict))
        # The root is the unordered pair of packages that own the two files. That merges all the
        # packages that import the failing file, and the same problem as seen in the reverse order.
        owners = [self._roots.owner_of(path) for path in paths]
        pair = frozenset(owner.package.name if owner else package.name for owner in owners)
        return Finding(("import-order", pair), problem)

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
        headline = f"with both {names[1]} and {names[0]} loaded, the process {death.ending} at exit"
        fixes = separately(first.package, last.package)
        how = f"fails-at-exit with {first.package.key}"
        return [Finding.of(Problem("import-order", "warning", (), headline, (), fixes, names, how))]

    def _exit_after(self, results: Sequence[PackageResult]) -> ChildDeath | None:
        with self._open_series() as series:
            for result in results:
                _load(result, series)
            return series.exit()


def _load(result: PackageResult, series: ImportSeries) -> tuple[str, Plan, Verdict] | None:
    """Import a package, and open its other extension modules. Stop at the first that fails."""
    for name in result.imported:
        verdict = series.try_import(name)
        if not verdict.passed:
            return name, import_plan(name), verdict
    for file in result.extensions:
        plan = series.open_plan(file.path, file.module)
        verdict = series.try_open(plan)
        if not verdict.passed:
            return file.module, plan, verdict
    return None
