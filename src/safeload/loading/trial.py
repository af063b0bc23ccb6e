"""The verdict on one candidate."""

from __future__ import annotations

import os

from ..binary import BadBinary
from ..errors import ProbeUnavailableError
from ..isolation import sending
from ..nvidia import catalog, release, rules
from ..record import Record
from ..results import Attempt
from ..system import loader, native, refusals
from . import remedies, requirements
from .dependencies import Dependencies
from .plan import Plan, make_plan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..already_loaded import Resident
    from ..binary import Binary
    from ..parent import Failure, Step
    from ..request import Request
    from ..results import Candidate, Status
    from .mirror import Mirror, Outcome
    from .scene import Scene


class Verdict(Record):
    attempt: Attempt
    plan: Plan | None = None
    version: str | None = None
    cuda: int | None = None
    is_unproven: bool = False  # the child could not be made enough like the host to tell


class Trial:
    """Tries one file for one request. If it is the loaded `resident`, only the checks are new."""

    def __init__(
        self,
        request: Request,
        candidate: Candidate,
        scene: Scene,
        mirror: Mirror,
        banned: Iterable[str] = (),
        resident: Resident | None = None,
    ) -> None:
        self._request, self._candidate, self._scene, self._mirror = (
            request,
            candidate,
            scene,
            mirror,
        )
        self._dependencies = Dependencies(request.search, banned)
        self._resident = resident
        self._output = ""

    def run(self) -> Verdict:
        try:
            return self._run(loader.read(self._candidate.path))
        except BadBinary as error:
            fix = remedies.for_bad_file(self._candidate.path, error)
            return self._failed(error.status, str(error), fix)

    def _run(self, binary: Binary) -> Verdict:
        request = self._request
        if not binary.is_library:
            raise BadBinary("is a program, not a library")
        self._mirror.start(self._scene.host, runs_python=request.check is not None)
        entry = request.target.entry or catalog.entry_of(binary)
        version, cuda = release.packaged_version(binary, entry), release.cuda_of(binary)
        if unmet := requirements.unmet(request, version, cuda, is_final=False):
            return self._failed("rejected", unmet)

        if self._resident:
            plan = Plan(((os.fsencode(binary.path), request.is_global, False),))
        else:
            plan = make_plan(binary, request.is_global, self._scene, self._dependencies)
        if verdict := self._foresee(plan):
            return verdict
        steps = self._steps(plan, entry)
        outcome = self._mirror.run(self._scene.host, steps, request.timeout)
        self._output = outcome.output
        if verdict := self._doubt(plan) or self._judge(plan, steps, outcome):
            return verdict

        reported, reported_cuda = _health_report(steps, outcome)
        version = version or reported or release.version_of(binary, entry)
        cuda = cuda or reported_cuda
        unmet = requirements.lacking(request, binary, entry)
        if unmet := unmet or requirements.unmet(request, version, cuda, is_final=True):
            return self._failed("rejected", unmet)
        return Verdict(self._attempt("ok", ""), plan, version, cuda)

    def _steps(self, plan: Plan, entry: catalog.Entry | None) -> list[Step]:
        path, check = plan.opens[-1][0], self._request.check
        steps: list[Step] = [("unpickle", sending.pickled(check, "check"))] if check else []
        steps += [("open", *each) for p in (*self._scene.plans, plan) for each in p.opens]
        if entry and (entry.call or entry.cuda_call):
            steps.append(("health", path, entry.call, entry.cuda_call, entry.self_check))
        return [*steps, ("check", path)] if check else steps

    def _foresee(self, plan: Plan) -> Verdict | None:
        """What the files alone show, and a child might well survive."""
        for conflict in rules.violations(plan.bindings):
            user, provider = conflict.paths
            culprit = self._scene.holding(provider, None)
            if not culprit:
                return self._failed("rejected", conflict.message, conflict.remedy)
            fix = remedies.for_wrong_copy(self._better_copy(plan, user, culprit), culprit)
            return self._failed("conflict", conflict.message, fix or conflict.remedy, culprit)
        refusal = refusals.foresee(plan.bindings)
        return self._refused(plan, refusal) if refusal else None

    def _doubt(self, plan: Plan) -> Verdict | None:
        """Whatever the child said, it did not have a library that this one relies on."""
        relied_on = [self._scene.by_key[key] for key in plan.borrowed]
        for resident in [self._resident] if self._resident else relied_on:
            if self._mirror.absent.get(resident.key) == resident:
                reason = f"cannot be probed without {resident.path}, which a child cannot load"
                return self._failed("conflict", reason, None, resident)._replace(is_unproven=True)
        return None

    def _judge(self, plan: Plan, steps: list[Step], outcome: Outcome) -> Verdict | None:
        failure = outcome.failure
        if failure is None:
            return None
        verb, subject = steps[len(outcome.values)][:2]
        if verb == "unpickle":
            raise ProbeUnavailableError(f"the child could not take in the check: {failure.text}")
        if failure.status:
            return self._died(failure, verb, os.fsdecode(subject))
        if verb != "open":
            return self._failed("rejected", f"failed its {_CHECKS[verb]}: {failure.text}")
        return self.refused(plan, failure.text, os.fsdecode(subject))

    def refused(self, plan: Plan, error: str, path: str) -> Verdict:
        """The verdict when the system loader, the child's or the host's, would not open `path`."""
        return self._refused(plan, refusals.explain(error, path, plan.bindings, plan.missing))

    def _refused(self, plan: Plan, refusal: refusals.Refusal) -> Verdict:
        if refusal.symbol and native.has_global_symbol(refusal.symbol):
            reason = f"cannot be probed: it needs {refusal.symbol}, which only this process has"
            return self._failed("conflict", reason)._replace(is_unproven=True)
        if refusal.symbol:
            for user, provider in plan.bindings:
                culprit = self._scene.holding(provider.path, None)
                if user.path != refusal.user or not culprit:
                    continue
                better = self._better_copy(plan, user.path, culprit)
                if provider.path == refusal.provider or (
                    better and not better.lacking([refusal.symbol])
                ):
                    message = (
                        f"{user.path} needs {refusal.symbol}, which the {culprit.key} "
                        f"already in this process lacks: {release.describe(provider)}"
                    )
                    fix = remedies.for_wrong_copy(better, culprit) or f"upgrade {provider.path}"
                    return self._failed(refusal.status, message, fix, culprit)
        return self._failed(refusal.status, refusal.message, remedies.for_refusal(refusal))

    def _better_copy(self, plan: Plan, path: str, culprit: Resident) -> Binary | None:
        """The file that `path` would have been given, had `culprit` not got there first."""
        user = next(user for user, _ in plan.bindings if user.path == path)
        name = culprit.soname or culprit.key
        try:
            found = self._dependencies.choose(name, user, loader.resolve(name, [user]))
        except BadBinary:
            return None
        usable = found and found.identity != culprit.identity
        return found if found and usable and not any(rules.violations([(user, found)])) else None

    def _died(self, failure: Failure, verb: str, path: str) -> Verdict:
        assert failure.status
        if verb != "open":
            during = f"in its {_CHECKS[verb]}"
        else:
            during = "while loading " + ("it" if path == self._candidate.path else path)
        fix = remedies.for_death(path, failure.status) if verb != "check" else None
        verdict = self._failed(failure.status, f"the child {failure.text} {during}", fix)
        attempt = verdict.attempt._replace(signal=failure.signal, exit_code=failure.exit_code)
        return Verdict(attempt)

    def _failed(
        self, status: Status, message: str, fix: str | None = None, culprit: Resident | None = None
    ) -> Verdict:
        attempt = self._attempt(status, remedies.with_fix(message, fix))
        return Verdict(attempt._replace(culprit=culprit.path if culprit else None))

    def _attempt(self, status: Status, message: str) -> Attempt:
        candidate = self._candidate
        return Attempt(candidate.path, candidate.found_via, status, message, output=self._output)


_CHECKS = {"health": "health check", "check": "check"}


def _health_report(steps: list[Step], outcome: Outcome) -> tuple[str | None, int | None]:
    for step, value in zip(steps, outcome.values, strict=True):
        match step[0], value:
            case "health", [str() | None as version, int() | None as cuda]:
                return version, cuda
    return None, None
