"""Puts a failure into a `Conflict`, the form in which `check` and `explain` report it."""

from __future__ import annotations

from ..base import causes
from ..base.results import Conflict
from ..base.text import one_line
from ..catalog import installers
from ..catalog.packages import Package
from ..engine.verdict import Verdict
from . import Explanation
from .errors import printed_lines
from .packages import package_of
from .report import explain


def problem_for(verdict: Verdict, kind: str, severity: str, prefix: str) -> Conflict:
    """Describe a failure. The message starts with `prefix`."""
    explanation, package = explain(verdict), package_of(verdict.blamed_file)
    if isinstance(verdict.symptom, causes.ChildDeath) and verdict.symptom.status == "timeout":
        remedy = "if it is only slow, raise SAFELOAD_TIMEOUT"
    elif severity == "note":
        remedy = explanation.remedy or "none is needed, unless your program fails to load that file"
    else:
        remedy = explanation.remedy or without_a_fix(package)
    message, names = (
        f"{prefix}: {_describe(verdict, explanation)}",
        [package.name] if package else [],
    )
    return Conflict(kind, severity, paths_of(verdict), message, remedy, tuple(names))


def _describe(verdict: Verdict, explanation: Explanation) -> str:
    """Put a failure on one line: the problem, the facts, and what the package itself has said."""
    path, problem = verdict.candidate.path, explanation.problem
    if path not in problem and verdict.blamed_file not in problem:
        problem = f"{path}: {problem}"
    sentences = [problem, *explanation.facts]
    exception = one_line(verdict.exception or "")
    is_loaders_own = verdict.refusal and exception.partition(": ")[2] == one_line(
        verdict.refusal.text
    )
    if exception and exception not in problem and not is_loaders_own:
        sentences.append(f"The import raised {exception}")
    if printed := printed_lines(verdict):
        sentences.append(f"It printed: {one_line(' '.join(printed))}")
    return ". ".join(sentences)


def without_a_fix(package: Package | None) -> str:
    """Say whose package fails, given that no fix is known."""
    if package is None:
        return "none is known"
    newer = installers.change_version(package)
    return f"none is known, so report this to the makers of {package.name}, or try: {newer}"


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
