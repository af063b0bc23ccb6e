"""`safeload doctor`: shows a DoctorReport on one screen."""

from __future__ import annotations

import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence

from ...advice.errors import trail
from ...advice.report import explain
from ...base.causes import ChildDeath
from ...engine import request
from ...engine.verdict import Verdict
from ..doctor import (
    Copy,
    DoctorReport,
    ImportReport,
    LibraryReport,
    examine_imports,
    examine_machine,
)
from .others import show_conflicts
from .terminal import Terminal, styled, styled_status

_OUTPUT_LINES = 12


def run(options: Namespace, terminal: Terminal) -> bool:
    """Examine the machine or a run of imports, and return whether all is fine."""
    request.require_supported()
    if options.modules:
        report = examine_imports(options.modules, request.parse_timeout(None), terminal.progress)
    else:
        report = examine_machine(terminal.progress)
    if terminal.is_json:
        terminal.json(report.to_dict())
        return report.ok

    for each in report.imports:
        terminal.line(f"import {each.module}: ", styled_status("failed" if each.error else "ok"))
    _show_libraries(report, terminal)
    _show_shadowed(report.libraries, terminal)
    runs = f"up to CUDA {report.driver_cuda}" if report.driver_cuda else None
    driver = ", ".join(filter(None, (report.driver_version, runs, report.driver_path)))
    terminal.line(styled("Driver: ", "heading"), driver or "none, so nothing can run on a GPU here")
    _show_problems(report, terminal)
    return report.ok


def _show_libraries(report: DoctorReport, terminal: Terminal) -> None:
    if not report.libraries:
        terminal.line(f"No NVIDIA library was {'loaded' if report.imports else 'found'}.")
        return
    heading = ("LIBRARY", "VERDICT", "VERSION", "CUDA", "FROM", "PATH")
    terminal.table(heading, map(_row, report.libraries))
    for library in report.libraries:
        if library.chosen is None and library.expected_failure:
            terminal.line(_why_unavailable(library.name, library.expected_failure))


def _row(library: LibraryReport) -> list[str]:
    copy, status = library.chosen, styled_status("ok")
    if copy is None:
        best = library.probe.main_verdict
        copy = Copy(best.candidate.path, best.candidate.found_via) if best else Copy()
        if library.expected_failure:
            status = styled("unavailable", "warning")
        else:
            status = styled_status(library.probe.status)
    facts = (copy.version, copy.cuda, copy.found_via, copy.path)
    return [library.name, status, *[str(fact or "-") for fact in facts]]


def _why_unavailable(name: str, expected_failure: Verdict) -> str:
    explanation = explain(expected_failure)
    text = f"{name} is unavailable: {explanation.problem}."
    return f"{text} To use it: {explanation.remedy}." if explanation.remedy else text


def _show_shadowed(libraries: Sequence[LibraryReport], terminal: Terminal) -> None:
    labels_by_folder = defaultdict(list)
    for library in libraries:
        for copy in library.shadowed:
            folder = f"{os.path.dirname(copy.path or '')} ({copy.found_via})"
            labels_by_folder[folder].append(f"{library.name} {copy.version or ''}".strip())
    if labels_by_folder:
        terminal.line(styled("Shadowed copies:", "heading"))
    for folder, labels in labels_by_folder.items():
        terminal.line(f"  {folder}: {', '.join(labels)}")


def _show_problems(report: DoctorReport, terminal: Terminal) -> None:
    troubles: list[tuple[str, str, Sequence[Verdict]]] = []  # severity, summary, verdicts
    troubles += [
        ("error", _import_failure(each), each.verdicts) for each in report.imports if each.error
    ]
    for library in report.libraries:
        verdicts = library.probe.verdicts
        if library.has_failed:
            summary = library.probe.error or "no usable copy"
            troubles.append(("error", f"{library.name}: {summary}", verdicts))
        elif library.chosen and len(verdicts) > 1:
            troubles.append(("warning", f"{library.name}: a copy was passed over", verdicts))
        elif library.probe.hazards:
            troubles.append(("warning", f"{library.name}: it has a hazard", verdicts))

    terminal.line(styled("Problems: ", "heading"), "" if troubles or report.problems else "none")
    for severity, summary, shown in troubles:
        headline, _, rest = summary.partition("\n")
        terminal.line(styled_status(severity), f" {headline}")
        if rest:
            terminal.lines(rest)
        if shown:
            terminal.lines(trail(shown))
    show_conflicts(report.problems, terminal)


def _import_failure(report: ImportReport) -> str:
    """Quote a failed import's exception in full, since that is where a package gives advice."""
    headline, *rest = (report.error or "").strip().splitlines()
    if not any(isinstance(verdict.symptom, ChildDeath) for verdict in report.verdicts):
        rest += report.output.splitlines()[-_OUTPUT_LINES:]  # a death's verdict shows it already
    quoted = [f"  | {line}" for line in rest if line.strip()]
    return "\n".join([f"import {report.module}: {headline}", *quoted])
