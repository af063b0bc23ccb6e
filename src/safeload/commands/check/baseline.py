"""Reads a saved report, and compares a new one with it.

Users keep these files, so every release must read every format that a release has written.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...base.results import REPORT_FORMAT, Conflict, Report
from ...catalog.packages import normalise
from .findings import SEVERITIES

_MAX_SIZE = 256 << 20


class Baseline:
    """A saved report. Raises ValueError if the file is not one that this release can read."""

    def __init__(self, path: str) -> None:
        try:
            with Path(path).open("rb") as file:
                saved = json.loads(file.read(_MAX_SIZE))
            is_newer = saved["format"] > REPORT_FORMAT
            if not is_newer:
                self._machine = dict(saved["machine"])
                self._packages = _by_name(saved["packages"])
                self._problems = list(map(_identity, saved["problems"]))
        except OSError as error:
            raise ValueError(f"cannot read the baseline {path}: {error.strerror}") from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ValueError(f"{path} is not a report of `safeload check --json`") from None
        if is_newer:
            raise ValueError(
                f"{path} has format {saved['format']}, and this safeload reads up to "
                f"{REPORT_FORMAT}: upgrade safeload"
            )

    def has(self, problem: Conflict) -> bool:
        """Say whether the saved report already has a problem.

        A problem is new if it has become more severe, or involves another file or package.
        """
        kind, rank, names = _identity(problem.to_dict())
        return any(
            kind == old_kind and rank >= old_rank and names <= old_names
            for old_kind, old_rank, old_names in self._problems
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


def _identity(problem: Mapping[str, Any]) -> tuple[object, int, set[str]]:
    """Return a problem's kind, severity and names, in a form that is stable across machines.

    File names lose their folders and their suffixes, which hold versions and Python's tag. A path
    with no folder is the name of a missing library, and that counts as a different kind.
    """
    names = {f"package {normalise(name)}" for name in problem["packages"]}
    names |= {re.split(r"[/\\]", path)[-1].partition(".")[0] for path in problem["paths"]}
    lacks_a_library = any(not re.search(r"[/\\]", path) for path in problem["paths"])
    return (problem["kind"], lacks_a_library), SEVERITIES.index(problem["severity"]), names


def _compare(start: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for name in {**old, **new}:
        before, after = old.get(name), new.get(name)
        if before == after:
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _compare(start, before, after)
        elif isinstance(before, list) and isinstance(after, list):
            changes = [f"-{item}" for item in before if item not in after]
            changes += [f"+{item}" for item in after if item not in before]
            yield f"{start}{name}: {' '.join(changes) or 'in another order'}"
        else:
            yield _change(start + name, before, after)


def _change(name: str, before: object, after: object) -> str:
    before, after = ("none" if each is None else each for each in (before, after))
    return f"{name}: was {before}, is {after}"
