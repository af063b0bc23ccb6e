"""Verdicts: from the way that a candidate failed to a status, a culprit and a remedy."""

from __future__ import annotations

from .. import catalog
from .._util.record import Record
from ..binary import BadBinary
from ..results import Attempt
from ..system import loader, native, refusals
from . import remedies

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .._hints import Status
    from ..already_loaded import LoadedLibrary
    from ..binary import Binary
    from ..parent import Failure
    from ..results import Candidate
    from .dependencies import Dependencies
    from .plan import Plan
    from .scene import Scene


class Verdict(Record):
    attempt: Attempt
    plan: Plan | None = None  # what passed in the child, if one was needed
    version: str | None = None
    cuda: int | None = None
    is_unproven: bool = False  # the child could not be made enough like the host to tell
    failed_at: str | None = None  # the file of the plan that would not open, if it was quick
    needs_check: bool = False  # it failed only once the caller's `check` ran

    def with_attempt(self, **changes: object) -> Verdict:
        return self._replace(attempt=self.attempt._replace(**changes))


def failed(
    candidate: Candidate,
    status: Status,
    message: str,
    fix: str | None = None,
    culprit: LoadedLibrary | None = None,
) -> Verdict:
    text, blamed = remedies.with_fix(message, fix), culprit.path if culprit else None
    return Verdict(Attempt(candidate.path, candidate.found_via, status, text, culprit=blamed))


def unproven(candidate: Candidate, reason: str, culprit: LoadedLibrary | None = None) -> Verdict:
    verdict = failed(candidate, "conflict", f"cannot be probed: {reason}", None, culprit)
    return verdict._replace(is_unproven=True)


class Judge:
    """Explains why the plan for one candidate did not, or would not, load in a scene."""

    def __init__(
        self, candidate: Candidate, plan: Plan, scene: Scene, dependencies: Dependencies
    ) -> None:
        self._candidate = candidate
        self._plan = plan
        self._scene = scene
        self._dependencies = dependencies

    def foresee(self) -> Verdict | None:
        """What the files alone show, and a child might well survive."""
        for conflict in catalog.binding_conflicts(self._plan.bindings):
            user, provider = conflict.paths
            culprit = self._scene.holding(provider)
            if not culprit:
                return failed(self._candidate, "rejected", conflict.message, conflict.remedy)
            fix = remedies.for_wrong_copy(self._better_copy(user, culprit), culprit)
            return failed(
                self._candidate, "conflict", conflict.message, fix or conflict.remedy, culprit
            )
        refusal = refusals.foresee(self._plan.bindings)
        return self._explain(refusal) if refusal else None

    def refused(self, error: str, path: str) -> Verdict:
        """The system loader, the child's or the host's, would not open `path`."""
        return self._explain(refusals.explain(error, path, self._plan.bindings, self._plan.missing))

    def died(self, failure: Failure, path: str, during: str | None = None) -> Verdict:
        assert failure.status
        during = during or "while loading " + ("it" if path == self._candidate.path else path)
        fix = remedies.for_death(path, failure.status)
        verdict = failed(self._candidate, failure.status, f"the child {failure.text} {during}", fix)
        return verdict.with_attempt(signal=failure.signal, exit_code=failure.exit_code)

    def _explain(self, refusal: refusals.Refusal) -> Verdict:
        symbol = refusal.symbol
        if symbol and native.has_global_symbol(symbol):
            return unproven(self._candidate, f"it needs {symbol}, which only this process has")
        for user, provider in self._plan.bindings:
            culprit = self._scene.holding(provider.path)
            if not (symbol and culprit and user.path == refusal.user):
                continue
            better = self._better_copy(user.path, culprit)
            if provider.path == refusal.provider or (better and not better.lacking([symbol])):
                message = (
                    f"{user.path} needs {symbol}, which the {culprit.key} "
                    f"already in this process lacks: {catalog.describe(provider)}"
                )
                fix = remedies.for_wrong_copy(better, culprit) or f"upgrade {provider.path}"
                return failed(self._candidate, refusal.status, message, fix, culprit)
        return failed(
            self._candidate, refusal.status, refusal.message, remedies.for_refusal(refusal)
        )

    def _better_copy(self, path: str, culprit: LoadedLibrary) -> Binary | None:
        """The file that `path` would have been given, had `culprit` not got there first."""
        user = next(user for user, _ in self._plan.bindings if user.path == path)
        name = culprit.soname or culprit.key
        try:
            found = self._dependencies.choose(name, user, loader.resolve(name, [user]))
        except BadBinary:
            return None
        if (
            not found
            or found.identity == culprit.identity
            or any(catalog.binding_conflicts([(user, found)]))
        ):
            return None
        return found
