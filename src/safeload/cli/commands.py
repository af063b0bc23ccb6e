"""`probe`, `find`, `loaded` and `conflicts`. Each returns whether all was fine."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterable, Sequence

from .. import api, request
from .._util import files, paths
from .._util.parallel import run_all
from .._util.wording import plural
from ..diagnosis.probes import ProbeReport, try_probe
from ..errors import NotFoundError
from ..explain.errors import not_found, trail
from ..installed.package import is_native
from ..request import Request
from ..results import Candidate, Conflict
from ..vendors.nvidia.locate import locate_all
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
    reports = probe_all(requests, terminal)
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


def probe_all(requests: Sequence[Request], terminal: Terminal) -> list[ProbeReport]:
    """Probe targets on all cores, and show progress."""
    return run_all(
        try_probe, requests, lambda count: terminal.progress(f"probed {count} of {len(requests)}")
    )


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
