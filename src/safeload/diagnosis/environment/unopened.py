"""Opens a package's remaining native files, in the process that has imported the package."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

from ..._util import paths
from ...causes import ChildDeath, StepError, Unusable
from ...hooks import Call
from ...installed.package import NativeFile
from ...planning.dependencies import DependencyFinder, LoaderChoice
from ...planning.plan import make_plan
from ...probing import native_calls, traces
from ...probing.replica import Outcome
from ...probing.verdict import Verdict
from ...results import Candidate
from ...system import loader, native
from ..series import ImportSeries

_FOR_LINKING_ONLY = ("stubs", "sysroot")  # the folders of files that nothing ever loads


class UnopenedFiles:
    """All the files share one process. A file that kills it is tried again in another."""

    def __init__(self, series: ImportSeries, files: Sequence[NativeFile]) -> None:
        self.hazards: dict[NativeFile, list[str]] = {}
        self._series = series
        self._files = list(filter(_is_loadable_here, files))
        self._has_opened_any = False

    def failures(self) -> Iterator[tuple[NativeFile, Verdict]]:
        """Open the files, and yield those that fail."""
        failed = self._open_each(self._files)
        refused = [file for file in failed if isinstance(failed[file].failure, StepError)]
        # A file may need a sibling that came later, or a dependency that its user would preload.
        for path in self._preloads_for(refused):
            self._open(path)
        while refused:
            still_failing = self._open_each(refused)
            failed = {file: failed[file] for file in failed if file not in refused} | still_failing
            if len(still_failing) == len(refused):
                break
            refused = [
                file for file in still_failing if isinstance(failed[file].failure, StepError)
            ]

        if not failed:
            return
        snapshot = self._series.snapshot()
        finder = LoaderChoice(tuple(self._series.dll_directories))
        for file, outcome in failed.items():
            plan, failure = native_calls.plan_for(_call(file.path)), outcome.failure
            refusal = failure if isinstance(failure, StepError) else None
            verdict = Verdict(plan.candidate, failure, output=outcome.output, refusal=refusal)
            yield file, native_calls.diagnose(verdict, plan, snapshot, finder)[0]

    def _open_each(self, files: Sequence[NativeFile]) -> dict[NativeFile, Outcome]:
        failed = {}
        for file in files:
            was_alone = not self._has_opened_any
            outcome = self._open(file.path)
            death = outcome.failure
            if isinstance(death, ChildDeath) and death.status != "timeout" and not was_alone:
                outcome = self._open(file.path)  # another of these files may have caused that
            if outcome.failure:
                failed[file] = outcome
            for value in outcome.values:
                hazards = traces.hazards_among(traces.effects_of(("open_as",), value))
                if hazards:
                    self.hazards[file] = list(hazards)
        return failed

    def _open(self, path: str) -> Outcome:
        outcome = self._series.run(("open_as", *_call(path).arguments))
        self._has_opened_any = not isinstance(outcome.failure, ChildDeath)
        return outcome

    def _preloads_for(self, refused: Sequence[NativeFile]) -> list[str]:
        """List what `safeload.load` would preload. An import would do no such thing."""
        libraries = [file for file in refused if not file.is_extension]
        if not libraries:
            return []
        snapshot, preloads = self._series.snapshot(), []
        for file in libraries:
            with suppress(Unusable):
                plan = make_plan(
                    Candidate(file.path, "path"),
                    False,
                    snapshot,
                    DependencyFinder(in_any_package=True),
                )
                preloads += [call.path for call in plan.opens[:-1]]
        return list(dict.fromkeys(preloads))


def _call(path: str) -> Call:
    return Call(paths.long(path), native.flags_for("import", path, None))


def _is_loadable_here(file: NativeFile) -> bool:
    if file.is_for_another_python or any(
        each in file.relative.split("/") for each in _FOR_LINKING_ONLY
    ):
        return False
    binary = loader.try_read(file.path)
    return binary.is_library if binary else file.is_extension
