"""The error for a failed load: what was tried, why each candidate failed, and what to do."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence

from .. import catalog
from ..base import files
from ..base.errors import LoadError, NotFoundError, ProbeUnavailableError, SafeloadError
from ..base.modules import module_path
from ..base.problems import Command, Fixes, Problem, either, fix
from ..base.text import near_name, plural, printable, printable_lines, shell_command
from ..catalog import search
from ..catalog.search import Target, files_in
from ..engine.request import Request
from ..engine.verdict import Verdict
from ..system import headers, loader
from . import missing
from .rendering import Renderer
from .report import attempts_for, conclusions, explain

_LAST_WORDS, _ADVICE_LINES = 3, 10  # lines of a child's output
_OUTPUT_WIDTH = 200


def error_for(request: Request, verdicts: Sequence[Verdict]) -> SafeloadError:
    """Make the error for a request whose candidates all failed."""
    if not verdicts:
        return not_found_error(not_found(request))
    name, count = printable(request.target.name), plural(len(verdicts), "candidate")
    if any(verdict.is_unproven for verdict in verdicts):
        headline = f"no verdict on {name}: {count}, none proven"
        return ProbeUnavailableError(f"{headline}\n{trail(verdicts)}")
    text = f"cannot load {name}: {count}, none usable\n{trail(verdicts)}"
    if verdicts[-1].candidate.found_via == "pin":
        text += f"\n  {request.target.pin_variable} pins that file, so no other was tried."
    return LoadError(text, attempts_for(verdicts))


def trail(verdicts: Sequence[Verdict]) -> str:
    """Return the numbered list of candidates, each with its verdict."""
    lines = []
    for number, verdict in enumerate(verdicts, 1):
        path, origin = verdict.candidate.path, verdict.candidate.found_via
        binary = headers.try_read(path)
        version = catalog.version_of(binary) if binary else None
        if version:
            origin += f", {version}"
        lines.append(f"  {number}. {path} ({origin})")
        lines += [f"     {detail}" for detail in _details(verdict)]
    return printable_lines(lines)


def _details(verdict: Verdict) -> list[str]:
    problem = explain(verdict)
    first = f"{problem.kind}: {problem.headline}" if problem.headline else problem.kind
    return [first, *[f"| {line}" for line in printed_lines(verdict)], *conclusions(problem)]


def printed_lines(verdict: Verdict) -> list[str]:
    """Pick the lines of a child's output that bear on a failure.

    A library explains a crash in its last words. A package that fails to import may print advice,
    and then a traceback. faulthandler's dump shows only safeload's own frames.
    """
    lines = verdict.trial.output.partition("Fatal Python error")[0].splitlines()
    lines = [line[:_OUTPUT_WIDTH] for line in lines if line.strip()]
    if verdict.is_crash:
        return lines[-_LAST_WORDS:]
    if verdict.exception:
        return [line for line in lines if not line.startswith((" ", "Traceback"))][:_ADVICE_LINES]
    return []


def not_found(request: Request) -> Problem:
    """Describe a request that has no candidate."""
    target = request.target
    if target.file:
        pin = f", which {target.pin_variable} names," if target.file.found_via == "pin" else ""
        return after_search(f"cannot find {target.name}: {target.file.path}{pin} does not exist")

    wanted = target.file_name or loader.pattern(target.stems[0])
    if request.cuda and target.entry:
        wanted += f" for CUDA {request.cuda}"
    searched = list(dict.fromkeys(search.library_folders(target, request.search)))
    places = describe_places(searched)
    if not (target.entry and target.entry.is_driver):
        places.append(f"every installed package's files, and {sys.prefix}")
    fixes = missing.install_advice(target.entry, target.name, request.cuda)
    is_known = (target.entry and target.stems) or missing.system_advice([target.name])
    guess = None if is_known else _near_name(target, searched)
    for path in files_in(os.curdir, target)[:1]:
        advice = "the working directory is never searched, so ask for the path"
        fixes = either(fix(advice, Command(shell_command(path))))
    headline = f"cannot find {target.name}: no {wanted} is in any place that was searched"
    problem = after_search(headline, places, fixes)
    return problem.with_facts(f"Did you mean {guess!r}?") if guess else problem


def after_search(headline: str, places: Iterable[str] = (), fixes: Fixes = ()) -> Problem:
    """Make the problem of a search that has found nothing. Its facts are the places."""
    facts = tuple(f"{number}. {place}" for number, place in enumerate(places, 1))
    return Problem("not-found", "error", (), headline, facts, fixes)


def not_found_error(problem: Problem) -> NotFoundError:
    """Make the error for the problem of a search."""
    error = NotFoundError("\n".join(Renderer().problem(problem, "")))
    error._summary = printable(problem.headline)
    return error


def _near_name(target: Target, searched: Sequence[search.Place]) -> str | None:
    """Find a like name. Only stems are compared, since all file names start and end alike."""
    by_stem = {entry.name: entry.name for entry in catalog.entries()}
    for folder, _ in searched:
        for file_name in sorted(files.listing(folder), key=len, reverse=True):
            name = loader.parse_name(file_name)
            for stem in name.stems if name else ():
                by_stem[stem] = file_name if target.file_name else stem
    wanted = loader.parse_name(target.file_name) if target.file_name else None
    stem = wanted.stems[-1] if wanted else target.name
    guess = by_stem.get(stem) or by_stem.get(near_name(stem, by_stem) or "")
    return guess if guess != target.name else None


def describe_places(searched: Iterable[search.Place]) -> list[str]:
    """Describe each place. All the wheels of one site-packages are one place."""
    sites = list(module_path())
    lines = []
    for folder, found_via in searched:
        if found_via == "wheel":
            above = [site for site in sites if folder.startswith(site + os.sep)]
            folder = max(above, key=len, default=folder)
        elif not os.path.isdir(folder):
            found_via += ", not a folder"
        lines.append(f"{folder} ({found_via})")
    return list(dict.fromkeys(lines))
