"""Findings, and how they are merged into the problems of a report.

One fault often causes many failures: a deleted library breaks every package that imports it. So
each finding has a `root`, a hashable key for its root cause, and each root is reported once.
A baseline compares the findings themselves, so that merging hides nothing from it.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from ...advice.missing import by_project
from ...base.problems import Problem
from ...base.text import listed
from ...catalog.packages import Package

SEVERITIES = ("error", "warning", "note")  # worst first


@dataclass(frozen=True)
class Finding:
    """One failure or fault. Findings that have the same `root` become one problem."""

    root: Hashable
    problem: Problem
    package: Package | None = None  # the one that was being checked
    # What went wrong, if no file can be blamed. See `RootCauses.blame_requirements`.
    symptom: Hashable = None
    how: str = ""  # how its files fail, in words that are the same on every machine

    @classmethod
    def of(cls, problem: Problem) -> Finding:
        """Make a finding of a problem. Driver problems with the same fixes share a root."""
        if problem.kind == "gpu-code":  # a baseline excuses it only for the same GPU
            return cls(problem.headline, problem, how=problem.headline.rpartition("the GPU ")[2])
        detail = problem.fixes if problem.kind == "driver" else frozenset(problem.paths)
        return cls((problem.kind, detail), problem)


def merge(found: Iterable[Finding]) -> tuple[Problem, ...]:
    """Make one problem of each root cause, and sort the problems worst first."""
    groups: dict[Hashable, list[Problem]] = {}
    for finding in found:
        groups.setdefault(finding.root, []).append(finding.problem)
    problems = map(_merge_group, groups.values())
    return tuple(sorted(problems, key=lambda each: (_rank(each), each.kind, each.packages)))


def _merge_group(problems: Sequence[Problem]) -> Problem:
    """Merge the problems that have one root.

    The most severe problem, or the first of several, gives the kind, the words and the fixes.
    Problems of the same kind add their paths and packages. A fact then names the other
    packages that are affected, or else counts the files.
    """
    lead = min(problems, key=_rank)
    same_kind = [each for each in problems if each.kind == lead.kind]
    paths = tuple(dict.fromkeys(path for each in (lead, *same_kind) for path in each.paths))
    packages = tuple(dict.fromkeys(name for each in (lead, *same_kind) for name in each.packages))
    affected = {name for each in problems for name in each.packages[:1]} - set(lead.packages)
    file_count = len({each.paths[:1] for each in same_kind})
    if affected:
        lead = lead.with_facts(f"It also affects {listed(sorted(affected))}")
    elif file_count > 1 and lead.kind != "import-order":  # whose files are two sides of one clash
        lead = lead.with_facts(f"{file_count} files have such a problem")
    if lacking := [
        each for each in paths if not os.path.dirname(each) and each not in lead.message
    ]:
        lead = lead.with_facts(f"Also not found: {by_project(lacking)}")
    return lead._replace(paths=paths, packages=packages)


def _rank(problem: Problem) -> int:
    return SEVERITIES.index(problem.severity)


def are_tolerable(problems: Iterable[Problem], is_strict: bool) -> bool:
    """Say whether a check passes. An error fails it, and in a strict check so does a warning."""
    failing = SEVERITIES[:2] if is_strict else SEVERITIES[:1]
    return not any(problem.severity in failing for problem in problems)
