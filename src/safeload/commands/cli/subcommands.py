"""The subcommands. Each prints its result, and returns False for an exit status of 1."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence

from ... import api
from ...advice.errors import not_found, not_found_error
from ...base import files, paths
from ...base.errors import NotFoundError
from ...base.modules import find_spec
from ...base.problems import Problem
from ...base.results import Candidate, Report
from ...base.text import plural
from ...catalog.packages import is_native
from ...engine import request
from ..check import check as check_packages
from ..check.baseline import Baseline
from ..check.findings import are_tolerable
from ..doctor import Item, examine_imports, examine_machine
from ..facts import describe_environment
from ..locate import locate_all
from ..machines import Machine
from ..probes import ProbeReport, probe_all
from .terminal import Terminal, count_by_severity

_RAISED = "import-failed", "note"  # an import has raised an exception that no load explains
_LIBRARY_KEYS = "name", "status", "version", "cuda", "found_via", "path"
_MAX_NOTES = 3
_MAX_DIFFERENCES = 40


# safeload check


def check(options: Namespace, terminal: Terminal) -> bool:
    """Check the packages. With a baseline, only the problems that it lacks are shown or count."""
    request.require_supported()
    is_strict = request.parse_strict(options.strict)
    timeout = request.parse_timeout(options.timeout)
    baseline = Baseline(paths.tidy(options.against)) if options.against is not None else None
    machine = Machine(options.gpus, options.driver, timeout)
    _find_modules_here(options.modules)
    examined = check_packages(
        options.packages, options.modules, is_strict, timeout, machine, terminal.progress
    )

    report = examined.report
    new = baseline.new_problems(examined.failures) if baseline else examined.problems
    differences = list(baseline.differences(report)) if baseline else []
    report = report._replace(ok=are_tolerable(new, is_strict))
    if terminal.is_json:
        against = {
            "differences": differences,
            "new_problems": [each.to_conflict().to_dict() for each in new],
        }
        terminal.json(report.to_dict() | ({"against": against} if baseline else {}))
        return report.ok

    if baseline:
        terminal.line("Differences: ", "" if differences else "none")
        for line in differences[:_MAX_DIFFERENCES]:
            terminal.line(f"  {line}")
        if hidden := differences[_MAX_DIFFERENCES:]:
            terminal.line(f"  ... and {len(hidden)} more, which --json lists")
    terminal.table(*examined.gpu_table)
    _show_check_problems(new, terminal)
    terminal.prose(_check_summary(report, new, options.modules))
    return report.ok


def _find_modules_here(modules: Sequence[str]) -> None:
    """Let `--import` find a program in the working directory, as `python -m safeload` does."""
    if any(find_spec(name.partition(".")[0]) is None for name in modules if name):
        sys.path.append(os.getcwd())


def _show_check_problems(problems: Sequence[Problem], terminal: Terminal) -> None:
    notes = [each for each in problems if each.severity == "note"]
    terminal.problems([each for each in problems if each not in notes[_MAX_NOTES:]])
    if notes[_MAX_NOTES:]:
        terminal.line(f"... and {plural(len(notes) - _MAX_NOTES, 'more note')}, which --json lists")


def _check_summary(report: Report, new: Sequence[Problem], modules: Sequence[str]) -> str:
    counts = [count_by_severity(new)]
    if len(new) < len(report.problems):
        counts.append(f"{len(report.problems) - len(new)} more in the baseline")
    file_count = sum(len(package["files"]) for package in report.packages)
    checked = f"{plural(len(report.packages), 'package')} with {plural(file_count, 'native file')}"
    if modules:
        checked += f", and import {', '.join(modules)},"
    result = "Passed" if report.ok else "Failed"
    summary = f"{result}: {', '.join(counts)}. Checked {checked} in {report.environment}."
    raised = [each for each in report.failures if (each["kind"], each["severity"]) == _RAISED]
    if names := list(dict.fromkeys(each["package"] for each in raised)):
        summary += f" Not fully checked, since the import raised: {', '.join(names)}."
    return summary


# safeload doctor


def doctor(options: Namespace, terminal: Terminal) -> bool:
    """Examine the machine, or with `--import` some imports, and print the report."""
    request.require_supported()
    machine, timeout = Machine(options.gpus, options.driver), request.parse_timeout(None)
    if options.modules:
        _find_modules_here(options.modules)
        report = examine_imports(options.modules, timeout, machine, terminal.progress)
    else:
        report = examine_machine(machine, terminal.progress)
    if terminal.is_json:
        terminal.json(report.to_dict())
        return report.ok

    terminal.line(f"Environment: {describe_environment()}")
    for each in report.imports:
        terminal.line(f"import {each['module']}: ", "ok" if each["ok"] else "failed")
    if report.libraries:
        rows = [[str(each[key] or "-") for key in _LIBRARY_KEYS] for each in report.libraries]
        terminal.table(("LIBRARY", "VERDICT", "VERSION", "CUDA", "FROM", "PATH"), *rows)
    else:
        terminal.line(f"No NVIDIA library was {'loaded' if report.imports else 'found'}.")
    plain = [(each["name"], each["plain"]) for each in report.libraries if each["plain"]]
    _show_copies("Without safeload.load, a program that asks by name gets:", plain, terminal)
    shadowed = [(each["name"], copy) for each in report.libraries for copy in each["shadowed"]]
    _show_copies("Shadowed copies:", shadowed, terminal)
    newest_cuda = f"up to CUDA {machine.newest_cuda}" if machine.newest_cuda else None
    driver = ", ".join(filter(None, (machine.driver_version, newest_cuda, machine.driver_path)))
    absent = "not named" if machine.is_named else "none, so nothing can run on a GPU here"
    terminal.line(f"Driver: {driver or absent}")
    if machine.gpus:
        terminal.line(f"GPUs: {', '.join(map(str, machine.gpus))}")
    terminal.table(*report.gpu_check.table())
    problems = sorted([*report.failures, *report.problems], key=lambda each: each.rank)
    terminal.line("Problems: ", "" if problems else "none")
    terminal.problems(problems)
    return report.ok


def _show_copies(heading: str, copies: Sequence[tuple[str, Item]], terminal: Terminal) -> None:
    labels_by_folder = defaultdict(list)
    for name, copy in copies:
        folder = f"{os.path.dirname(copy['path'])} ({copy['found_via']})"
        labels_by_folder[folder].append(f"{name} {copy['version'] or ''}".strip())
    if labels_by_folder:
        terminal.line(heading)
    for folder, labels in labels_by_folder.items():
        terminal.line(f"  {folder}: {', '.join(labels)}")


# safeload probe


def probe(options: Namespace, terminal: Terminal) -> bool:
    """Probe names, files and the libraries in folders, each in a child of its own."""
    keywords = {name: getattr(options, name) for name in ("search", "cuda", "timeout", "strict")}
    targets = [
        each
        for target in options.targets
        for each in _expand_folder(target, options.recursive, terminal)
    ]
    requests = [request.parse(target, **keywords) for target in targets]
    reports = probe_all(requests, terminal.progress)
    passed = sum(report.chosen is not None for report in reports)
    if terminal.is_json:
        pairs = zip(targets, reports, strict=True)
        terminal.json([{"target": target, **report.to_dict()} for target, report in pairs])
        return passed == len(targets)

    terminal.table(("TARGET", "VERDICT", "VERSION", "FROM", "PATH"), *map(_probe_row, reports))
    for report in reports:
        terminal.problems(report.problems())
    if len(targets) > 1:
        terminal.line(f"{passed} of {len(targets)} would load")
    return passed == len(targets)


def _expand_folder(target: str, is_recursive: bool, terminal: Terminal) -> list[str]:
    """Replace a folder with its libraries, each file once. Any other target stays as it is."""
    folder = paths.tidy(target)
    if not os.path.isdir(folder):
        return [target]
    # A folder that happens to be called "cudnn" must not hide the library.
    is_also_a_name = not os.path.dirname(folder) and folder not in (os.curdir, os.pardir)
    if is_also_a_name and api.find(target):
        return [target]
    top = paths.absolute(folder)
    found = [path for path in files.under(top) if is_native(os.path.basename(path))]
    chosen = found if is_recursive else [path for path in found if os.path.dirname(path) == top]
    libraries = {files.identity(path) or path: path for path in chosen}
    skipped = {files.identity(path) or path for path in found} - libraries.keys()
    notice = f"subfolders of {folder} hold {len(skipped)} more, which --recursive would probe"
    if not libraries:
        raise NotFoundError(
            f"there is no library in the folder {folder}" + (f"; {notice}" if skipped else "")
        )
    if skipped:
        terminal.notice(f"probing {len(libraries)} of the libraries; {notice}")
    return list(libraries.values())


def _probe_row(report: ProbeReport) -> list[str]:
    start = [report.request.target.name, report.status]
    if not report.verdicts:
        return [*start, "-", "-", "-"]
    candidate = (report.chosen or report.verdicts[0]).candidate
    version = report.chosen.selection.version if report.chosen else None
    return [*start, version or "-", candidate.found_via, candidate.path]


# safeload find


def find(options: Namespace, terminal: Terminal) -> bool:
    """Print the best path for a target, or with `--all` every path."""
    found = _candidates(options)
    if terminal.is_json and options.all:
        terminal.json([candidate.to_dict() for candidate in found])
    elif terminal.is_json:
        terminal.json(found[0].to_dict())
    else:
        for candidate in found if options.all else found[:1]:
            terminal.path(candidate.path)
    return True


def _candidates(options: Namespace) -> list[Candidate]:
    if options.kind != "library":
        if options.search:
            raise ValueError("--search is for libraries; name a toolkit in CUDA_PATH instead")
        return locate_all(options.kind, options.target, request.parse_cuda(options.cuda))
    found = api.find(options.target, search=options.search, cuda=options.cuda)
    if not found:
        wanted = request.parse(options.target, options.search, cuda=options.cuda)
        raise not_found_error(not_found(wanted))
    return found
