"""Steps 2 to 4 of a load: orders the candidates of a request, and plans and probes each one."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from ... import catalog
from ...base.causes import (
    MissingDependency,
    MissingExports,
    SonameTaken,
    Unmet,
    Unusable,
    WrongCuda,
    WrongLibrary,
    WrongVersion,
)
from ...base.errors import ProbeUnavailableError
from ...base.record import Record
from ...base.results import Candidate
from ...base.shadows import StandardLibraryFirst
from ...catalog import search
from ...catalog.requirements import satisfies
from ...catalog.search import Target
from ...steps.health import Health, Release
from ...system import headers, loader
from ...system.binary import Binary
from ..cache import passes as cache
from ..planning import planner
from ..planning.dependencies import DependencyFinder
from ..planning.plan import Plan
from ..probe import Demands, probe
from ..request import Request
from ..trial import outcomes
from ..trial.opinions import Context
from ..verdict import Verdict
from . import driver

_CHOSEN_BY_CALLER = ("path", "pin", "search")
_MAX_SKIPPED_PRELOADS = 3


class Candidates(Record):
    """One request, and everything that its candidates are tried against."""

    request: Request
    context: Context
    ruled_out: Mapping[str, Verdict]  # files that must not be used, by path, and why
    majors: Collection[int] = ()  # the CUDA majors to prefer, if not those that are loaded
    demands: Demands = Demands()  # for the exit. The request says whether a load is strict

    def start_child(self) -> None:
        """Let the child start up while the host searches and plans."""
        if self.context.uses_cache and cache.folder():
            return  # no child may be needed
        # If no child can be had, the probe says so. The files alone may yet give a verdict.
        with suppress(ProbeUnavailableError):
            self.context.mirror.start(self.context.host, runs_python=bool(self.request.check))

    def search(self, already_judged: Sequence[Verdict]) -> Iterator[Candidate]:
        """Yield the candidates best first, except loaded copies that already have a verdict."""
        request, host = self.request, self.context.host
        majors: Collection[int] = ()
        if request.cuda:
            majors = [request.cuda]
        elif request.target.entry:
            majors = self.majors or host.cuda_majors()
        judged = [verdict.selection.loaded_copy for verdict in already_judged]
        for candidate in best_first(request.target, request.search, majors):
            if not judged or host.library_at(candidate.path) not in judged:
                yield candidate

    def plan(self, candidate: Candidate, finder: DependencyFinder | None = None) -> Plan | Verdict:
        """Return a candidate's plan, or its failure if the files alone rule the candidate out."""
        if candidate.path in self.ruled_out:
            return self.ruled_out[candidate.path]
        request, host = self.request, self.context.host
        try:
            binary = planner.read_library(candidate.path)
            if verdict := self._soname_conflict(candidate, binary):
                return verdict
            if unmet := unmet_by_package(request, binary):
                return Verdict(candidate, unmet)
            plan = planner.make_plan(candidate, request.is_global, host, finder or self._finder)
            return outcomes.static_conflict(plan, host) or plan
        except Unusable as error:
            return Verdict(candidate, error.cause)

    @property
    def _finder(self) -> DependencyFinder:
        return DependencyFinder(self.request.search, frozenset(self.ruled_out))

    def _soname_conflict(self, candidate: Candidate, binary: Binary) -> Verdict | None:
        entry = catalog.entry_of(binary)
        if not (binary.soname and entry and entry.is_coupled):
            return None
        other_copy = self.context.host.by_key.get(loader.name_key(binary.soname))
        if other_copy and self.request.target.entry in (None, entry):
            return Verdict(candidate, SonameTaken(binary.soname), other_copy)
        return None

    def probe(self, plan: Plan) -> Verdict:
        """Probe a plan. If the choice of dependencies may be what failed, try other choices.

        Return the first pass, or else the first failure.
        """
        first = verdict = self._probe_once(plan)
        skipped: list[str] = []
        while not verdict.passed:
            finder, failed_file = plan.finder, verdict.trial.failed_file
            if _loader_missed_a_file(verdict, plan) and not finder.preloads_all:
                # Nix's loader, for one, ignores the system's cache.
                finder = finder._replace(preloads_all=True)
            elif failed_file in (None, plan.candidate.path, *skipped):
                return first
            elif failed_file and len(skipped) < _MAX_SKIPPED_PRELOADS:
                # A dependency that the plan chose must not hide a better copy, or the loader's own.
                skipped.append(failed_file)
                finder = finder._replace(avoided=finder.avoided | {failed_file})
            else:
                return first
            other_plan = self.plan(plan.candidate, finder)
            if isinstance(other_plan, Verdict):
                return first
            plan, verdict = other_plan, self._probe_once(other_plan)
        return verdict.with_selection(skipped_preload=skipped[0]) if skipped else verdict

    def retry_with_packages(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Try again each candidate that lacks a dependency which some installed package has."""
        results = list(verdicts)
        for index, failure in enumerate(verdicts):
            if not isinstance(failure.cause, MissingDependency):
                continue
            plan = self.plan(failure.candidate, self._finder._replace(in_any_package=True))
            if isinstance(plan, Verdict):
                results[index] = plan
            elif failure.cause.name not in [name for _, name in plan.missing]:
                results[index] = self.probe(plan)
            if results[index].passed:
                results.append(results.pop(index))  # a pass always comes last
                break
        return results

    def _probe_once(self, plan: Plan) -> Verdict:
        """Try a plan with its checks, compare the library with the request, and check the exit."""
        try:
            binary = headers.read(plan.candidate.path)
            entry = self.request.target.entry or catalog.entry_of(binary)
            checks_exit = self.demands.checks_exit and bool(plan.files)
            demands = self.demands._replace(
                is_strict=self.request.is_strict, checks_exit=checks_exit
            )
            compare = partial(self._compare_with_request, binary, entry)
            return probe(_with_checks(plan, self.request, entry), self.context, demands, compare)
        except Unusable as error:  # the symbol tables are read only now
            return Verdict(plan.candidate, error.cause)

    def _compare_with_request(
        self, binary: Binary, entry: catalog.Entry | None, verdict: Verdict
    ) -> Verdict:
        """Add a library's release to its pass, or fail a library that was not asked for."""
        reported = verdict.reply(Release) or Release()
        version = catalog.packaged_version(binary, entry) or reported.version
        version = (
            version or catalog.version_of(binary, entry) or system_version(self.request, binary)
        )
        cuda = catalog.cuda_of(binary) or reported.cuda
        unmet = unmet_by_exports(self.request, binary, entry)
        unmet = unmet or unmet_by_release(self.request, version, cuda)
        if unmet:
            return Verdict(verdict.candidate, unmet).with_trial(output=verdict.trial.output)
        return verdict.with_selection(version=version, cuda=cuda)


def best_first(
    target: Target, folders: Collection[str], majors: Collection[int]
) -> Iterator[Candidate]:
    """Yield candidates in search order, but put off those for an unwanted CUDA major.

    A major is unwanted if `majors` lists only others. A major that the driver cannot run comes
    last of all. What the caller chose keeps its place.
    """
    other_majors: list[Candidate] = []
    unsupported: list[Candidate] = []
    for candidate in search.in_search_order(target, folders):
        major = None
        if target.entry and candidate.found_via not in _CHOSEN_BY_CALLER:
            major = search.cuda_of_path(candidate.path)
        if major is None or major in majors:
            yield candidate
        elif _is_driver_too_old(target, folders, major):
            unsupported.append(candidate)
        elif majors:
            other_majors.append(candidate)
        else:
            yield candidate
    yield from other_majors
    yield from unsupported


def _is_driver_too_old(target: Target, folders: Iterable[str], major: int) -> bool:
    """Say whether the driver cannot run a major. A child is asked only if there is a choice."""

    def has_older_major() -> bool:
        others = search.in_search_order(target, folders, in_any_package=False)
        return any((search.cuda_of_path(other.path) or major) < major for other in others)

    ask = partial(driver.ask, is_worth_a_child=has_older_major)
    return catalog.driver_too_old_for(major, ask) is not None


def _loader_missed_a_file(verdict: Verdict, plan: Plan) -> bool:
    """Say whether the system loader did not find a dependency that the plan left to it."""
    cause = verdict.cause
    if not isinstance(cause, MissingDependency):
        return False
    return any(provider.soname == cause.name for provider in plan.files)


def _with_checks(plan: Plan, request: Request, entry: catalog.Entry | None) -> Plan:
    """Add the vendor's health check to a plan, and then the caller's own check."""
    path = os.fsencode(plan.candidate.path)
    if entry and (entry.version_call or entry.cuda_call):
        stamps = [(part, _bound_file(part, plan), symbol) for part, symbol in entry.stamped_parts]
        health = Health(path, entry.version_call, entry.cuda_call, tuple(stamps))
        plan = plan._replace(checks=(health,))
    if request.check is None:
        return plan
    with StandardLibraryFirst():  # only a check needs pickle
        from ...steps import calling

    # Unpickling may import modules. The host imported those before this load, so it goes first.
    receive = calling.ReceiveCheck(request.check)
    return plan._replace(setups=(receive,), checks=(*plan.checks, calling.RunCheck(path)))


def _bound_file(short_name: str, plan: Plan) -> bytes | None:
    target = Target.for_stem(short_name)
    for _, provider in plan.bindings:
        if target.matches(provider.soname or ""):
            return os.fsencode(provider.path)
    return None


# The requirements that a library may not meet, although the library loads


def unmet_by_package(request: Request, binary: Binary) -> Unmet | None:
    """Check what is known before a probe. An unknown version may yet be reported by the library."""
    if request.version is None and request.cuda is None:
        return None
    version = catalog.packaged_version(binary, request.target.entry)
    if version is None:
        request = request._replace(version=None)
    return unmet_by_release(request, version, catalog.cuda_of(binary))


def system_version(request: Request, binary: Binary) -> str | None:
    """Ask the system's package manager for a library's version, if the request needs one."""
    if request.version is None:
        return None
    with StandardLibraryFirst():  # most loads do not need it
        from ...catalog import system_packages

    return system_packages.upstream_version(binary.path)


def unmet_by_release(request: Request, version: str | None, cuda: int | None) -> Unmet | None:
    """Check `version` and `cuda`. An unknown version fails, and an unknown major passes."""
    if request.cuda and cuda and cuda != request.cuda:
        return WrongCuda(cuda, request.cuda)
    if request.version and not (version and satisfies(version, request.version)):
        return WrongVersion(version, request.version)
    return None


def unmet_by_exports(request: Request, binary: Binary, entry: catalog.Entry | None) -> Unmet | None:
    """Check that a file is the library that it is named for, and has the requested symbols."""
    if entry and entry.symbol_prefix:
        is_renamed = binary.soname not in (None, os.path.basename(binary.path))
        if is_renamed and catalog.entry_of(binary) != entry:
            return WrongLibrary(entry.name, soname=binary.soname)
        if not any(map(entry.owns, binary.exports())):
            return WrongLibrary(entry.name, symbol_prefix=entry.symbol_prefix)
    missing = binary.missing_exports(request.symbols, current_only=True)
    return MissingExports(tuple(missing)) if missing else None
