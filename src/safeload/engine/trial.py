"""Searches, plans and probes for one request."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

from .. import catalog
from ..base.causes import MissingDependency, SonameTaken, Unusable
from ..base.errors import ProbeUnavailableError
from ..base.record import Record
from ..base.results import Candidate
from ..catalog import search
from ..system import headers, loader, refusals
from ..system.binary import Binary
from . import requirements
from .checks import callers_checks, health_checks
from .dependencies import DependencyFinder
from .exits import check_exit
from .host import HostSnapshot
from .mirror import Mirror
from .plan import Plan, make_plan, read_library
from .probe import probe
from .request import Request
from .verdict import Verdict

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
        for candidate in search.best_first(request.target, request.search, majors):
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
            from . import blame

            return blame.for_broken_rule(conflict, plan, self.snapshot)
        undefined = refusals.predict(plan.bindings)
        if undefined:
            from . import blame

            return blame.for_undefined_symbol(undefined, plan, self.snapshot)
        return None

    def _probe_once(self, plan: Plan) -> Verdict:
        request = self.request
        try:
            binary = headers.read(plan.candidate.path)
            entry = request.target.entry or catalog.entry_of(binary)
            version, cuda = catalog.packaged_version(binary, entry), catalog.cuda_of(binary)
            vendors_checks = health_checks(binary, entry, plan)
            checks = [*vendors_checks, *callers_checks(request, binary)]

            verdict = probe(self.mirror, self.snapshot, plan, checks, request.timeout)
            if not verdict.passed:
                return verdict

            match verdict.answers[: len(vendors_checks)]:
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
        return verdict.under_strict() if self.request.is_strict else verdict


def _loader_missed_a_file(verdict: Verdict, plan: Plan) -> bool:
    """Say whether the system loader did not find a dependency that the plan left to it."""
    cause = verdict.cause
    if not isinstance(cause, MissingDependency):
        return False
    return any(provider.soname == cause.name for provider in plan.files)
