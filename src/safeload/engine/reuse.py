"""Step 1 of a load: judges the copies of a target that are already loaded."""

from __future__ import annotations

from .. import catalog
from ..already_loaded import LoadedLibrary
from ..base import files
from ..base.causes import LoadedCopyUnfit, LoadedFileGone, Unmet, Unusable
from ..base.results import Candidate
from ..catalog import search
from . import requirements
from .plan import plan_for_loaded
from .state import state
from .trial import Trial
from .verdict import Verdict


def judge_loaded_copies(trial: Trial) -> list[Verdict]:
    """Judge each loaded copy of the target, until one passes."""
    target = trial.request.target
    if target.file:
        library = trial.snapshot.library_named(target.file.path)
        copies = [library] if library else []
    else:
        copies = sorted(trial.snapshot.copies_of(target), key=_is_private)
    verdicts = []
    for copy in copies:
        verdicts.append(_judge(trial, copy))
        if verdicts[-1].passed:
            break
    return verdicts


def judge_if_loaded(trial: Trial, candidate: Candidate) -> Verdict | None:
    """Judge a candidate as a loaded copy, if it is a link to one."""
    library = trial.snapshot.library_at(candidate.path)
    return _judge(trial, library) if library else None


def bars_other_copies(verdict: Verdict) -> bool:
    """Say whether a verdict is on a loaded copy that leaves no room for a second one."""
    return verdict.loaded_copy is not None and not _is_private(verdict.loaded_copy)


def _is_private(library: LoadedLibrary) -> bool:
    """Say whether a wheel renamed this copy for itself. Such a copy serves only that wheel."""
    return catalog.is_private(library.soname or library.path)


def _judge(trial: Trial, library: LoadedLibrary) -> Verdict:
    is_planned = library in trial.snapshot.planned
    found_via = _how_search_finds(trial, library) if is_planned else "loaded"
    candidate = Candidate(library.path, found_via)
    try:
        verdict = _check(trial, candidate, library, is_planned)
    except Unusable as error:
        verdict = Verdict(candidate, error.cause)
    if isinstance(verdict.cause, Unmet):
        verdict = Verdict(candidate, LoadedCopyUnfit(verdict.cause), culprit=library)
    return verdict._replace(loaded_copy=library)


def _check(trial: Trial, candidate: Candidate, library: LoadedLibrary, is_planned: bool) -> Verdict:
    """Test a loaded copy against the request. A child is started only if one is needed."""
    request, binary = trial.request, library.intact
    version, cuda = state.releases.get(library.identity, (None, None))
    if binary is None:
        if request.check:
            return Verdict(candidate, LoadedFileGone(), culprit=library)
        # Widening the scope runs no code, so it need not wait for a probe that cannot be made.
        unmet = requirements.unmet_by_release(request, version, cuda)
        unmet = unmet or requirements.unmet_in_memory(request, library)
        return Verdict(candidate, unmet, version=version, cuda=cuda)

    entry = request.target.entry or catalog.by_file_name(library.key)
    version = version or catalog.version_of(binary, entry)
    cuda = cuda or catalog.cuda_of(binary)
    lacks_an_answer = (request.version and not version) or (request.cuda and not cuda)
    can_be_asked = entry and entry.version_call and library.identity not in state.releases
    widens_scope = request.is_global and not library.is_global
    if is_planned or request.check or widens_scope or (lacks_an_answer and can_be_asked):
        unmet = requirements.unmet_by_package(request, binary)
        if unmet:
            return Verdict(candidate, unmet)
        return trial.probe(plan_for_loaded(candidate, request.is_global))

    unmet = requirements.unmet_by_release(request, version, cuda)
    unmet = unmet or requirements.unmet_by_exports(request, binary, entry)
    return Verdict(candidate, unmet, version=version, cuda=cuda)


def _how_search_finds(trial: Trial, library: LoadedLibrary) -> str:
    """Return the `found_via` of a file that an earlier member's plan brings in."""
    for found in search.in_search_order(trial.request.target, trial.request.search):
        if files.identity(found.path) == library.identity:
            return found.found_via
    return "path"
