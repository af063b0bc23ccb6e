"""A fresh process that imports one module after another. `check` and `doctor` examine it."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress

import psutil

from .. import already_loaded
from ..already_loaded import LoadedLibrary, importers
from ..base import files
from ..base.causes import ChildDeath
from ..base.errors import ChildDiedError
from ..base.results import Conflict
from ..engine import outcomes
from ..engine.diagnose import diagnose
from ..engine.host import Host, Imports, note_importer, with_importers
from ..engine.mirror import Mirror
from ..engine.plan import Plan
from ..engine.trial import MAX_EXIT_SECONDS, Context, try_plan
from ..engine.verdict import Verdict
from ..parent import never
from ..steps import calling
from ..steps.importing import folders_in, loads_in
from ..system import FREE
from .isolated import result_of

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
        plan = Plan.for_import(name)
        verdict = try_plan(plan, self.context())
        if verdict.passed:
            self._plans.append(plan)
            self.imported.append(name)
            self.dll_directories += folders_in(verdict.events)
            for load in loads_in(verdict.events).values():
                note_importer(self.importers, load.added_paths, load.importer or name)
        return verdict

    def diagnose(self, verdict: Verdict, name: str) -> Verdict:
        """Find the culprit of a failed import among the libraries of the earlier ones."""
        context = self.context()._replace(host=self.snapshot())
        return diagnose(verdict, Plan.for_import(name), context)

    def swallowed_failures(self, verdict: Verdict, name: str) -> list[Verdict]:
        """Judge each load that was refused during an import, and that never succeeded later."""
        return outcomes.swallowed_failures(verdict, Plan.for_import(name), self.context().host)

    def snapshot(self) -> Host:
        """Return the process as it is, or as it last was if a thread has crashed it since."""
        call = calling.Call(calling.pickled(_describe_process, "listing"))
        outcome = self._mirror.run(self.context().host, [call], self.timeout, FREE)
        assert outcome is not None
        with suppress(ChildDiedError):
            loaded, imports = result_of(outcome, "listing")
            self._snapshot = Host.of(with_importers(loaded, self.importers), imports)
        return self._snapshot

    def exit(self) -> ChildDeath | None:
        """Have the process exit normally. Return how that went wrong, if it did."""
        self._mirror.run(self.context().host, [], self.timeout, FREE)  # in case it was replaced
        return self._mirror.exit_child(MAX_EXIT_SECONDS, runs_all_destructors=True)


def exit_hazard(module: str, death: ChildDeath, library_paths: Sequence[str]) -> Conflict:
    """Describe an import after which a normal exit fails."""
    message = f"fails-at-exit: after import {module}, the process {death.ending} in a normal exit"
    remedy = f"use another build of {module}, or end the program with os._exit"
    return Conflict("hazard", "warning", tuple(library_paths), message, remedy)


def _describe_process() -> tuple[list[LoadedLibrary], Imports]:
    loaded = already_loaded.libraries()
    return loaded, importers.modules_by_library(loaded)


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
