"""`safeload check`: shows a Report on one screen, and compares it with a saved one."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from ...base import paths
from ...base.results import Conflict, Report
from ...base.text import plural
from ...catalog.packages import normalise
from ...engine import request
from ..check import check
from ..check.baseline import Baseline
from ..check.findings import SEVERITIES, are_tolerable
from .others import show_conflicts
from .terminal import Terminal, styled

_MAX_NOTES = 3
_MAX_DIFFERENCES = 40


def run(options: Namespace, terminal: Terminal) -> bool:
    """Check the packages, and return whether no problem counts against them."""
    request.require_supported()
    is_strict, timeout = request.parse_strict(options.strict), request.parse_timeout(None)
    baseline = Baseline(paths.tidy(options.against)) if options.against is not None else None
    report = check(options.packages, is_strict, timeout, terminal.progress)

    new = [each for each in report.problems if not (baseline and baseline.has(each))]
    differences = list(baseline.differences(report)) if baseline else []
    report = report._replace(ok=are_tolerable(new, is_strict))
    if terminal.is_json:
        against = {"differences": differences, "new_problems": [each.to_dict() for each in new]}
        terminal.json(report.to_dict() | ({"against": against} if baseline else {}))
        return report.ok

    if baseline:
        terminal.line(styled("Differences: ", "heading"), "" if differences else "none")
        _show_some([f"  {line}" for line in differences], _MAX_DIFFERENCES, terminal)
    _show_problems(new, terminal)
    terminal.line(_summary(report, new))
    return report.ok


def _show_problems(problems: Sequence[Conflict], terminal: Terminal) -> None:
    notes = [each for each in problems if each.severity == "note"]
    show_conflicts([each for each in problems if each not in notes[_MAX_NOTES:]], terminal)
    if notes[_MAX_NOTES:]:
        terminal.line(f"... and {plural(len(notes) - _MAX_NOTES, 'more note')}, which --json lists")


def _show_some(lines: Sequence[str], most: int, terminal: Terminal) -> None:
    for line in lines[:most]:
        terminal.line(line)
    if lines[most:]:
        terminal.line(f"  ... and {len(lines) - most} more, which --json lists")


def _summary(report: Report, new: Sequence[Conflict]) -> str:
    counts = [plural(sum(each.severity == word for each in new), word) for word in SEVERITIES]
    if len(new) < len(report.problems):
        counts.append(f"{len(report.problems) - len(new)} more in the baseline")
    troubled = [each for each in report.problems if each.severity != "note"]
    names = {normalise(name) for each in troubled for name in each.packages}
    fine = [each for each in report.packages if normalise(each["name"]) not in names]
    file_count = sum(len(package["files"]) for package in fine)
    return (
        f"{', '.join(counts)}. No error or warning in {len(fine)} of "
        f"{plural(len(report.packages), 'package')}, with {plural(file_count, 'native file')}."
    )
