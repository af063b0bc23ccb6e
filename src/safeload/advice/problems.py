"""Puts a failure into a `Problem`, the form in which `check` and `explain` report it."""

from __future__ import annotations

from ..base import causes
from ..base.problems import Problem, either
from ..base.text import one_line
from ..engine.verdict import Verdict
from . import Explanation
from .errors import printed_lines
from .packages import BELONGS_TO, package_of
from .report import explain


def problem_for(verdict: Verdict, kind: str, severity: str, fault: str) -> Problem:
    """Describe a failure. The headline is `fault`, and the package that has the failing file."""
    explanation, package = explain(verdict), package_of(verdict.blamed_file)
    fixes = explanation.fixes
    if isinstance(verdict.symptom, causes.ChildDeath) and verdict.symptom.status == "timeout":
        fixes = either("if it is only slow, raise SAFELOAD_TIMEOUT")
    facts = [each for each in _facts(verdict, explanation) if each != f"{BELONGS_TO} {package}"]
    problem = Problem(
        kind,
        severity,
        paths_of(verdict),
        f"{fault} ({package})" if package else fault,
        tuple(facts),
        fixes,
        (package.name,) if package else (),
    )
    return problem.as_note() if severity == "note" else problem


def _facts(verdict: Verdict, explanation: Explanation) -> list[str]:
    """List the problem, the explanation's facts, and what the package itself has said."""
    path, problem = verdict.candidate.path, explanation.problem
    if path not in problem and verdict.blamed_file not in problem:
        problem = f"{path}: {problem}"
    facts = [problem, *explanation.facts]
    exception, refusal = one_line(verdict.exception or ""), verdict.trial.refusal
    is_loaders_own = refusal and exception.partition(": ")[2] == one_line(refusal.text)
    if exception and exception not in problem and not is_loaders_own:
        facts.append(f"The import raised {exception}")
    if printed := printed_lines(verdict):
        facts.append(f"It printed: {one_line(' '.join(printed))}")
    return facts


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
