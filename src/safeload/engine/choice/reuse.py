"""Step 1 of a load: judges the copies of a target that are already loaded."""

from __future__ import annotations

import ctypes

from ... import catalog
from ...already_loaded import LoadedLibrary
from ...base import files
from ...base.causes import LoadedCopyUnfit, LoadedFileGone, MissingExports, Unmet, Unusable
from ...base.results import Candidate
from ...catalog import search
from ...steps.opening import Open
from ...system import native
from ..planning.plan import Plan
from ..request import Request
from ..state import state
from ..verdict import Selection, Verdict
from .candidates import (
    Candidates,
    system_version,
    unmet_by_exports,
    unmet_by_package,
    unmet_by_release,
)


def judge_loaded_copies(candidates: Candidates) -> list[Verdict]:
    """Judge each loaded copy of the target, until one passes."""
    copies = filter(candidates.request.is_answered_by, candidates.context.host.libraries)
    verdicts = []
    for copy in sorted(copies, key=_is_private):
        verdicts.append(_judge(candidates, copy))
        if verdicts[-1].passed:
            break
    return verdicts


def judge_if_loaded(candidates: Candidates, candidate: Candidate) -> Verdict | None:
    """Judge a candidate as a loaded copy, if it is a link to one."""
    library = candidates.context.host.library_at(candidate.path)
    return _judge(candidates, library) if library else None


def bars_other_copies(verdict: Verdict) -> bool:
    """Say whether a verdict is on a loaded copy that leaves no room for a second one."""
    return verdict.selection.loaded_copy is not None and not _is_private(
        verdict.selection.loaded_copy
    )


def _is_private(library: LoadedLibrary) -> bool:
    """Say whether a wheel renamed this copy for itself. Such a copy serves only that wheel."""
    return catalog.is_private(library.soname or library.path)


def _judge(candidates: Candidates, library: LoadedLibrary) -> Verdict:
    is_planned = library in candidates.context.host.planned
    found_via = _how_search_finds(candidates, library) if is_planned else "loaded"
    candidate = Candidate(library.path, found_via)
    try:
        verdict = _check(candidates, candidate, library, is_planned)
    except Unusable as error:
        verdict = Verdict(candidate, error.cause)
    if isinstance(verdict.cause, Unmet):
        verdict = Verdict(candidate, LoadedCopyUnfit(verdict.cause), culprit=library)
    return verdict.with_selection(loaded_copy=library)


def _check(
    candidates: Candidates, candidate: Candidate, library: LoadedLibrary, is_planned: bool
) -> Verdict:
    """Test a loaded copy against the request.

    The copy's file and package usually answer. A child is needed only to run the caller's check, to
    ask the library for a version that nothing else gives, to try a wider scope, or for a copy that
    only an earlier member's plan brings in. If the file is gone, no child can help.
    """
    request, binary = candidates.request, library.intact
    version, cuda = state.releases.get(library.identity, (None, None))
    if binary is None:
        if request.check:
            return Verdict(candidate, LoadedFileGone(), culprit=library)
        # Widening the scope runs no code, so it need not wait for a probe that cannot be made.
        unmet = unmet_by_release(request, version, cuda)
        unmet = unmet or _unmet_in_memory(request, library)
        return Verdict(candidate, unmet, selection=Selection(version, cuda))

    entry = request.target.entry or catalog.by_file_name(library.key)
    version = version or catalog.version_of(binary, entry)
    if not (entry and entry.version_call):
        version = version or system_version(request, binary)
    cuda = cuda or catalog.cuda_of(binary)
    lacks_an_answer = (request.version and not version) or (request.cuda and not cuda)
    can_be_asked = entry and entry.version_call and library.identity not in state.releases
    widens_scope = request.is_global and not library.is_global
    if is_planned or request.check or widens_scope or (lacks_an_answer and can_be_asked):
        unmet = unmet_by_package(request, binary)
        if unmet:
            return Verdict(candidate, unmet)
        return candidates.probe(Plan(candidate, (Open.for_path(library.path, request.is_global),)))

    unmet = unmet_by_release(request, version, cuda)
    unmet = unmet or unmet_by_exports(request, binary, entry)
    return Verdict(candidate, unmet, selection=Selection(version, cuda))


def _how_search_finds(candidates: Candidates, library: LoadedLibrary) -> str:
    """Return the `found_via` of a file that an earlier member's plan brings in."""
    for found in search.in_search_order(candidates.request.target, candidates.request.search):
        if files.identity(found.path) == library.identity:
            return found.found_via
    return "path"


def _unmet_in_memory(request: Request, library: LoadedLibrary) -> Unmet | None:
    """Check the requested symbols of a loaded library whose file is gone.

    Only the system loader can still tell, and it also counts the library's dependencies.
    """
    if not request.symbols:
        return None
    handle = native.pin(library.loaded_as, False)
    in_memory = native.as_cdll(library.loaded_as, handle) if handle else None
    missing = [name for name in request.symbols if not (in_memory and _has(in_memory, name))]
    return MissingExports(tuple(missing)) if missing else None


def _has(library: ctypes.CDLL, symbol: str) -> bool:
    try:
        library[symbol]  # `hasattr` would also find ctypes' own attributes
    except AttributeError:
        return False
    return True
