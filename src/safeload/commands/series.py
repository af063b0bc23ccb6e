"""A fresh process that imports one module after another, and is replaced after a failure."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import psutil

from .. import already_loaded
from ..already_loaded import LoadedLibrary, importers
from ..base.causes import ChildDeath
from ..base.errors import ChildDiedError
from ..base.results import Conflict
from ..engine import traces
from ..engine.exits import MAX_EXIT_SECONDS
from ..engine.host import HostSnapshot, Imports
from ..engine.import_trial import ImportTrial
from ..engine.record import ImportRecord
from ..engine.replica import Outcome
from ..engine.verdict import Verdict
from ..parent import Step
from .isolated import FreshProcess


class ImportSeries(ExitStack):
    """The process always has just the imports that have passed. The `with` block ends it."""

    def __init__(self, timeout: float, leftovers: Leftovers) -> None:
        super().__init__()
        self.timeout = timeout
        self.imported: list[str] = []
        self.importers: dict[str, str] = {}  # the import that loaded each library, by its path
        self.dll_directories: list[str] = []
        self._leftovers = leftovers
        self._process: FreshProcess | None = None
        self._snapshot = HostSnapshot([])

    def try_import(self, trial: ImportTrial) -> Verdict:
        """Import a module after those that have passed."""
        outcome = self.run(trial.step)
        if [traces.outcome_of_import(value) for value in outcome.values] != ["imported"]:
            self.restart()  # half an import may have left libraries and modules behind
            return trial.verdict_on(outcome, self.snapshot() if self.imported else HostSnapshot([]))
        self.imported.append(trial.name)
        record = ImportRecord.read(outcome.events)
        self.importers |= {each.path: each.importer or trial.name for each in record.libraries()}
        self.dll_directories += record.dll_directories
        return trial.verdict_on(outcome, HostSnapshot([]))

    def run(self, step: Step) -> Outcome:
        """Run a step. If the process dies of it, the next step gets another."""
        outcome = self._running().run(step, self.timeout)
        if isinstance(outcome.failure, ChildDeath):
            self.restart()
        return outcome

    def snapshot(self) -> HostSnapshot:
        """Return the process as it is, or as it last was if a thread has crashed it since."""
        with suppress(ChildDiedError):
            loaded, imports = self._running().call(_describe_process, "listing", self.timeout)
            loaded = [each._replace(importer=self.importers.get(each.path)) for each in loaded]
            self._snapshot = HostSnapshot(loaded, imports=imports)
        return self._snapshot

    def exit(self) -> ChildDeath | None:
        """Have the process exit normally. Return how that went wrong, if it did."""
        process = self._running()
        self._leftovers.note_descendants(process.pid)
        try:
            return process.exit(MAX_EXIT_SECONDS)
        finally:
            self.restart()

    def restart(self) -> None:
        """End the process. Another is started when one is next needed."""
        self.close()
        self._process = None

    def _running(self) -> FreshProcess:
        if self._process is None:
            process = self.enter_context(FreshProcess(variables=self._leftovers.variables))
            self.callback(self._leftovers.note_descendants, process.pid)
            self._process = process
            for name in self.imported:
                process.run(ImportTrial(name).step, self.timeout)
        return self._process


def exit_hazard(module: str, death: ChildDeath, paths: Sequence[str]) -> Conflict:
    """Describe an import after which a normal exit fails."""
    message = f"fails-at-exit: after import {module}, the process {death.fate} in a normal exit"
    remedy = f"use another build of {module}, or end the program with os._exit"
    return Conflict("hazard", "warning", tuple(paths), message, remedy)


def _describe_process() -> tuple[list[LoadedLibrary], Imports]:
    loaded = already_loaded.libraries()
    return loaded, importers.modules_by_library(loaded)


# Ends the processes that imports have started, and that have left their child's process group.


_MARK_VARIABLE = "_SAFELOAD_STARTED_BY"


class Leftovers:
    """Tracks such processes until its `with` block ends.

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
