"""The subcommands that look into a running process: `loaded` and `conflicts`."""

from __future__ import annotations

import os
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar

import psutil

from ... import api
from ...advice.packages import first_and_count
from ...base.errors import SafeloadError
from ...base.problems import Problem
from ...base.results import Conflict, Module
from ...base.text import listed
from ..conflicts import conflicts_of_process
from ..loaded import is_named
from .terminal import Terminal, count_by_severity

T = TypeVar("T")


def loaded(options: Namespace, terminal: Terminal) -> bool:
    """List a process's libraries, or those of a name. None of that name is a failure."""
    listings = {
        pid: [each for each in modules if is_named(each, options.name or "")]
        for pid, modules in for_each_process(api.loaded, options).items()
    }
    if terminal.is_json:
        terminal.json(_as_json(listings, options))
    else:
        for pid, modules in listings.items():
            if options.children:
                terminal.line(f"Process {pid}:")
            if modules:
                terminal.table(
                    ("SONAME", "PACKAGE", "NEEDED BY", "PATH"), *map(_module_row, modules)
                )
            else:
                terminal.line(f"No library has {options.name} in its name.")
        _mention_workers(options, terminal)
    return any(listings.values())


def _module_row(module: Module) -> list[str]:
    package = f"{module.package} {module.version}" if module.package else "-"
    needed_by = first_and_count(list(map(os.path.basename, module.needed_by)) or ["-"])
    path = f"{module.path} (deleted)" if module.deleted else module.path
    return [module.soname or "-", package, needed_by, path]


def conflicts(options: Namespace, terminal: Terminal) -> bool:
    """Report the conflicts in a process. Warnings do not change the exit status."""
    by_process = for_each_process(_conflicts_of, options)
    pids_by_conflict = defaultdict(list)  # a server's workers mostly have the same ones
    for pid, found in by_process.items():
        for conflict in found:
            pids_by_conflict[conflict].append(pid)
    errors = sum(conflict.severity == "error" for conflict in pids_by_conflict)
    if terminal.is_json:
        public = {pid: [each.to_conflict() for each in by_process[pid]] for pid in by_process}
        terminal.json(_as_json(public, options))
        return not errors

    for conflict, pids in pids_by_conflict.items():
        where = f" (process {listed(pids)})" if options.children else ""
        terminal.problems([conflict._replace(headline=conflict.headline + where)])
    terminal.line(count_by_severity(pids_by_conflict) if pids_by_conflict else "No conflicts.")
    _mention_workers(options, terminal)
    return not errors


def _conflicts_of(pid: int) -> list[Problem]:
    return conflicts_of_process(pid, api.loaded(pid))


def for_each_process(examine: Callable[[int], T], options: Namespace) -> dict[int, T]:
    """Examine the process, and with --children its descendants. A worker may end meanwhile."""
    pid = os.getpid() if options.pid is None else options.pid
    results = {pid: examine(pid)}
    for child in _descendants_of(pid) if options.children else ():
        try:
            results[child] = examine(child)
        except SafeloadError:
            if child in _descendants_of(pid):
                raise
    return results


def _descendants_of(pid: int) -> list[int]:
    """List a process's living descendants, other than safeload's own probes."""
    descendants = []
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                words = child.cmdline()  # a zombie has none
                if words and child.pid != os.getpid() and "safeload_child" not in " ".join(words):
                    descendants.append(child.pid)
    return descendants


def _as_json(results: Mapping[int, Sequence[Module | Conflict]], options: Namespace) -> object:
    return [
        each.to_dict() | ({"pid": pid} if options.children else {})
        for pid, found in results.items()
        for each in found
    ]


def _mention_workers(options: Namespace, terminal: Terminal) -> None:
    """A server's master has loaded little, and its workers have the program's libraries."""
    if options.pid and not options.children and (count := len(_descendants_of(options.pid))):
        workers = "1 child process" if count == 1 else f"{count} child processes"
        terminal.line(f"Process {options.pid} has {workers}, such as workers: add --children.")
