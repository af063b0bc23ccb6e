"""Searches, plans and probes for one request."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from .. import catalog
from .._util.record import Record
from ..binary import Binary
from ..causes import CALLERS_CHECK, ChildDeath, Hazardous, MissingDependency, SonameTaken, Unusable
from ..child import sending
from ..errors import ProbeUnavailableError
from ..planning.dependencies import DependencyFinder
from ..planning.plan import Plan, make_plan, read_library
from ..planning.snapshot import HostSnapshot
from ..probing.exits import check_exit
from ..probing.mirror import Mirror
from ..probing.probe import Check, probe
from ..probing.verdict import Verdict
from ..request import Request
from ..results import Candidate
from ..search import candidates
from ..search.target import Target
from ..system import loader, refusals
from . import requirements
from .choice import Choice

_MAX_SKIPPED_PRELOADS = 3


class Trial(Record):
    """One request, and everything that its candidates are tried against."""

    request: Request
    snapshot: HostSnapshot
    mirror: Mirror
    ruled_out: Mapping[str, Verdict]  # files that must not be used, by path, and why
    majors: Collection[int] = ()  # the CUDA majors to prefer, if not those that are loaded
    checks_exit: bool = True  # have the child exit after a pass, unless the mirror keeps it
    in_any_package: bool = False  # take a missing dependency from any installed package

    def start_child(self) -> None:
        """Let the child start up while the host searches and plans."""
        # If no child can be had, the probe says so. The files alone may yet give a verdict.
        with suppress(ProbeUnavailableError):
            self.mirror.start(self.snapshot, runs_python=self.request.check is not None)

    def search(self, already_judged: Sequence[Verdict]) -> Iterator[Candidate]:
        """Yield the candidates best first, except loaded copies that already have a verdict."""
        request = self.request
        majors: Collection[int] = ()
        if request.cuda:
            majors = [request.cuda]
        elif request.target.entry:
            majors = self.majors or self.snapshot.cuda_majors()
        judged = [verdict.loaded_copy for verdict in already_judged]
        for candidate in candidates.best_first(request.target, request.search, majors):
            if not judged or self.snapshot.library_at(candidate.path) not in judged:
                yield candidate

    def plan(
        self, candidate: Candidate, avoided: Collection[str] = (), preloads_all: bool = False
    ) -> Plan | Verdict:
        """Return a candidate's plan, or its failure if the files alone rule the candidate out."""
        if candidate.path in self.ruled_out:
            return self.ruled_out[candidate.path]
        request = self.request
        try:
            binary = read_library(candidate.path)
            verdict = self._soname_conflict(candidate, binary)
            if verdict:
                return verdict
            unmet = requirements.unmet_by_package(request, binary)
            if unmet:
                return Verdict(candidate, unmet)
            unwanted = frozenset([*self.ruled_out, *avoided])
            finder = DependencyFinder(request.search, unwanted, self.in_any_package, preloads_all)
            plan = make_plan(candidate, request.is_global, self.snapshot, finder)
            return self._static_conflict(plan) or plan
        except Unusable as error:
            return Verdict(candidate, error.cause)

    def probe(self, plan: Plan) -> Verdict:
        """Probe a plan. If a preloaded dependency fails, try plans that do without that file."""
        candidate = plan.candidate
        first = verdict = self._probe_once(plan)
        if _loader_missed_a_file(verdict, plan):  # as does Nix's, which ignores the system's cache
            other_plan = self.plan(candidate, preloads_all=True)
            verdict = self._probe_once(other_plan) if isinstance(other_plan, Plan) else verdict
            if verdict.passed:
                return verdict
        # A dependency that the plan chose must not hide a better copy, or the loader's own choice.
        avoided: list[str] = []
        while len(avoided) < _MAX_SKIPPED_PRELOADS:
            if verdict.failed_file is None or verdict.failed_file in (candidate.path, *avoided):
                break
            avoided.append(verdict.failed_file)
            other_plan = self.plan(candidate, avoided)
            if isinstance(other_plan, Verdict):
                break
            verdict = self._probe_once(other_plan)
            if verdict.passed:
                return verdict._replace(skipped_preload=avoided[0])
        return first

    def retry_with_packages(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """Try again each candidate that lacks a dependency which some installed package has."""
        trial, results = self._replace(in_any_package=True), list(verdicts)
        for index, failure in enumerate(verdicts):
            if not isinstance(failure.cause, MissingDependency):
                continue
            plan = trial.plan(failure.candidate)
            if isinstance(plan, Plan) and any(
                name == failure.cause.name for _, name in plan.missing
            ):
                continue
            results[index] = trial.probe(plan) if isinstance(plan, Plan) else plan
            if results[index].passed:
                results.append(results.pop(index))  # a pass always comes last
                break
        return results

    def find_culprits(self, choice: Choice) -> Choice:
        """Add to each failure the host's library that causes it, where there is one."""
        from ..probing.culprit import CulpritSearch

        search = CulpritSearch(self.snapshot, self.request.timeout, self.mirror.is_cancelled)
        verdicts = []
        for verdict in choice.verdicts:
            if not verdict.reused_copy:
                verdict = search.run(verdict, partial(self._try_again, verdict))
            verdicts.append(self._try_check_globally(verdict))
        return choice._replace(verdicts=tuple(verdicts))

    def _try_check_globally(self, verdict: Verdict) -> Verdict:
        """Find out whether a check that has crashed needs the library in the global scope.

        A library may open plug-ins that count on its symbols without naming it.
        """
        death = verdict.cause
        if not isinstance(death, ChildDeath) or death.check != CALLERS_CHECK:
            return verdict
        if death.status == "timeout" or self.request.is_global or not loader.HAS_SCOPES:
            return verdict
        trial = self._replace(request=self.request._replace(is_global=True))
        again = trial._try_again(verdict, self.mirror, self.snapshot, self.request.timeout)
        return verdict._replace(cause=death._replace(works_if_global=again.passed))

    def _try_again(
        self, failure: Verdict, mirror: Mirror, snapshot: HostSnapshot, timeout: float
    ) -> Verdict:
        """Try a failed candidate in another host, with no requirement but the one that failed."""
        request = self.request._replace(
            version=None, cuda=None, symbols=(), timeout=timeout, is_strict=False
        )
        if not (isinstance(failure.cause, ChildDeath) and failure.cause.check == CALLERS_CHECK):
            request = request._replace(check=None)
        trial = Trial(request, snapshot, mirror, {}, checks_exit=False, in_any_package=True)
        plan = trial.plan(failure.candidate)
        return plan if isinstance(plan, Verdict) else trial.probe(plan)

    def _soname_conflict(self, candidate: Candidate, binary: Binary) -> Verdict | None:
        entry = catalog.entry_of(binary)
        if not (binary.soname and entry and entry.is_coupled):
            return None
        other_copy = self.snapshot.by_key.get(loader.name_key(binary.soname))
        if other_copy and self.request.target.entry in (None, entry):
            return Verdict(candidate, SonameTaken(binary.soname), other_copy)
        return None

    def _static_conflict(self, plan: Plan) -> Verdict | None:
        """Find a binding that cannot work, although a child might survive making it."""
        conflict = next(catalog.binding_conflicts(plan.bindings, self.snapshot.importer_of), None)
        if conflict:
            from ..probing import blame

            return blame.for_broken_rule(conflict, plan, self.snapshot)
        undefined = refusals.predict(plan.bindings)
        if undefined:
            from ..probing import blame

            return blame.for_undefined_symbol(undefined, plan, self.snapshot)
        return None

    def _probe_once(self, plan: Plan) -> Verdict:
        request = self.request
        try:
            binary = loader.read(plan.candidate.path)
            entry = request.target.entry or catalog.entry_of(binary)
            version, cuda = catalog.packaged_version(binary, entry), catalog.cuda_of(binary)
            health_checks = _health_checks(binary, entry, plan)
            checks = [*health_checks, *self._callers_checks(binary)]

            verdict = probe(self.mirror, self.snapshot, plan, checks, request.timeout)
            if not verdict.passed:
                return verdict

            match verdict.answers[: len(health_checks)]:
                case [[str() | None as reported_version, int() | None as reported_cuda]]:
                    version, cuda = version or reported_version, cuda or reported_cuda
            version = version or catalog.version_of(binary, entry)
            unmet = requirements.unmet_by_exports(request, binary, entry)
            unmet = unmet or requirements.unmet_by_release(request, version, cuda)
        except Unusable as error:  # the symbol tables are read only now
            return Verdict(plan.candidate, error.cause)
        if unmet:
            return Verdict(plan.candidate, unmet, output=verdict.output)
        return self._weigh_hazards(verdict._replace(version=version, cuda=cuda), plan)

    def _weigh_hazards(self, verdict: Verdict, plan: Plan) -> Verdict:
        """Complete a pass's hazards by having its child exit. A strict request allows none."""
        if self.checks_exit and plan.files and not self.mirror.keeps_child:
            verdict = check_exit(verdict, self.mirror, self.snapshot, self.request.timeout)
        if verdict.passed and verdict.hazards and self.request.is_strict:
            return verdict._replace(cause=Hazardous(verdict.hazards), plan=None)
        return verdict

    def _callers_checks(self, binary: Binary) -> list[Check]:
        if self.request.check is None:
            return []
        # Unpickling may import modules. The host imported those before this load, so it goes first.
        setup = "unpickle", sending.pickled(self.request.check, "check")
        return [Check(CALLERS_CHECK, ("check", os.fsencode(binary.path)), setup)]


def _loader_missed_a_file(verdict: Verdict, plan: Plan) -> bool:
    """Say whether the system loader did not find a dependency that the plan left to it."""
    cause = verdict.cause
    if not isinstance(cause, MissingDependency):
        return False
    return any(provider.soname == cause.name for provider in plan.files)


def _health_checks(binary: Binary, entry: catalog.Entry | None, plan: Plan) -> list[Check]:
    """Return the vendor's check for a library, whose answer is a version and a CUDA major."""
    if entry is None or not (entry.version_call or entry.cuda_call):
        return []
    stamps = [(part, _bound_file(part, plan), symbol) for part, symbol in entry.stamped_parts]
    step = "health", os.fsencode(binary.path), entry.version_call, entry.cuda_call, stamps
    return [Check("health check", step)]


def _bound_file(short_name: str, plan: Plan) -> bytes | None:
    target = Target(short_name, None, (short_name,))
    for _, provider in plan.bindings:
        if target.matches(provider.soname or ""):
            return os.fsencode(provider.path)
    return None
