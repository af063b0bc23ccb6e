"""`probe`, `find`, `loaded` and `conflicts`. Each returns whether all was fine."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterable

from .. import api, request
from .._util import files as files_
from .._util import paths
from .._util.wording import plural
from ..diagnosis.doctor import try_probe
from ..errors import NotFoundError
from ..loading import report
from ..results import Conflict, ProbeResult
from ..system import loader
from ..vendors.nvidia.locate import locate
from .parallel import run_all
from .terminal import Terminal, verdict


def probe(options: Namespace, terminal: Terminal) -> bool:
    keywords = {"search": options.search, "cuda": options.cuda, "timeout": options.timeout}
    targets = [each for target in options.targets for each in _expand(target)]
    requests = [request.parse(target, **keywords) for target in targets]
    outcomes = run_all(try_probe, requests, terminal)
    passed = sum(result.ok for result, _ in outcomes)
    if terminal.is_json:
        pairs = zip(targets, outcomes, strict=True)
        terminal.json([{"target": t, **result.to_dict(), "error": e} for t, (result, e) in pairs])
        return passed == len(targets)

    cases = list(zip(requests, outcomes, strict=True))
    rows = [_row(wanted.target.name, *outcome) for wanted, outcome in cases]
    terminal.table(("TARGET", "VERDICT", "VERSION", "FROM", "PATH"), rows)
    for wanted, (result, error) in cases:
        if not result.ok or len(result.attempts) > 1:
            terminal.line()
            trail = f"{wanted.target.name}:\n{error or report.trail(result.attempts)}"
            terminal.lines(trail if error or result.attempts else report.not_found(wanted))
    if len(targets) > 1:
        terminal.line()
        terminal.line(f"{passed} of {len(targets)} would load")
    return passed == len(targets)


def _expand(target: str) -> list[str]:
    """A folder stands for its libraries, each file once."""
    folder = paths.tidy(target)
    is_name = not os.path.dirname(folder) and folder not in (os.curdir, os.pardir)
    # A folder that happens to be called "cudnn" must not hide the library.
    if not os.path.isdir(folder) or (is_name and api.find(target)):
        return [target]
    names = sorted(filter(loader.is_file_name, files_.listing(folder)))
    files = [os.path.join(paths.absolute(folder), n) for n in names if _is_library_name(n)]
    unique = {files_.identity(file) or file: file for file in files if not os.path.isdir(file)}
    if not unique:
        raise NotFoundError(f"there is no library in the folder {folder}")
    return list(unique.values())


def _is_library_name(name: str) -> bool:
    return not name.partition(".so.")[2].strip(".0123456789")  # not libfoo.so.1-gdb.py


def _row(name: str, result: ProbeResult, error: str | None) -> list[str]:
    if not result.attempts:
        return [name, verdict("no-verdict" if error else "not-found"), "-", "-", "-"]
    shown = result.attempts[-1 if result.ok else 0]
    return [name, verdict(shown.status), result.version or "-", shown.found_via, shown.path]


def find(options: Namespace, terminal: Terminal) -> bool:
    if options.kind != "library":
        if options.search:
            raise ValueError("--search is for libraries; name a toolkit in CUDA_PATH instead")
        found = locate(options.kind, options.target, request.parse_cuda(options.cuda))
    elif not (found := api.find(options.target, search=options.search, cuda=options.cuda)):
        wanted = request.parse(options.target, options.search, cuda=options.cuda)
        raise NotFoundError(report.not_found(wanted))
    if terminal.is_json:
        terminal.json([c.to_dict() for c in found] if options.all else found[0].to_dict())
    else:
        for candidate in found if options.all else found[:1]:
            terminal.path(candidate.path)
    return True


def loaded(options: Namespace, terminal: Terminal) -> bool:
    modules = api.loaded(options.pid)
    if terminal.is_json:
        terminal.json([module.to_dict() for module in modules])
    else:
        rows = [(m.soname or "-", m.path + (" (deleted)" if m.deleted else "")) for m in modules]
        terminal.table(("SONAME", "PATH"), rows)
    return True


def conflicts(options: Namespace, terminal: Terminal) -> bool:
    found = api.conflicts(options.pid)
    errors = sum(conflict.severity == "error" for conflict in found)
    if terminal.is_json:
        terminal.json([conflict.to_dict() for conflict in found])
    else:
        show_conflicts(found, terminal)
        counts = f"{plural(errors, 'error')}, {plural(len(found) - errors, 'warning')}"
        terminal.line(counts if found else "No conflicts.")
    return not errors


def show_conflicts(found: Iterable[Conflict], terminal: Terminal) -> None:
    for conflict in found:
        terminal.line(verdict(conflict.severity), f" {conflict.kind}: {conflict.message}")
        terminal.line(f"  Fix: {conflict.remedy}.")
