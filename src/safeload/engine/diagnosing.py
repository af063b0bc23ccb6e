"""After a failed load, tries the candidates again in other ways, to learn why they failed."""

from __future__ import annotations

from functools import partial

from ..base.causes import CALLERS_CHECK, ChildDeath
from ..system import loader
from .choice import Choice
from .culprit import CulpritSearch
from .host import HostSnapshot
from .mirror import Mirror
from .request import Request
from .trial import Trial
from .verdict import Verdict


def find_culprits(trial: Trial, choice: Choice) -> Choice:
    """Add to each failure the host's library that causes it, where there is one."""
    search = CulpritSearch(trial.snapshot, trial.request.timeout, trial.mirror.is_cancelled)
    verdicts = []
    for verdict in choice.verdicts:
        if not verdict.reused_copy:
            verdict = search.run(verdict, partial(_try_again, trial.request, verdict))
        verdicts.append(_try_check_globally(trial, verdict))
    return choice._replace(verdicts=tuple(verdicts))


def _try_check_globally(trial: Trial, verdict: Verdict) -> Verdict:
    """Find out whether a check that has crashed needs the library in the global scope.

    A library may open plug-ins that count on its symbols without naming it.
    """
    death = verdict.cause
    if not isinstance(death, ChildDeath) or death.check != CALLERS_CHECK:
        return verdict
    if death.status == "timeout" or trial.request.is_global or not loader.HAS_SCOPES:
        return verdict
    request = trial.request._replace(is_global=True)
    again = _try_again(request, verdict, trial.mirror, trial.snapshot, request.timeout)
    return verdict._replace(cause=death._replace(works_if_global=again.passed))


def _try_again(
    request: Request, failure: Verdict, mirror: Mirror, snapshot: HostSnapshot, timeout: float
) -> Verdict:
    """Try a failed candidate in another host, with no requirement but the one that failed."""
    request = request._replace(
        version=None, cuda=None, symbols=(), timeout=timeout, is_strict=False
    )
    if not (isinstance(failure.cause, ChildDeath) and failure.cause.check == CALLERS_CHECK):
        request = request._replace(check=None)
    trial = Trial(request, snapshot, mirror, {}, checks_exit=False, in_any_package=True)
    plan = trial.plan(failure.candidate)
    return plan if isinstance(plan, Verdict) else trial.probe(plan)
