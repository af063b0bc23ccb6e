"""A fresh process that imports one module after another. `check` and `doctor` examine it."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from ..base import files, paths
from ..base.causes import ChildDeath
from ..base.problems import Problem, either
from ..engine.children.fresh import FreshProcess
from ..engine.children.mirror import MIN_EXIT_SECONDS, Mirror
from ..engine.diagnosis.diagnose import diagnose, find_remedies
from ..engine.diagnosis.import_errors import with_native_cause
from ..engine.host import Host, note_importer, with_importers
from ..engine.planning.plan import Plan
from ..engine.trial import outcomes
from ..engine.trial.opinions import Context
from ..engine.verdict import Verdict
from ..parent import Outcome, Waiting, never
from ..steps import Step
from ..steps.importing import folders_in, loads_in
from ..steps.listing import DescribeLibraries, Listing
from ..steps.opening import Open
from ..system import CONFINED, native

_MARK_VARIABLE = "_SAFELOAD_STARTED_BY"


class ImportSeries:
    """A fresh process, whose plans are the imports that have passed.

    After a failure a new process takes its place, and repeats those imports. The `with` block ends
    the process.
    """

    def __init__(
        self, timeout: float, leftovers: Leftovers, is_cancelled: Callable[[], bool] = never
    ) -> None:
        self.timeout = timeout
        self.imported: list[str] = []
        self.importers: dict[files.Identity, str] = {}  # the import that loaded each library
        self.dll_directories: tuple[str, ...] = ()
        self._waiting = Waiting(is_cancelled)
        self._process = FreshProcess(leftovers.variables, self._waiting, leftovers.note_descendants)
        self._plans: list[Plan] = []
        self._snapshot = Host.of()

    def __enter__(self) -> ImportSeries:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.close()

    def host(self) -> Host:
        """Describe the process as it is after the imports that have passed."""
        return Host.fresh(lambda: self.snapshot().loaded).after(*self._plans)

    def try_plan(self, plan: Plan, host: Host | None = None) -> Verdict:
        """Try a plan after the imports that have passed. `host` saves listing the libraries."""
        outcome = self._run(plan.steps)
        verdict = outcomes.verdict_on(outcome, plan, host or self.host())
        is_plain_refusal = isinstance(outcome.failed_step, Open) and not verdict.is_crash
        if not (verdict.passed or is_plain_refusal):
            self._process.close()  # half an import may have left libraries and modules behind
        return verdict

    def _run(self, steps: Sequence[Step]) -> Outcome:
        earlier = [step for plan in self._plans for step in plan.steps]
        return self._process.run(earlier, steps, self.timeout)

    def _context(self, host: Host) -> Context:
        return Context(host, Mirror(CONFINED, self._waiting), self.timeout)

    def try_import(self, name: str) -> Verdict:
        """Import a module. If it passes, it stays."""
        plan = import_plan(name)
        verdict = self._try_and_keep(plan)
        if verdict.passed:
            self.imported.append(name)
            self.dll_directories += folders_in(verdict.trial.events)
            for load in loads_in(verdict.trial.events).values():
                note_importer(self.importers, load.added_paths, load.call.importer or name)
        return verdict

    def try_open(self, plan: Plan) -> Verdict:
        """Try a plan from `open_plan`. If it passes, the file stays."""
        verdict = self._try_and_keep(plan)
        note_importer(self.importers, verdict.trial.added, plan.module or "")
        return verdict

    def _try_and_keep(self, plan: Plan) -> Verdict:
        verdict = self.try_plan(plan)
        if verdict.passed:
            self._plans.append(plan)
        return verdict

    def open_plan(self, path: str, importer: str | None = None) -> Plan:
        """Return the plan that opens a file as an import would, but runs no init function."""
        flags = native.flags_for("import", path, None)
        call = Open(os.fsencode(paths.long(path)), flags, importer=importer)
        return Plan.for_call(call, self.dll_directories)

    def diagnose(self, verdict: Verdict, plan: Plan) -> Verdict:
        """Find a failed plan's remedies, and its culprit among the earlier plans' libraries."""
        return diagnose(verdict, plan, self._context(self.snapshot()))

    def with_native_cause(self, verdict: Verdict, name: str) -> Verdict:
        """Trace the exception of a failed import back to native code, if that has caused it."""
        return with_native_cause(verdict, import_plan(name), self.host())

    def find_remedies(self, verdict: Verdict) -> Verdict:
        """Try the remedies for a load that has failed."""
        if verdict.plan is None:
            return verdict
        return find_remedies(verdict, verdict.plan, self._context(self.snapshot()))

    def refused_loads(self, verdict: Verdict, name: str) -> list[Verdict]:
        """Judge each load that was refused during an import, unless that file loaded later."""
        return outcomes.refused_loads(verdict, import_plan(name), self.host())

    def snapshot(self) -> Host:
        """Return the process as it is, or as it last was if a thread has crashed it since."""
        outcome = self._run([DescribeLibraries()])
        if outcome.failure is None:
            listing = outcome.replies[-1][1]
            assert isinstance(listing, Listing)
            loaded, imports = listing.libraries(), listing.modules_by_library()
            self._snapshot = Host.of(with_importers(loaded, self.importers), imports)
        return self._snapshot

    def exit(self) -> ChildDeath | None:
        """Have the process exit normally. Return how that went wrong, if it did."""
        self._run([])  # in case it was replaced
        return self._process.exit(max(self.timeout, MIN_EXIT_SECONDS))


def import_plan(name: str) -> Plan:
    """Return the plan that imports a module in a fresh process."""
    return Plan.for_import(name, is_fresh=True)


def exit_hazard(module: str, death: ChildDeath, library_paths: Sequence[str]) -> Problem:
    """Describe an import after which a normal exit fails."""
    headline = f"import {module} has the hazard fails-at-exit"
    fact = f"After it, the process {death.ending} in a normal exit"
    fixes = either(f"use another build of {module}", "end the program with os._exit")
    return Problem("hazard", "warning", tuple(library_paths), headline, (fact,), fixes)


class Leftovers:
    """At the end of its `with` block, kills what imports have started outside their process group.

    A daemon that has forked twice is nobody's descendant, but it still has the child's variables.
    """

    def __init__(self) -> None:
        self.variables = {_MARK_VARIABLE: uuid.uuid4().hex}  # for each child to start with
        self._descendants: set[psutil.Process] = set()

    def __enter__(self) -> Leftovers:
        return self

    def __exit__(self, *_: object) -> None:
        for process in {*self._descendants, *filter(self._has_mark, psutil.process_iter())}:
            with suppress(psutil.Error):  # psutil makes sure that the id has not been reused
                process.kill()

    def note_descendants(self, pid: int) -> None:
        """Remember what a child has started. Call this before the child ends."""
        with suppress(psutil.Error):
            self._descendants.update(psutil.Process(pid).children(recursive=True))

    def _has_mark(self, process: psutil.Process) -> bool:
        with suppress(psutil.Error, OSError):
            return process.environ().get(_MARK_VARIABLE) == self.variables[_MARK_VARIABLE]
        return False
