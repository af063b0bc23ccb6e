"""Imports every package into one process, to find those that fail after another."""

from __future__ import annotations

from collections.abc import Sequence

from ...causes import ImportRaised, Interference
from ...explain import explain
from ...installed.package import Package
from ...isolation.import_trial import ImportTrial
from ...probing.verdict import Verdict
from ...results import Conflict
from ..conflicts import conflicts_in
from ..leftovers import Leftovers
from ..series import ImportSeries
from .causes import RootCauses
from .findings import Finding
from .package_trial import TrialResult


def import_all(
    working: Sequence[TrialResult], causes: RootCauses, timeout: float, leftovers: Leftovers
) -> list[Finding]:
    """Import, in this order, packages that each work alone. One that fails is left out.

    Then apply the rules of `safeload conflicts` to the process.
    """
    found = []
    with ImportSeries(timeout, leftovers) as series:
        for result in working:
            for name in result.imported:
                trial = ImportTrial(name)
                verdict = series.try_import(trial)
                if not verdict.passed:
                    verdict = trial.find_culprit(verdict, series.snapshot(), timeout)
                    found.append(_finding(name, result.package, verdict, causes))
        conflicts = conflicts_in(series.snapshot())
    return found + list(map(Finding.of, conflicts))


def _finding(module: str, package: Package, verdict: Verdict, causes: RootCauses) -> Finding:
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
        held = causes.owner_of(culprit.path)
        packages += [held.package.name] if held and held.package is not package else []
        earlier = f"import {culprit.importer}" if culprit.importer else culprit.path
    message = f"import {module} works alone, but fails after {earlier}: {problem}"
    conflict = Conflict(
        "import-order", "warning", tuple(paths), message, remedy or "", tuple(packages)
    )
    # Every package that imports the failing file fails with it. So may the same pair, reversed.
    owners = [causes.owner_of(path) for path in paths]
    pair = frozenset(held.package if held else package for held in owners)
    return Finding(("import-order", pair), conflict)
