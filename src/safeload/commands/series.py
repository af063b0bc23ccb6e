"""A fresh process that imports one module after another. `check` and `doctor` examine it."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from ..base import files, paths
from ..base.causes import ChildDeath
from ..base.results import Conflict
from ..engine import outcomes
from ..engine.diagnose import diagnose, find_remedies
from ..engine.exits import MAX_EXIT_SECONDS
from ..engine.host import Host, note_importer, with_importers
from ..engine.import_errors import with_native_cause
from ..engine.mirror import Mirror
from ..engine.plan import Plan
from ..engine.trial import Context, try_plan
from ..engine.verdict import Verdict
from ..parent import never
from ..steps.importing import folders_in, loads_in
from ..steps.listing import Listing, ListLibraries
from ..steps.opening import Open
from ..system import FREE, native

_MARK_VARIABLE = "_SAFELOAD_STARTED_BY"


class ImportSeries:
    """A mirror of an empty host, whose plans are the imports that have passed.

    After a failure the mirror replaces the process, and repeats those imports. The `with` block
    ends the process.
    """

    def __init__(
        self, timeout: float, leftovers: Leftovers, is_cancelled: Callable[[], bool] = never
    ) -> None:
        self.timeout = timeout
        self.imported: list[str] = []
        self.importers: dict[files.Identity, str] = {}  # the import that loaded each library
        self.dll_directories: tuple[str, ...] = ()
        self._variables = leftovers.variables
        self._mirror = Mirror(FREE, is_cancelled)
        self._mirror.before_kill = leftovers.note_descendants
        self._plans: list[Plan] = []
        self._snapshot = Host.of()

    def __enter__(self) -> ImportSeries:
        return self

    def __exit__(self, *_: object) -> None:
        self._mirror.end_child()

    def context(self) -> Context:
        """Return the context in which a plan is tried after the imports that have passed."""
        host = Host.fresh(self._variables, lambda: self.snapshot().loaded)
        return Context(host.after(*self._plans), self._mirror, self.timeout)

    def try_import(self, name: str) -> Verdict:
        """Import a module. If it passes, it stays."""
        plan = import_plan(name)
        verdict = self._try_and_keep(plan)
        if verdict.passed:
            self.imported.append(name)
            self.dll_directories += folders_in(verdict.events)
            for load in loads_in(verdict.events).values():
                note_importer(self.importers, load.added_paths, load.importer or name)
        return verdict

    def try_open(self, plan: Plan) -> Verdict:
        """Try a plan from `open_plan`. If it passes, the file stays."""
        verdict = self._try_and_keep(plan)
        note_importer(self.importers, verdict.added, plan.module or "")
        return verdict

    def _try_and_keep(self, plan: Plan) -> Verdict:
        verdict = try_plan(plan, self.context())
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
        return diagnose(verdict, plan, self.context()._replace(host=self.snapshot()))

    def with_native_cause(self, verdict: Verdict, name: str) -> Verdict:
        """Trace the exception of a failed import back to native code, if that has caused it."""
        return with_native_cause(verdict, import_plan(name), self.context().host)

    def find_remedies(self, verdict: Verdict, host: Host | None = None) -> Verdict:
        """Try the remedies for a load that has failed now, or at an earlier `snapshot`."""
        if verdict.plan is None:
            return verdict
        context = self.context()._replace(host=host or self.snapshot())
        return find_remedies(verdict, verdict.plan, context)

    def refused_loads(self, verdict: Verdict, name: str) -> list[Verdict]:
        """Judge each load that was refused during an import, unless that file loaded later."""
        return outcomes.refused_loads(verdict, import_plan(name), self.context().host)

    def snapshot(self) -> Host:
        """Return the process as it is, or as it last was if a thread has crashed it since."""
        outcome = self._mirror.run(self.context().host, [ListLibraries()], self.timeout, FREE)
        assert outcome is not None
        if outcome.failure is None:
            listing = outcome.replies[-1][1]
            assert isinstance(listing, Listing)
            loaded, imports = listing.parse()
            self._snapshot = Host.of(with_importers(loaded, self.importers), imports)
        return self._snapshot

    def exit(self) -> ChildDeath | None:
        """Have the process exit normally. Return how that went wrong, if it did."""
        self._mirror.run(self.context().host, [], self.timeout, FREE)  # in case it was replaced
        return self._mirror.exit_child(MAX_EXIT_SECONDS, runs_all_destructors=True)


def import_plan(name: str) -> Plan:
    """Return the plan that imports a module in a fresh process."""
    return Plan.for_import(name, is_fresh=True)


def exit_hazard(module: str, death: ChildDeath, library_paths: Sequence[str]) -> Conflict:
    """Describe an import after which a normal exit fails."""
    message = f"fails-at-exit: after import {module}, the process {death.ending} in a normal exit"
    remedy = f"use another build of {module}, or end the program with os._exit"
    return Conflict("hazard", "warning", tuple(library_paths), message, remedy)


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
