"""Puts the packages that each work alone into one process, and finds the pairs that clash."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence

from ...advice.remedies import as_tried_fix, for_clash
from ...advice.report import explain
from ...base.causes import ChildDeath, ImportRaised
from ...base.problems import Problem
from ...base.text import one_line
from ...catalog.packages import Package
from ...engine.planning.plan import Plan
from ...engine.verdict import Remedy, Verdict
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
            for number, result in enumerate(order):
                if failure := _load(result, series):
                    module, plan, verdict = failure
                    verdict = series.diagnose(verdict, plan)
                    finding = self._order_finding(module, result.package, verdict)
                    if not verdict.culprit and not verdict.is_hang:  # each hang costs a timeout
                        finding = self._with_culprit(finding, module, result, order[:number])
                    found.append(finding)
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

    def _with_culprit(
        self, finding: Finding, module: str, later: PackageResult, earlier: Sequence[PackageResult]
    ) -> Finding:
        """Name the one package after which a later one fails, if there is such a package.

        The diagnosis replays all libraries before any import. That hides a fault which needs an
        init function to run between two loads, so here the packages are imported again in order.
        """
        count = _count_needed(earlier, lambda before: self._fails_after(before, later))
        if count == 0 or not self._fails_after([first := earlier[count - 1]], later):
            return finding
        names = later.package.name, first.package.name
        first_module = first.imported[0] if first.imported else first.extensions[0].module
        fixes = separately(first.package, later.package)[:1]
        if not self._fails_after([later], first):
            order = Remedy(is_early=True, module=module, before=first_module)
            fixes = (as_tried_fix(order), *fixes)
        headline = f"import {module} works alone, but fails after import {first_module}"
        problem = finding.problem._replace(headline=headline, fixes=fixes, packages=names)
        return Finding(("import-order", frozenset(names)), problem)

    def _fails_after(self, earlier: Sequence[PackageResult], result: PackageResult) -> bool:
        with self._open_series() as series:
            for each in earlier:
                _load(each, series)
            return _load(result, series) is not None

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

        *earlier, last = suspects[: max(_count_needed(suspects, self._exit_after), 1)]
        count = _count_needed(earlier, lambda before: self._exit_after([*before, last]))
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


def _count_needed(
    results: Sequence[PackageResult], fails: Callable[[Sequence[PackageResult]], object]
) -> int:
    """Return how many of the first results bring about a failure, given that all of them do."""
    return bisect_left(range(len(results)), True, key=lambda count: bool(fails(results[:count])))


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
