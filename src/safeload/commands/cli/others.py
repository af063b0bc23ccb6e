"""`probe`, `find`, `loaded` and `conflicts`. Each returns whether all was fine."""

from __future__ import annotations

import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterable
from typing import NoReturn

from ... import api
from ...advice.errors import not_found, trail
from ...base import files, paths
from ...base.errors import NotFoundError
from ...base.results import Candidate, Conflict
from ...base.text import plural, printable, shell_command
from ...catalog.packages import is_native
from ...engine import request
from ...engine.request import Request
from ...guarding.launch import guarded_environment
from ...system import process
from ..locate import locate_all
from ..probes import ProbeReport, probe_all
from .terminal import Terminal, styled_status


def probe(options: Namespace, terminal: Terminal) -> bool:
    """Probe names, files and the libraries in folders, each in a child of its own."""
    keywords = {
        "search": options.search,
        "cuda": options.cuda,
        "timeout": options.timeout,
        "strict": options.strict,
    }
    targets = [
        each
        for target in options.targets
        for each in _expand_folder(target, options.recursive, terminal)
    ]
    requests = [request.parse(target, **keywords) for target in targets]
    reports = probe_all(requests, terminal.progress)
    passed = sum(report.ok for report in reports)
    if terminal.is_json:
        pairs = zip(targets, reports, strict=True)
        terminal.json([{"target": target, **report.to_dict()} for target, report in pairs])
        return passed == len(targets)

    terminal.table(("TARGET", "VERDICT", "VERSION", "FROM", "PATH"), map(_row, requests, reports))
    for wanted, report in zip(requests, reports, strict=True):
        if not report.ok or len(report.verdicts) > 1 or report.hazards:
            terminal.line()
            terminal.lines(_details(wanted, report))
    if len(targets) > 1:
        terminal.line()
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


def _row(wanted: Request, report: ProbeReport) -> list[str]:
    start = [wanted.target.name, styled_status(report.status)]
    verdict = report.main_verdict
    if verdict is None:
        return [*start, "-", "-", "-"]
    version = verdict.version if report.ok else None
    return [*start, version or "-", verdict.candidate.found_via, verdict.candidate.path]


def _details(wanted: Request, report: ProbeReport) -> str:
    if report.error or report.verdicts:
        return f"{wanted.target.name}:\n{report.error or trail(report.verdicts)}"
    return str(not_found(wanted))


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
        raise not_found(request.parse(options.target, options.search, cuda=options.cuda))
    return found


def loaded(options: Namespace, terminal: Terminal) -> bool:
    """List a process's libraries."""
    modules = api.loaded(options.pid)
    if terminal.is_json:
        terminal.json([module.to_dict() for module in modules])
        return True
    rows = []
    for module in modules:
        path = f"{module.path} (deleted)" if module.deleted else module.path
        rows.append((module.soname or "-", path))
    terminal.table(("SONAME", "PATH"), rows)
    return True


def conflicts(options: Namespace, terminal: Terminal) -> bool:
    """Report the conflicts in a process. Only an error counts as not fine."""
    found = api.conflicts(options.pid)
    errors = sum(conflict.severity == "error" for conflict in found)
    if terminal.is_json:
        terminal.json([conflict.to_dict() for conflict in found])
    elif found:
        show_conflicts(found, terminal)
        terminal.line(f"{plural(errors, 'error')}, {plural(len(found) - errors, 'warning')}")
    else:
        terminal.line("No conflicts.")
    return not errors


def show_conflicts(found: Iterable[Conflict], terminal: Terminal) -> None:
    """Print each conflict with its fix."""
    for conflict in found:
        terminal.line(styled_status(conflict.severity), f" {conflict.kind}: {conflict.message}")
        terminal.line(f"  Fix: {conflict.remedy}.")


# `safeload run`: becomes a program, in which every Python is guarded.


_CANNOT_RUN, _NOT_FOUND = 126, 127  # the statuses that a shell gives


def run(options: Namespace, terminal: Terminal) -> NoReturn:
    """Hand this process over to the command."""
    request.require_supported()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        raise ValueError("run needs a command, as in: safeload run python app.py")
    environment = guarded_environment(options.strict, options.timeout)
    try:
        process.hand_over(command, environment)
    except OSError as error:
        is_absent = isinstance(error, FileNotFoundError)
        reason = error.strerror
        if is_absent:
            is_there = shutil.which(command[0])
            reason = "its interpreter is missing" if is_there else "there is no such command"
        print(printable(f"safeload: cannot run {command[0]}: {reason}"), file=sys.stderr)
        if command[0].endswith(".py") and os.path.isfile(command[0]):
            advice = shell_command("safeload", "run", "python", command[0])
            if command[1:]:  # which may hold a secret
                advice += ", followed by the same arguments"
            print(printable(f"  Fix: {advice}"), file=sys.stderr)
        sys.exit(_NOT_FOUND if is_absent else _CANNOT_RUN)
