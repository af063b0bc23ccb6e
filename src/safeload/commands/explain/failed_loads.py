"""Picks the failed loads of a program that are worth a word, and finds what each lacks."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from ... import catalog
from ...advice.problems import problem_for
from ...base import causes
from ...base.problems import Problem
from ...base.results import Candidate
from ...base.text import listed
from ...catalog import search
from ...engine.diagnosis.diagnose import find_remedies
from ...engine.planning import planner
from ...engine.planning.plan import Plan
from ...engine.trial.opinions import Context
from ...engine.verdict import Verdict
from ...system import loader
from .evidence import Load

_OTHER_SYSTEMS_NAME = re.compile(r"\.(dylib|dll|framework)\b", re.IGNORECASE)


def unanswered_loads(loads: Sequence[Load]) -> list[list[Load]]:
    """Group the failed loads. A group has the spellings of one library that one file asked for.

    A group is left out if that file has got the library after all, or if the very name has loaded.
    """
    loaded_names = {
        os.path.basename(load.name) for load in loads if load.path and not load.is_import
    }
    groups: dict[object, list[Load]] = defaultdict(list)
    for load in loads:
        if load.is_direct and not _OTHER_SYSTEMS_NAME.search(load.name):
            stem = re.sub(r"[\d_-]+", "", os.path.basename(load.name).partition(".")[0])
            groups[load.by, load.name if load.is_import else stem.removeprefix("lib")].append(load)
    return [
        group
        for group in groups.values()
        if not any(load.path or os.path.basename(load.name) in loaded_names for load in group)
    ]


def first_installed(group: Sequence[Load]) -> Load | None:
    """Return a load whose file exists, or else one whose library an installed package has."""
    existing = (load for load in group if os.path.isfile(load.tried))
    packaged = (load for load in group if _is_in_a_package(load.name))
    return next(existing, None) or next(packaged, None)


def _is_in_a_package(name: str) -> bool:
    """Say whether an installed package has a library of a bare name."""
    if os.path.dirname(name) or not loader.is_file_name(name):
        return False
    target = search.Target.for_file_name(name)
    return any(search.in_folders(target, search.package_folders(target)))


def could_be_satisfied(verdict: Verdict) -> bool:
    """Say whether a remedy has worked, or whether only a vendor's wheels are lacking for a GPU."""
    cause = verdict.cause
    absent = cause.absent if isinstance(cause, causes.MissingDependency) else ()
    are_wheels = all(catalog.by_file_name(each) and not catalog.is_driver(each) for each in absent)
    has_driver = any(path for _, path in catalog.drivers())
    return bool(verdict.working_remedies or (absent and are_wheels and has_driver))


def problem_for_load(
    verdict: Verdict | None, severity: str, load: Load, group: Sequence[Load]
) -> Problem:
    """Describe the failed load that stands for a group. It has no verdict if a child loads it."""
    asker = "the program" if load.is_by_python else os.path.basename(load.by)
    headline = f"{asker} could not open {os.path.basename(load.name)}"
    spellings = dict.fromkeys(os.path.basename(each.name) for each in group)
    others = tuple([each for each in spellings if each != os.path.basename(load.name)])
    if verdict and isinstance(verdict.cause, causes.MissingDependency):
        verdict = verdict._replace(cause=verdict.cause._replace(alternatives=others))
    if verdict:
        problem = problem_for(verdict, "load-failed", severity, headline)
    else:
        problem = Problem("load-failed", severity, (load.tried,), headline, (load.tried,))
    return problem.with_facts(f"It also tried {listed(others)}") if others else problem


def diagnose_missing(load: Load, plan: Plan, context: Context) -> Verdict | None:
    """Diagnose a load if the loader finds no file for the library, or for a dependency.

    A plug-in may need whatever its program has set up, which no child has. So the load is not
    repeated, and a remedy has only to make the missing libraries load.
    """
    if os.path.isfile(load.tried):
        whole = plan
        with suppress(causes.Unusable):
            whole = planner.with_files(plan, context.host)
        if not whole.missing:
            return None
        names, dependent = [name for _, name in whole.missing], whole.missing[0][0].path
        cause = causes.MissingDependency(dependent, names[0], is_loaders_search=True)
        verdict = Verdict(plan.candidate, cause, plan=whole)
    else:
        names, asker = [load.name], None if load.is_by_python else load.by
        cause = causes.MissingDependency(asker, load.name, is_loaders_search=True)
        verdict = Verdict(Candidate(asker or load.name, "path" if asker else "system"), cause)
    opens = [plan.opens[0]._replace(name=os.fsencode(name)) for name in names]
    return find_remedies(verdict, plan._replace(opens=tuple(opens)), context)
