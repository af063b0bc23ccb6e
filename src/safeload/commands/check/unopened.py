"""Opens a package's native files that no import has opened, in the process that has the package."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress

from ...base.causes import ChildDeath, ImportRaised, Unusable
from ...base.results import Candidate
from ...catalog.packages import RecordedFile
from ...engine.host import Host
from ...engine.planning.dependencies import DependencyFinder
from ...engine.planning.planner import make_plan
from ...engine.verdict import Verdict
from ...system import headers
from ..series import ImportSeries

_FOR_LINKING_ONLY = {"stubs", "sysroot"}  # the folders of files that nothing ever loads


class UnopenedFiles:
    """Opens files one after another. A crash costs only that file's verdict, and a new process."""

    def __init__(self, series: ImportSeries) -> None:
        self.extensions: list[RecordedFile] = []  # those that all open in one process, in order
        self._series = series
        self._has_rivals = False  # whether a file has crashed only after another of the package
        self._has_opened_any = False  # in the present process

    def open_all(self, files: Iterable[RecordedFile]) -> dict[RecordedFile, Verdict]:
        """Open each file, and return its verdict.

        Extension modules go first, because an import opens them with no other help.
        A file may need a sibling that comes later, so the refused files are retried until a round
        fixes none. A package that is not imported only supplies libraries, whose user would load
        their dependencies first. So those dependencies are opened before the retry.
        """
        unopened = list(filter(_is_loadable_here, files))
        verdicts = self._open_each([file for file in unopened if file.is_extension])
        if not self._has_rivals:
            self.extensions = [file for file in verdicts if verdicts[file].passed]
        verdicts |= self._open_each([file for file in unopened if not file.is_extension])
        while refused := [file for file in verdicts if verdicts[file].trial.refusal]:
            if not self._series.imported:
                self._preload_for([file for file in refused if not file.is_extension])
            verdicts |= self._open_each(refused)
            if not any(verdicts[file].passed for file in refused):
                break
        # The first finding leads a merged problem, and a crash says more than a refusal.
        return dict(sorted(verdicts.items(), key=lambda item: item[1].trial.refusal is not None))

    def _preload_for(self, libraries: Sequence[RecordedFile]) -> None:
        """Open the dependencies that `safeload.load` would preload."""
        host, finder = self._series.host(), DependencyFinder(in_any_package=True)
        for file in libraries:
            with suppress(Unusable):
                for call in make_plan(Candidate(file.path, "path"), False, host, finder).opens[:-1]:
                    self._open(call.path, host)

    def _open_each(self, unopened: Sequence[RecordedFile]) -> dict[RecordedFile, Verdict]:
        verdicts, host = {}, self._series.host()
        for file in unopened:
            was_alone = not self._has_opened_any
            verdict = self._open(file.path, host)
            death = verdict.cause
            if isinstance(death, ChildDeath) and death.status != "timeout" and not was_alone:
                # An earlier file may have caused the crash. Retry in the new child, which has none.
                verdicts[file] = verdict  # which stands if the new process gives none
                verdict = self._open(file.path, host)
                self._has_rivals |= verdict.passed
            if isinstance(verdict.cause, ImportRaised):
                break  # a new process cannot import the package, so no file can be judged there
            verdicts[file] = verdict
        return verdicts

    def _open(self, path: str, host: Host) -> Verdict:
        verdict = self._series.try_plan(self._series.open_plan(path), host)
        self._has_opened_any = not verdict.is_crash
        return verdict


def _is_loadable_here(file: RecordedFile) -> bool:
    if file.is_for_another_python or not _FOR_LINKING_ONLY.isdisjoint(file.relative.split("/")):
        return False
    binary = headers.try_read(file.path)
    return binary.is_library if binary else file.is_extension
