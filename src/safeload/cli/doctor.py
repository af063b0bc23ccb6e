"""`safeload doctor`: the report of `diagnosis.doctor`, on one screen."""

from __future__ import annotations

import os
from argparse import Namespace
from collections import defaultdict

from .. import request
from ..diagnosis.doctor import Report, examine_imports, examine_machine, is_excused
from ..loading.report import trail
from ..results import Attempt, Conflict
from ..system import loader
from .commands import show_conflicts
from .parallel import run_all
from .terminal import Terminal, styled, verdict


def run(options: Namespace, terminal: Terminal) -> bool:
    loader.require_supported()
    if options.modules:
        report = examine_imports(options.modules, request.parse_timeout(None), terminal.progress)
    else:
        report = examine_machine(lambda work, names: run_all(work, names, terminal))
    if terminal.is_json:
        terminal.json(report)
        return bool(report["ok"])

    for each in report["imports"]:
        terminal.line(f"import {each['module']}: ", verdict("ok" if each["ok"] else "failed"))
    _show_libraries(report, terminal)
    _show_shadowed(report["libraries"], terminal)
    version, path = report["driver"]["version"], report["driver"]["path"]
    driver = ", ".join(filter(None, (version, path))) or "none, so nothing can run on a GPU here"
    terminal.line(styled("Driver: ", "heading"), driver)
    _show_problems(report, terminal)
    return bool(report["ok"])


def _show_libraries(report: Report, terminal: Terminal) -> None:
    if not report["libraries"]:
        terminal.line(f"No NVIDIA library was {'loaded' if report['imports'] else 'found'}.")
        return
    rows, reasons = [], []
    for each in report["libraries"]:
        first = each["attempts"][0] if each["attempts"] else _untried(each)
        shown = each if each["ok"] else first
        word = verdict("ok" if each["ok"] else first["status"])
        if not each["ok"] and is_excused(each):
            word = styled("unavailable", "warning")
            reasons.append(f"{each['name']} needs {first['message'].partition(' needs ')[2]}")
        facts = (each["version"], each["cuda"], shown.get("found_via"), shown.get("path"))
        rows.append([each["name"], word, *[str(fact or "-") for fact in facts]])
    terminal.table(("LIBRARY", "VERDICT", "VERSION", "CUDA", "FROM", "PATH"), rows)
    for reason in reasons:
        terminal.line(reason.replace("\nFix:", ". To use it:"))


def _untried(library: Report) -> Report:
    return {"status": "no-verdict" if library["error"] else "not-found"}


def _show_shadowed(libraries: list[Report], terminal: Terminal) -> None:
    by_folder = defaultdict(list)
    for library in libraries:
        for copy in library["shadowed"]:
            label = f"{library['name']} {copy['version'] or ''}".strip()
            by_folder[f"{os.path.dirname(copy['path'])} ({copy['found_via']})"].append(label)
    if by_folder:
        terminal.line(styled("Shadowed copies:", "heading"))
    for folder, labels in by_folder.items():
        terminal.line(f"  {folder}: {', '.join(labels)}")


def _show_problems(report: Report, terminal: Terminal) -> None:
    troubled = [(f"import {e['module']}", e) for e in report["imports"] if not e["ok"]]
    troubled += [
        (each["name"], each)
        for each in report["libraries"]
        if (len(each["attempts"]) > 1 if each["ok"] else not is_excused(each))
    ]
    is_quiet = not troubled and not report["problems"]
    terminal.line(styled("Problems: ", "heading"), "none" if is_quiet else "")
    for name, each in troubled:
        summary = "a copy was passed over" if each["ok"] else each["error"] or "no usable copy"
        terminal.line(verdict("warning" if each["ok"] else "error"), f" {name}: {summary}")
        if each["attempts"]:
            terminal.lines(trail([Attempt(**attempt) for attempt in each["attempts"]]))
    show_conflicts([Conflict(**problem) for problem in report["problems"]], terminal)
