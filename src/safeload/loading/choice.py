"""Choosing the file for one request: a copy that is loaded already, or the first that passes."""

from __future__ import annotations

import os

from .. import catalog
from .._util import files
from .._util.record import Record
from ..results import Attempt, Candidate
from ..search import candidates
from ..system import loader
from . import requirements
from .trial import Trial
from .verdict import Verdict, failed, unproven

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterator, Mapping

    from ..already_loaded import LoadedLibrary
    from ..request import Request
    from .mirror import Mirror
    from .scene import Scene

# What libraries reported when they were probed, so that reusing them need not ask again.
reported: dict[files.Identity, tuple[str | None, int | None]] = {}


class Choice(Record):
    request: Request
    verdicts: tuple[Verdict, ...]  # in the order tried; only the last can be a pass
    resident: LoadedLibrary | None = None  # the host's copy, if that is what passed

    @property
    def passed(self) -> Verdict | None:
        return next((v for v in self.verdicts[-1:] if v.attempt.status == "ok"), None)

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        return tuple([verdict.attempt for verdict in self.verdicts])


class Chooser:
    """`banned` maps the files that have been ruled out to the reason."""

    def __init__(
        self, request: Request, scene: Scene, mirror: Mirror, banned: Mapping[str, Verdict]
    ) -> None:
        self._request = request
        self._scene = scene
        self._banned = banned
        self._trial = Trial(request, scene, mirror, banned)

    def choose(self, majors: Collection[int] = ()) -> Choice:
        verdicts = []
        for verdict, resident in self._verdicts(majors):
            verdicts.append(verdict)
            if verdict.attempt.status == "ok":
                is_hosts = resident is not None and resident not in self._scene.planned
                return Choice(self._request, tuple(verdicts), resident if is_hosts else None)
        return Choice(self._request, tuple(verdicts))

    def _verdicts(self, majors: Collection[int]) -> Iterator[tuple[Verdict, LoadedLibrary | None]]:
        request, target = self._request, self._request.target
        if target.file:
            copies = [r] if (r := self._scene.holding(target.file.path)) else []
        else:
            copies = sorted(self._scene.copies_of(target), key=_is_private)
        for copy in copies:
            yield self._reuse(copy), copy
        if not all(map(_is_private, copies)):
            return  # a second copy is no rescue: symbols would bind to both

        if target.entry:
            majors = [request.cuda] if request.cuda else majors or self._scene.cuda_majors()
        for candidate in candidates.best_first(target, request.search, majors):
            if resident := self._scene.holding(candidate.path, files.identity(candidate.path)):
                if resident not in copies:
                    yield self._reuse(resident), resident
                    return
            else:
                yield self._banned.get(candidate.path) or self._try(candidate), None

    def _try(self, candidate: Candidate) -> Verdict:
        binary = loader.try_read(candidate.path)
        if binary and binary.soname and catalog.entry_of(binary):
            namesake = self._scene.by_key.get(loader.name_key(binary.soname))
            if namesake and self._request.target.entry in (None, catalog.entry_of(binary)):
                return _conflict(
                    candidate,
                    namesake,
                    f"another {binary.soname} is already in this process: {_describe(namesake)}",
                )
        return self._trial.run(candidate)

    def _reuse(self, resident: LoadedLibrary) -> Verdict:
        request, binary = self._request, resident.intact
        is_planned = resident in self._scene.planned
        candidate = self._origin(resident) if is_planned else Candidate(resident.path, "loaded")
        entry = request.target.entry or catalog.by_file_name(resident.key)
        version, cuda = reported.get(resident.identity, (None, None))
        if binary:
            version = version or catalog.version_of(binary, entry)
            cuda = cuda or catalog.cuda_of(binary)

        can_tell = binary and entry and entry.version_call and resident.identity not in reported
        must_ask = (request.version and not version) or (request.cuda and not cuda)
        widens = request.is_global and not resident.is_global
        needs_child = is_planned or request.check or widens or (can_tell and must_ask)
        if request.check and not binary:
            return unproven(candidate, "the file that was loaded is gone", resident)

        # Widening the scope runs no code, so it need not wait for a file that is gone.
        if needs_child and binary:
            verdict = self._trial.run(candidate, resident)
            unmet = verdict.attempt.message if verdict.attempt.status == "rejected" else None
        else:
            unmet = requirements.unmet(request, version, cuda, is_final=True) or (
                requirements.lacking(request, binary, entry)
                if binary
                else requirements.lacking_in_memory(request, resident)
            )
            verdict = Verdict(Attempt(candidate.path, "loaded", "ok"), None, version, cuda)
        if unmet:
            return _conflict(candidate, resident, f"is already in this process, but {unmet}")
        return verdict

    def _origin(self, resident: LoadedLibrary) -> Candidate:
        """How the search would have come upon a file that an earlier target's plan brings in."""
        found = candidates.in_search_order(self._request.target, self._request.search)
        vias = (c.found_via for c in found if files.identity(c.path) == resident.identity)
        return Candidate(resident.path, next(vias, "path"))


def _is_private(resident: LoadedLibrary) -> bool:
    """A copy that a wheel renamed for itself serves only that wheel, so another may join it."""
    name = loader.parse_name(resident.soname or os.path.basename(resident.path))
    return name is not None and name.is_private


def _describe(resident: LoadedLibrary) -> str:
    return catalog.describe(resident.intact) if resident.intact else resident.path


def _conflict(candidate: Candidate, culprit: LoadedLibrary, reason: str) -> Verdict:
    fix = f"make this call before whatever loads {culprit.path}, or remove that copy"
    return failed(candidate, "conflict", reason, fix, culprit)
