"""Puts a failure into a `Problem`, the form in which the commands report it."""

from __future__ import annotations

from collections.abc import Iterator

from ..base import causes
from ..base.problems import Problem
from ..base.text import one_line
from ..engine.verdict import Verdict
from .errors import printed_lines
from .messages import explain_failure
from .packages import package_of
from .report import explain

# The headlines of these causes name the failing file themselves.
_WITH_A_SUBJECT = (causes.UndefinedSymbol, causes.InitRaised, causes.LoaderLimit, causes.BrokenRule)


def problem_for(verdict: Verdict, kind: str, severity: str, fault: str) -> Problem:
    """Describe a failure. The headline is `fault`, and the package that has the failing file."""
    failure = explain_failure(verdict, names_owner=False) if verdict.cause else explain(verdict)
    package = package_of(verdict.blamed_file)
    problem = failure._replace(
        kind=kind,
        severity=severity,
        paths=paths_of(verdict),
        headline=f"{fault} ({package})" if package else fault,
        facts=tuple(_facts(verdict, failure)),
        packages=(package.name,) if package else (),
    )
    return problem.as_note() if severity == "note" else problem


def _facts(verdict: Verdict, failure: Problem) -> Iterator[str]:
    """Yield the failure's headline and facts, and what the package itself has said."""
    cause = verdict.symptom
    is_dependents = isinstance(cause, causes.MissingDependency) and cause.dependent
    has_subject = is_dependents or isinstance(cause, _WITH_A_SUBJECT)
    joint = " " if isinstance(cause, causes.BadFile) else ": "  # as in "FILE is truncated"
    yield failure.headline if has_subject else verdict.candidate.path + joint + failure.headline
    yield from failure.facts
    exception, refusal = one_line(verdict.exception or ""), verdict.trial.refusal
    is_loaders_own = refusal and exception.partition(": ")[2] == one_line(refusal.text)
    is_inits_own = isinstance(cause, causes.InitRaised) and exception == one_line(cause.text)
    if exception and not (is_loaders_own or is_inits_own):
        yield f"The import raised {exception}"
    if printed := printed_lines(verdict):
        yield f"It printed: {one_line(' '.join(printed))}"


def paths_of(verdict: Verdict) -> tuple[str, ...]:
    """Return the file that is to blame for a failure, and the names of the libraries it lacks."""
    return verdict.blamed_file, *lacking(verdict)


def lacking(verdict: Verdict) -> list[str]:
    """List the names of the libraries that a failed load lacks."""
    cause = verdict.symptom
    if not isinstance(cause, causes.MissingDependency):
        return []
    by_plan = [name for _, name in verdict.plan.missing] if verdict.plan else []
    return list(dict.fromkeys([cause.name, *by_plan]))
