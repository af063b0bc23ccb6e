"""What the stages of a check find, and how findings become problems."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from ...base.results import Conflict
from ...catalog.packages import Package

SEVERITIES = ("error", "warning", "note")  # worst first


@dataclass(frozen=True)
class Finding:
    """One symptom. Findings that have the same `root` are one problem."""

    root: Hashable
    conflict: Conflict
    package: Package | None = None  # the one that was being checked
    # Set if no file is to blame. A required package that has the same symptom is then the root.
    symptom: Hashable = None

    @classmethod
    def of(cls, conflict: Conflict) -> Finding:
        """Wrap a broken rule. All that ask the same of the driver are one problem."""
        detail = conflict.remedy if conflict.kind == "driver" else frozenset(conflict.paths)
        return cls((conflict.kind, detail), conflict)


def merge(found: Iterable[Finding]) -> tuple[Conflict, ...]:
    """Make one problem of each root cause, worst first. The first of its worst findings leads."""
    groups: dict[Hashable, list[Conflict]] = {}
    for finding in found:
        groups.setdefault(finding.root, []).append(finding.conflict)
    problems = map(_merge_group, groups.values())
    return tuple(sorted(problems, key=lambda each: (_rank(each), each.kind, each.packages)))


def _merge_group(conflicts: Sequence[Conflict]) -> Conflict:
    lead = min(conflicts, key=_rank)
    same_kind = [each for each in conflicts if each.kind == lead.kind]
    paths = tuple(dict.fromkeys(path for each in (lead, *same_kind) for path in each.paths))
    packages = tuple(dict.fromkeys(name for each in (lead, *same_kind) for name in each.packages))
    message = lead.message
    affected = {name for each in conflicts for name in each.packages[:1]} - set(lead.packages)
    if affected:
        message += f". It also affects {', '.join(sorted(affected))}"
    elif len(paths) > len(lead.paths):
        message += f". {len(paths)} files have such a problem"
    return lead._replace(paths=paths, packages=packages, message=message)


def _rank(conflict: Conflict) -> int:
    return SEVERITIES.index(conflict.severity)


def are_tolerable(problems: Iterable[Conflict], is_strict: bool) -> bool:
    """Say whether no problem is an error, nor a warning in a strict check."""
    failing = SEVERITIES[:2] if is_strict else SEVERITIES[:1]
    return not any(problem.severity in failing for problem in problems)
