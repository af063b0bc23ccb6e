"""Tries an import in a mirrored child before the host does it."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from .._util.modules import find_spec
from .._util.shortages import os_errors_as_unavailable
from .._util.text import printable
from ..already_loaded import LoadedLibrary
from ..causes import (
    IMPORT_CHECK,
    Cause,
    ChildDeath,
    Interference,
    LoaderRefusal,
    MissingDependency,
    UndefinedSymbol,
)
from ..errors import ProbeUnavailableError, UnsafeImportError
from ..explain import attempts_for
from ..explain.errors import trail
from ..loading.log import CallLog
from ..parent import StepFailure
from ..planning.plan import Plan
from ..planning.snapshot import HostSnapshot
from ..probing.culprit import CulpritSearch
from ..probing.mirror import Mirror
from ..probing.probe import Check, probe
from ..probing.verdict import Verdict
from ..results import Candidate
from ..system import refusals


def guarded_import(name: str, timeout: float) -> ModuleType:
    """Import a module, unless that fails in a child in a way that would harm the host."""
    check_name(name)
    if name not in sys.modules:
        with os_errors_as_unavailable():
            _raise_if_unsafe(name, timeout)
    return importlib.import_module(name)


def check_name(name: str) -> None:
    """Raise TypeError or ValueError unless `name` is a module's absolute name."""
    if not isinstance(name, str):
        raise TypeError(f"the module's name must be a string, not {name!r}")
    if not all(name.split(".")) or not name.isprintable():
        raise ValueError(f"the module's name must be absolute, such as 'a.b', not {name!r}")


def _raise_if_unsafe(name: str, timeout: float) -> None:
    log = CallLog()
    with log.if_no_verdict([name]):
        verdict = _judge(name, timeout)
    log.verdicts(name, [verdict], is_loaded=False)
    if not verdict.passed:
        text = f"cannot import {name} safely\n{trail([verdict])}"
        raise UnsafeImportError(text, attempts_for([verdict]), name)


def _judge(name: str, timeout: float) -> Verdict:
    trial, snapshot = ImportTrial(name), HostSnapshot.take()
    with Mirror() as mirror:
        verdict = trial.probe(mirror, snapshot, timeout)
    no_verdict = f"no verdict on importing {name}"

    if verdict.cause is None:
        (child_found_it,) = verdict.answers
        if trial.is_found and not child_found_it:
            reason = "only this process can find it, and it has no file"
            raise ProbeUnavailableError(f"{no_verdict}: {reason}")
        return verdict
    if verdict.is_unproven:
        raise ProbeUnavailableError(f"{no_verdict}\n{trail([verdict])}")

    cause = verdict.cause
    verdict = trial.find_culprit(verdict, snapshot, timeout)
    for library in mirror.unreplayed:
        if verdict.culprit is None and _involves(cause, library):
            reason = f"it needs {printable(library.path)}, which a child cannot load"
            raise ProbeUnavailableError(f"{no_verdict}: {reason}")
    return verdict


def _involves(cause: Cause, library: LoadedLibrary) -> bool:
    """Say whether the system loader's refusal names a library."""
    match cause:
        case MissingDependency():
            named = [cause.dependent, cause.name]
        case UndefinedSymbol():  # a symbol's version is often its library's soname
            named = [cause.dependent, cause.provider or "", cause.version or ""]
        case LoaderRefusal():
            named = [cause.text]
        case _:
            named = []
    return any(library.key in words for words in named)


class ImportTrial:
    """The import of one module, as a plan with no files and a check that imports."""

    def __init__(self, name: str) -> None:
        self._name = name
        specs = _specs_along(name)
        self.is_found = bool(specs)
        module_files = [_file_of(spec) for spec in specs]
        innermost_file = next(filter(None, reversed(module_files)), name)
        top_file = module_files[0] if module_files else None
        self._plan = Plan(Candidate(innermost_file, "path"))
        step = "import", name.encode(), os.fsencode(top_file) if top_file else None
        self._check = Check(IMPORT_CHECK, step, opens_libraries=True)

    def probe(self, mirror: Mirror, snapshot: HostSnapshot, timeout: float) -> Verdict:
        """Import the module in a mirror of the snapshot."""
        return probe(mirror, snapshot, self._plan, [self._check], timeout)

    def verdict_on(self, failure: StepFailure, output: str) -> Verdict:
        """Judge a failure that this import met in some other child."""
        candidate = self._plan.candidate
        if isinstance(failure, ChildDeath):
            return Verdict(candidate, failure._replace(check=IMPORT_CHECK), output=output)
        cause = refusals.interpret(failure, candidate.path, (), ())
        return Verdict(candidate, cause, output=output)

    def find_culprit(self, verdict: Verdict, snapshot: HostSnapshot, timeout: float) -> Verdict:
        """Add to a failure the library of the snapshot that causes it, if there is one."""
        verdict = CulpritSearch(snapshot, timeout).run(verdict, self.probe, [self._check])
        if isinstance(verdict.cause, Interference):
            return verdict._replace(cause=verdict.cause._replace(module=self._name))
        return verdict


def _file_of(spec: ModuleSpec) -> str | None:
    return os.path.abspath(spec.origin) if spec.origin and spec.has_location else None


def _specs_along(name: str) -> list[ModuleSpec]:
    """List the specs of a module's parents and of the module, as far as no import is needed."""
    parts = name.split(".")
    specs: list[ModuleSpec] = []
    for count in range(1, len(parts) + 1):
        dotted = ".".join(parts[:count])
        try:
            folders = list(specs[-1].submodule_search_locations or ()) if specs else None
            spec = getattr(sys.modules.get(dotted), "__spec__", None) or find_spec(dotted, folders)
        except (ImportError, KeyError, AttributeError):  # some finders need the parent imported
            break
        if spec is None:
            break
        specs.append(spec)
    return specs
