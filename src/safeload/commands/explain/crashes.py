"""Says what the stack of a crash or a hang shows, with no help from a child."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence

from ...advice import packages
from ...advice.messages import FOR_THIS_PROCESSOR
from ...advice.remedies import as_fix
from ...base.problems import Problem, either
from ...catalog import owners, requirements
from ...system import loader
from ..conflicts import separately
from .changes import SPAWN
from .evidence import Crash, Load, Python

_OPENMP_RUNTIMES = ("gomp", "omp", "iomp5")


def problem_from_stack(crash: Crash, python: Python) -> Problem | None:
    """Say what the stack alone shows. A hang in Python code is no problem of native code."""
    library, package = crash.library, crash.package
    if library is None and crash.is_stuck:
        return None
    problem = Problem(
        "hang" if crash.is_stuck else "crash",
        "error",
        (library,) if library else (),
        f"process {crash.pid} {crash.ending}" + (f" in {library}" if library else ""),
        packages=(package.name,) if package else (),
    )
    owner = owners.installer_of(library) if library else None
    if library and crash.is_stuck and crash.pid != python.pid and _has_threads(library, python):
        fact = f"The process is a fork, which lacks the threads of {os.path.basename(library)}"
        return problem._replace(facts=(fact,), fixes=(as_fix(SPAWN),))
    if library and owner and owner.file.is_as_recorded() is False:
        return problem._replace(fixes=packages.replace_file(library, is_defect_seen=True))
    if crash.signal == signal.SIGILL:
        return problem._replace(fixes=FOR_THIS_PROCESSOR)
    return _with_foreign_plug_in(problem, crash, python.loads(crash.pid))


def _has_threads(library: str, python: Python) -> bool:
    name = loader.parse_name(os.path.basename(library))
    is_openmp = name is not None and name.stems[-1] in _OPENMP_RUNTIMES
    return is_openmp or library in python.libraries_with_threads


def _with_foreign_plug_in(problem: Problem, crash: Crash, loads: Sequence[Load]) -> Problem:
    """Blame another package's plug-in, if the package that crashes has just opened one."""
    last = next((load for load in reversed(loads) if load.is_direct), None)
    host = crash.package
    if host is None or last is None or last.is_by_python or crash.running_load:
        return problem
    asker, supplier = packages.package_of(last.by), packages.package_of(last.tried)
    if not (asker and supplier and asker.key == host.key != supplier.key):
        return problem
    required = [need.provider for need in requirements.needs_of_file(last.by)]
    if any(each and each.key == supplier.key for each in required) or supplier.kind == "conda":
        return problem
    return problem._replace(
        paths=(last.tried, *problem.paths),
        facts=(
            *problem.facts,
            f"{host} had just opened a plug-in of {supplier}: {last.tried}",
        ),
        fixes=either(
            f"use a build of {supplier.name} without that plug-in", *separately(host, supplier)[:1]
        ),
        packages=(supplier.name, host.name),
    )
