"""Findings, and how they are merged into the problems of a report.

One fault often causes many failures: a deleted library breaks every package that imports it. So
each finding has a `root`, a hashable key for its root cause, and each root is reported once.
A baseline compares the findings themselves, so that merging hides nothing from it.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from ...base.results import Conflict
from ...catalog.packages import Package

SEVERITIES = ("error", "warning", "note")  # worst first


@dataclass(frozen=True)
class Finding:
    """One failure or fault. Findings that have the same `root` become one problem."""

    root: Hashable
    conflict: Conflict
    package: Package | None = None  # the one that was being checked
    # What went wrong, if no file can be blamed. See `RootCauses.blame_requirements`.
    symptom: Hashable = None
    how: str = ""  # how its files fail, in words that are the same on every machine

    @classmethod
    def of(cls, conflict: Conflict) -> Finding:
        """Make a finding of a conflict. Driver conflicts with the same remedy share a root."""
        detail = conflict.remedy if conflict.kind == "driver" else frozenset(conflict.paths)
        return cls((conflict.kind, detail), conflict)


def merge(found: Iterable[Finding]) -> tuple[Conflict, ...]:
    """Make one problem of each root cause, and sort the problems worst first."""
    groups: dict[Hashable, list[Conflict]] = {}
    for finding in found:
        groups.setdefault(finding.root, []).append(finding.conflict)
    problems = map(_merge_group, groups.values())
    return tuple(sorted(problems, key=lambda each: (_rank(each), each.kind, each.packages)))


def _merge_group(conflicts: Sequence[Conflict]) -> Conflict:
    """Merge the conflicts that have one root.

    The most severe conflict, or the first of several, gives the kind, the message and the remedy.
    Conflicts of the same kind add their paths and packages. The message then names the other
    packages that are affected, or else counts the files.
    """
    lead = min(conflicts, key=_rank)
    same_kind = [each for each in conflicts if each.kind == lead.kind]
    paths = tuple(dict.fromkeys(path for each in (lead, *same_kind) for path in each.paths))
    packages = tuple(dict.fromkeys(name for each in (lead, *same_kind) for name in each.packages))
    message = lead.message
    affected = {name for each in conflicts for name in each.packages[:1]} - set(lead.packages)
    file_count = len({each.paths[:1] for each in same_kind})
    if affected:
        message += f". It also affects {', '.join(sorted(affected))}"
    elif file_count > 1 and lead.kind != "import-order":  # whose files are two sides of one clash
        message += f". {file_count} files have such a problem"
    lacking = [path for path in paths if not os.path.dirname(path) and path not in message]
    if lacking:
        message += f". Also not found: {', '.join(lacking)}"
    return lead._replace(paths=paths, packages=packages, message=message)


def _rank(conflict: Conflict) -> int:
    return SEVERITIES.index(conflict.severity)


def are_tolerable(problems: Iterable[Conflict], is_strict: bool) -> bool:
    """Say whether a check passes. An error fails it, and in a strict check so does a warning."""
    failing = SEVERITIES[:2] if is_strict else SEVERITIES[:1]
    return not any(problem.severity in failing for problem in problems)
