"""Tries an import in a child, and explains a failure from the record of its native loads."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec

from ..base.causes import (
    IMPORT_CHECK,
    MODULE_INIT,
    ChildDeath,
    ImportRaised,
    Interference,
    MissingDependency,
    StartupException,
    UnreplayableLibrary,
)
from ..base.modules import find_spec, lineage, top_package
from ..base.results import Candidate
from ..steps.protocol import decode
from . import native_calls
from .culprit import CulpritSearch
from .dependencies import LoaderChoice
from .gaps import Gaps
from .host import HostSnapshot
from .job import Check, Job, failed_check
from .mirror import Mirror
from .plan import Plan
from .probe import decide
from .record import ImportRecord, NativeLoad
from .replica import Outcome
from .verdict import Verdict


def check_name(name: str) -> None:
    """Raise TypeError or ValueError unless `name` is a module's absolute name."""
    if not isinstance(name, str):
        raise TypeError(f"the module's name must be a string, not {name!r}")
    if not all(name.split(".")) or not name.isprintable():
        raise ValueError(f"the module's name must be absolute, such as 'a.b', not {name!r}")


class ImportTrial:
    """The import of one module, as a plan with no files and a check that imports."""

    def __init__(self, name: str) -> None:
        self.name = name
        specs = _specs_along(name)
        self.is_found = bool(specs)
        module_files = [_file_of(spec) for spec in specs]
        innermost_file = next(filter(None, reversed(module_files)), name)
        self._plan = Plan(Candidate(innermost_file, "path"))
        self.step = "import", name.encode(), [os.fsencode(file or "") for file in module_files]
        self._check = Check(IMPORT_CHECK, self.step)

    def probe(self, mirror: Mirror, snapshot: HostSnapshot, timeout: float) -> Verdict:
        """Import the module in a mirror of the snapshot."""

        def interpret(verdict: Verdict, gaps: Gaps) -> Verdict:
            return self._interpret(verdict, snapshot, gaps)

        job = Job(mirror, snapshot, self._plan, [self._check], timeout, interpret=interpret)
        return decide(job, mirror.mode)

    def verdict_on(self, outcome: Outcome, snapshot: HostSnapshot) -> Verdict:
        """Judge the import step as it went in some other child, which had the snapshot."""
        verdict = Verdict(self._plan.candidate, answers=tuple(outcome.values))
        if outcome.failure:
            verdict = failed_check(outcome.failure, self._check, self._plan)
        verdict = verdict._replace(output=outcome.output, events=outcome.events)
        return self._interpret(verdict, snapshot, Gaps())

    def swallowed_failures(self, verdict: Verdict, snapshot: HostSnapshot) -> list[Verdict]:
        """Explain each load that was refused during the import, and never succeeded later."""
        record = ImportRecord.read(verdict.events)
        loaded = {os.path.basename(library.path) for library in record.libraries()}
        unmet = {load.call.name: load for load in record.refused}
        return [
            self._judge_load(Verdict(verdict.candidate), load, record, snapshot, Gaps())
            for name, load in unmet.items()
            if os.path.basename(name) not in loaded
        ]

    def find_culprit(self, verdict: Verdict, snapshot: HostSnapshot, timeout: float) -> Verdict:
        """Add to a failure the library that causes it, if there is one."""
        record = ImportRecord.read(verdict.events)
        load = _fatal_open(verdict, record)
        if load:  # the culprit may be a library that this very import has loaded
            before = _as_it_was(snapshot, record, load)
            verdict = native_calls.find_culprit(verdict, load.call, before, timeout)
            is_own_doing = load.call.importer == top_package(self.name)
            if is_own_doing and isinstance(verdict.cause, Interference):
                is_nested = verdict.culprit not in snapshot.loaded  # so no order of imports helps
                module = None if is_nested else verdict.cause.module
                verdict = verdict._replace(cause=verdict.cause._replace(module=module))
        search = CulpritSearch(snapshot, timeout, module=self.name)
        return search.run(verdict, self.probe, [self._check])

    def _interpret(self, verdict: Verdict, snapshot: HostSnapshot, gaps: Gaps) -> Verdict:
        record = ImportRecord.read(verdict.events)
        if isinstance(verdict.cause, ChildDeath) and record.active:
            return self._judge_load(verdict, record.active[-1], record, snapshot, gaps)
        match verdict.answers:
            case [[_, "raised", _, int(number)]] if number in record.loads:
                return self._judge_load(verdict, record.loads[number], record, snapshot, gaps)
            case [[_, "raised" | "absent" as outcome, bytes(text), _]]:
                return verdict._replace(cause=ImportRaised(decode(text), outcome == "absent"))
        return verdict

    def _judge_load(
        self,
        whole: Verdict,
        load: NativeLoad,
        record: ImportRecord,
        snapshot: HostSnapshot,
        gaps: Gaps,
    ) -> Verdict:
        """Turn the verdict on the whole import into one on the load that failed."""
        plan, before = native_calls.plan_for(load.call), _as_it_was(snapshot, record, load)
        verdict = Verdict(plan.candidate, refusal=load.refusal)
        if isinstance(whole.cause, ChildDeath):
            check = MODULE_INIT if load.added is not None else None
            verdict = Verdict(plan.candidate, whole.cause._replace(check=check))
        finder = LoaderChoice(tuple(record.dll_directories))
        verdict, plan = native_calls.diagnose(verdict, plan, before, finder)
        lacking = gaps.lacking_for(plan.candidate.path, plan.files)
        if lacking:  # then the child's result says nothing about the host
            verdict = Verdict(plan.candidate, UnreplayableLibrary(), lacking)
        if isinstance(verdict.cause, MissingDependency) and verdict.cause.dependent is None:
            # There is no such library, so the module's own file stands for it.
            cause = verdict.cause._replace(dependent=self._plan.candidate.path)
            verdict = Verdict(self._plan.candidate, cause)
        return verdict._replace(answers=whole.answers, output=whole.output, events=whole.events)


def _fatal_open(verdict: Verdict, record: ImportRecord) -> NativeLoad | None:
    """Return the load in whose constructors the import crashed."""
    if isinstance(verdict.cause, StartupException):
        return record.refused[-1]
    if isinstance(verdict.cause, ChildDeath) and verdict.cause.check is None:
        return record.active[-1]
    return None


def _as_it_was(snapshot: HostSnapshot, record: ImportRecord, load: NativeLoad) -> HostSnapshot:
    """Return the child's libraries as they were when a load began."""
    added = [each for each in record.libraries(load) if not snapshot.library_at(each.path)]
    return HostSnapshot([*snapshot.loaded, *added])


def _file_of(spec: ModuleSpec) -> str | None:
    return os.path.abspath(spec.origin) if spec.origin and spec.has_location else None


def _specs_along(name: str) -> list[ModuleSpec]:
    """List the specs of a module's parents and of the module, as far as no import is needed."""
    specs: list[ModuleSpec] = []
    for dotted in lineage(name):
        try:
            folders = list(specs[-1].submodule_search_locations or ()) if specs else None
            spec = getattr(sys.modules.get(dotted), "__spec__", None) or find_spec(dotted, folders)
        except (ImportError, KeyError, AttributeError):  # some finders need the parent imported
            break
        if spec is None:
            break
        specs.append(spec)
    return specs
