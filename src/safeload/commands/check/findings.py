"""Findings, and how they are merged into the problems of a report.

One fault often causes many failures: a deleted library breaks every package that imports it. So
each finding has a `root`, a hashable key for its root cause, and each root is reported once.
A baseline compares the findings themselves, so that merging hides nothing from it.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from ...advice.missing import by_project
from ...base.problems import SEVERITIES, Problem
from ...base.text import listed
from ...catalog.packages import Package


@dataclass(frozen=True)
class Finding:
    """One failure or fault. Findings that have the same `root` become one problem."""

    root: Hashable
    problem: Problem
    package: Package | None = None  # the one that was being checked
    # What went wrong, if no file can be blamed. See `RootCauses.blame_requirements`.
    symptom: Hashable = None

    @classmethod
    def of(cls, problem: Problem) -> Finding:
        """Make a finding of a problem. Driver problems with the same fixes share a root."""
        detail = problem.fixes if problem.kind == "driver" else frozenset(problem.paths)
        if problem.kind == "import-order":  # in either order, the pair of packages is the cause
            return cls((problem.kind, frozenset(problem.packages)), problem)
        return cls((problem.kind, detail, problem.how), problem)

    def with_problem(self, **changes: object) -> Finding:
        """Return a copy in whose problem some fields are changed."""
        return replace(self, problem=self.problem._replace(**changes))


def merge(found: Iterable[Finding]) -> tuple[Problem, ...]:
    """Make one problem of each root cause, and sort the problems worst first."""
    groups: dict[Hashable, list[Problem]] = {}
    for finding in found:
        groups.setdefault(finding.root, []).append(finding.problem)
    problems = map(_merge_group, groups.values())
    return tuple(sorted(problems, key=lambda each: (each.rank, each.kind, each.packages)))


def _merge_group(problems: Sequence[Problem]) -> Problem:
    """Merge the problems that have one root.

    The most severe problem, or the first of several, gives the kind, the words and the fixes.
    Problems of the same kind add their paths and packages. A fact then names the other
    packages that are affected, or else counts the files.
    """
    lead = min(problems, key=lambda each: each.rank)
    same_kind = [each for each in problems if each.kind == lead.kind]
    paths = tuple(dict.fromkeys(path for each in (lead, *same_kind) for path in each.paths))
    packages = tuple(dict.fromkeys(name for each in (lead, *same_kind) for name in each.packages))
    affected = {name for each in problems for name in each.packages[:1]} - set(lead.packages)
    file_count = len({each.paths[:1] for each in same_kind})
    if affected:
        lead = lead.with_facts(f"It also affects {listed(sorted(affected))}")
    elif file_count > 1 and lead.kind != "import-order":  # whose files are two sides of one clash
        lead = lead.with_facts(f"{file_count} files have such a problem")
    if lacking := [each for each in paths if not os.path.dirname(each) and each not in lead.paths]:
        lead = lead.with_facts(f"Also not found: {by_project(lacking)}")
    return lead._replace(paths=paths, packages=packages)


def are_tolerable(problems: Iterable[Problem], is_strict: bool) -> bool:
    """Say whether a check passes. An error fails it, and in a strict check so does a warning."""
    failing = SEVERITIES[:2] if is_strict else SEVERITIES[:1]
    return not any(problem.severity in failing for problem in problems)
