"""Reads a saved report, and compares a new one with it.

Users keep these files, so every release must read every format that a release has written.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from ...base.problems import SEVERITIES, Problem
from ...base.results import REPORT_FORMAT, Report
from ...catalog.packages import normalise
from .findings import Finding, merge
from .root_causes import RootCauses

_MAX_MIB = 32  # room for about 200,000 native files
_DEATHS = re.compile(r"\b(?:SIG[A-Z]+|hung|exited)\b")


@dataclass(frozen=True)
class Failure:
    """How one file fails for one package, in terms that are the same on every machine."""

    severity: str
    kind: str
    package: str
    file: str
    how: str


def failures_of(finding: Finding, roots: RootCauses) -> list[Failure]:
    """List a finding's failures, one for each of its files."""
    problem = finding.problem
    package = normalise(problem.packages[0]) if problem.packages else ""
    names = [_stable_name(path, roots) for path in problem.paths if os.path.dirname(path)]
    return [
        Failure(problem.severity, problem.kind, package, name, problem.how)
        for name in names or [""]
    ]


def _stable_name(path: str, roots: RootCauses) -> str:
    """Name a file by its place in its package. The suffix holds versions and Python's tag."""
    owner = roots.owner_of(path)
    if owner is None:
        return os.path.basename(path).partition(".")[0]
    relative = owner.file.relative.rpartition("site-packages/")[2]
    start = os.path.join(os.path.dirname(path), os.path.basename(path).partition(".")[0] + ".")
    if sum(file.path.startswith(start) for file in owner.package.files) > 1:
        return relative  # only the suffix tells libcore.so.1 from libcore.so.2
    return posixpath.join(posixpath.dirname(relative), os.path.basename(start).rstrip("."))


class Baseline:
    """A saved report. Raises ValueError if the file is not one that this release can read."""

    def __init__(self, path: str) -> None:
        data = _read(path)
        try:
            saved = json.loads(data)
            is_newer = saved["format"] > REPORT_FORMAT
            if not is_newer:
                self._machine = dict(saved["machine"])
                self._packages = _by_name(saved["packages"])
                self._problems = list(map(_Outline.of, saved["problems"]))
                self._has_failures = "failures" in saved  # version 0.2.0 did not list them
                self._excused = {
                    replace(failure, severity=milder)
                    for failure in map(_parse_failure, saved.get("failures", ()))
                    for milder in SEVERITIES[SEVERITIES.index(failure.severity) :]
                }
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            reason = f"it lacks the key {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{path} is not a report of `safeload check --json`: {reason}"
            ) from None
        if is_newer:
            raise ValueError(
                f"{path} has format {saved['format']}, and this safeload reads up to "
                f"{REPORT_FORMAT}: upgrade safeload"
            )

    def new_problems(self, failures: Mapping[Finding, Sequence[Failure]]) -> tuple[Problem, ...]:
        """Merge the findings that the saved report does not excuse.

        The report excuses a file that fails as it did then, for the same package, and no more
        severely. A report that lists only its problems excuses those that look the same.
        """
        if self._has_failures:
            return merge(each for each in failures if not self._excused.issuperset(failures[each]))
        return tuple(
            problem
            for problem in merge(failures)
            if not any(
                old.covers(_Outline.of(problem.to_conflict().to_dict())) for old in self._problems
            )
        )

    def differences(self, report: Report) -> Iterator[str]:
        """Yield a line for each difference in the machine, the packages and their files."""
        yield from _compare("", self._machine, report.machine)
        packages = _by_name(report.packages)
        for key in sorted({*self._packages, *packages}):
            old, new = self._packages.get(key), packages.get(key)
            if old is None or new is None or old["version"] != new["version"]:
                versions = [each["version"] if each else None for each in (old, new)]
                yield _change(key, *versions)
            else:
                yield from _compare(f"{key}: ", old["files"], new["files"])


def _read(path: str) -> bytes:
    limit = _MAX_MIB << 20
    try:
        with Path(path).open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot read the baseline {path}: {error.strerror}") from None
    if len(data) > limit:
        raise ValueError(f"the baseline {path} is larger than the limit of {_MAX_MIB} MiB")
    if not data.strip():
        raise ValueError(f"the baseline {path} is not a report: it is empty")
    return data


def _parse_failure(saved: Mapping[str, str]) -> Failure:
    return Failure(*[saved[field.name] for field in fields(Failure)])


def _by_name(packages: Any) -> dict[str, dict[str, Any]]:
    return {
        normalise(package["name"]): {
            "version": package["version"],
            "files": {file["path"]: _describe_file(file) for file in package["files"]},
        }
        for package in packages
    }


def _describe_file(file: Mapping[str, Any]) -> str | None:
    if file["size"] is None:
        return None
    build = f", build {file['build_id']}" if file["build_id"] else ""
    return f"{file['size']:,} bytes{build}"


@dataclass(frozen=True)
class _Outline:
    """What a merged problem says that is the same on every machine."""

    kind: str
    rank: int
    names: frozenset[str]  # of its packages and its files
    absent: frozenset[str]  # the libraries that are missing
    deaths: frozenset[str]  # the words of its message that say how a child ended
    breaks_package: bool  # the import of a top-level module fails

    @classmethod
    def of(cls, problem: Mapping[str, Any]) -> _Outline:
        absent = frozenset(path for path in problem["paths"] if not re.search(r"[/\\]", path))
        files = [re.split(r"[/\\]", path)[-1] for path in problem["paths"] if path not in absent]
        names = {f"package {normalise(name)}" for name in problem["packages"]}
        names |= {name.partition(".")[0] for name in files}
        deaths = frozenset(_DEATHS.findall(problem["message"]))
        breaks_package = bool(re.match(r"import \w+ ", problem["message"]))
        # Version 0.2.0 drew the line between these two kinds elsewhere.
        kind = problem["kind"].replace("import-failed", "load-failed")
        rank = SEVERITIES.index(problem["severity"])
        return cls(kind, rank, frozenset(names), absent, deaths, breaks_package)

    def covers(self, new: _Outline) -> bool:
        """Say whether a problem that version 0.2.0 has listed is the same as a present one."""
        # That version warned of any extension module that failed, unless the package's import did.
        was_extension = (self.kind, SEVERITIES[self.rank]) == ("load-failed", "warning")
        is_no_worse = new.rank >= self.rank or (was_extension and not new.breaks_package)
        # It also named only the first library that a file lacked.
        lacks_the_same = self.absent == new.absent or not self.absent.isdisjoint(new.absent)
        is_same_way = new.kind == self.kind and new.deaths == self.deaths and lacks_the_same
        return is_no_worse and is_same_way and new.names <= self.names


def _compare(start: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in {**old, **new}:
        before, after = _comparable(old.get(name)), _comparable(new.get(name))
        if before == after or (before, after) == (None, []):  # an older report lacks some lists
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _compare(start, before, after)
        elif isinstance(before, list) and isinstance(after, list):
            changes = [f"-{item}" for item in before if item not in after]
            changes += [f"+{item}" for item in after if item not in before]
            yield f"{start}{name}: {' '.join(changes) or 'in another order'}"
        else:
            yield _change(start + name, before, after)


def _comparable(value: Any) -> Any:
    """Turn each item of a list into text. A GPU is a mapping."""
    if not isinstance(value, list):
        return value
    return ["/".join(map(str, each.values())) if isinstance(each, dict) else each for each in value]


def _change(name: str, before: object, after: object) -> str:
    before, after = ("none" if each is None else each for each in (before, after))
    return f"{name}: was {before}, is {after}"
