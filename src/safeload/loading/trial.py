"""Trying one candidate: plan it, run the plan and the checks in the child, and judge."""

from __future__ import annotations

import os

from .. import catalog, sending
from .._util.text import printable
from ..binary import BadBinary
from ..errors import ProbeUnavailableError
from ..results import Attempt
from ..system import loader
from . import remedies, requirements
from .dependencies import Dependencies
from .plan import Plan, make_plan
from .verdict import Judge, Verdict, failed, unproven

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ..already_loaded import LoadedLibrary
    from ..parent import Failure, Step
    from ..request import Request
    from ..results import Candidate
    from .mirror import Mirror, Outcome
    from .scene import Scene

_DETOURS = 3


class Trial:
    """Tries files for one request, doing without the `banned` ones as dependencies."""

    def __init__(
        self, request: Request, scene: Scene, mirror: Mirror, banned: Iterable[str] = ()
    ) -> None:
        self._request = request
        self._scene = scene
        self._mirror = mirror
        self._banned = frozenset(banned)

    def run(self, candidate: Candidate, resident: LoadedLibrary | None = None) -> Verdict:
        """If the candidate is the loaded `resident`, only its scope and the checks are new."""
        first = verdict = self._without([], candidate, resident)
        # A dependency that we chose must not hide a better copy, nor the loader's own choice.
        avoided: list[str] = []
        while (at := verdict.failed_at) and at not in (candidate.path, *avoided):
            if len(avoided) == _DETOURS:
                break
            avoided.append(at)
            verdict = self._without(avoided, candidate, resident)
        if avoided and verdict.attempt.status == "ok":
            return verdict.with_attempt(message=f"could not open {printable(avoided[0])} by itself")
        return first

    def _without(
        self, avoided: list[str], candidate: Candidate, resident: LoadedLibrary | None
    ) -> Verdict:
        dependencies = Dependencies(self._request.search, self._banned.union(avoided))
        try:
            return self._run(candidate, resident, dependencies)
        except BadBinary as error:
            fix = remedies.for_bad_file(candidate.path, error)
            return failed(candidate, error.status, str(error), fix)

    def _run(
        self, candidate: Candidate, resident: LoadedLibrary | None, dependencies: Dependencies
    ) -> Verdict:
        request, scene = self._request, self._scene
        binary = loader.read(candidate.path)
        if not binary.is_library:
            raise BadBinary("is a program, not a library")
        self._mirror.start(scene.host, runs_python=request.check is not None)
        entry = request.target.entry or catalog.entry_of(binary)
        version, cuda = catalog.packaged_version(binary, entry), catalog.cuda_of(binary)
        if unmet := requirements.unmet(request, version, cuda, is_final=False):
            return failed(candidate, "rejected", unmet)

        if resident:
            plan = Plan(((os.fsencode(binary.path), request.is_global, False),))
        else:
            plan = make_plan(binary, request.is_global, scene, dependencies)
        judge = Judge(candidate, plan, scene, dependencies)
        if verdict := judge.foresee():
            return verdict

        steps = self._steps(plan, entry)
        outcome = self._mirror.run(scene.host, steps, request.timeout)
        for needed in [resident] if resident else map(scene.by_key.__getitem__, plan.borrowed):
            if needed in self._mirror.absent:  # then whatever the child said means nothing
                return unproven(candidate, f"a child cannot load {needed.path}", needed)
        if outcome.failure:
            verdict = _explain(outcome.failure, steps[len(outcome.values)], candidate, judge)
            return verdict.with_attempt(output=outcome.output)

        reported, reported_cuda = _health_report(steps, outcome)
        version = version or reported or catalog.version_of(binary, entry)
        cuda = cuda or reported_cuda
        unmet = requirements.lacking(request, binary, entry)
        if unmet := unmet or requirements.unmet(request, version, cuda, is_final=True):
            return failed(candidate, "rejected", unmet).with_attempt(output=outcome.output)
        attempt = Attempt(candidate.path, candidate.found_via, "ok", output=outcome.output)
        return Verdict(attempt, plan, version, cuda)

    def _steps(self, plan: Plan, entry: catalog.Entry | None) -> list[Step]:
        path, check = plan.opens[-1][0], self._request.check
        # Unpickling may import, and the host has done those imports before this load.
        steps: list[Step] = [("unpickle", sending.pickled(check, "check"))] if check else []
        steps += [("open", *each) for p in (*self._scene.plans, plan) for each in p.opens]
        if entry and (entry.version_call or entry.cuda_call):
            steps.append(("health", path, entry.version_call, entry.cuda_call, entry.self_check))
        return [*steps, ("check", path)] if check else steps


def _explain(failure: Failure, step: Step, candidate: Candidate, judge: Judge) -> Verdict:
    verb = step[0]
    if verb == "unpickle":
        raise ProbeUnavailableError(f"the child could not take in the check: {failure.text}")
    path = os.fsdecode(step[1])
    if verb == "open":
        verdict = judge.died(failure, path) if failure.status else judge.refused(failure.text, path)
        return verdict if failure.status == "timeout" else verdict._replace(failed_at=path)
    name = "check" if verb == "check" else "health check"
    if failure.status:
        return judge.died(failure, path, f"in its {name}")._replace(needs_check=verb == "check")
    return failed(candidate, "rejected", f"failed its {name}: {failure.text}")


def _health_report(steps: list[Step], outcome: Outcome) -> tuple[str | None, int | None]:
    for step, value in zip(steps, outcome.values, strict=True):
        match step[0], value:
            case "health", [str() | None as version, int() | None as cuda]:
                return version, cuda
    return None, None
