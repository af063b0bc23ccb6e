"""`--try-fixes`: runs a command that has failed again, with one change at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import psutil

from ...advice.remedies import with_proof
from ...base.problems import Fix
from ...base.text import plural
from ...engine.verdict import Remedy
from . import start
from .changes import Change

MAX_CHANGES = 12
TIMED_OUT, _CANNOT_RUN = 124, 126
_SECONDS_TO_END = 1
_TRIAL_VARIABLE = "_SAFELOAD_TRIAL"  # see `_safeload_explain`
_NO_CHANGE = "no change"


@dataclass(frozen=True)
class Trial:
    """An item of the report's "trials"."""

    change: str
    status: int
    succeeded: bool


@dataclass
class Trials:
    """The trials of one command. `show_progress` hears of each as it starts."""

    command: Sequence[str]
    timeout: float
    show_progress: Callable[[str], None]
    done: list[Trial] = field(default_factory=list)
    _usual_uncaught: int = 0  # the Pythons that end in an exception, other than the failure itself

    def find_fix(self, changes: Sequence[Change]) -> tuple[str, Fix | None]:
        """Return the outcome in words, and the first change with which the command succeeds.

        The command must fail unchanged, both before and after it succeeds twice with the change.
        Otherwise an earlier run may have cured it, as by finishing a download.
        """
        if self._succeeds(Remedy(), _NO_CHANGE, "running the command again, unchanged"):
            return "the failure does not repeat in a run with no input, so no fix is tried", None
        changes = changes[:MAX_CHANGES]
        for number, change in enumerate(changes, 1):
            words = " ".join(change.fix.punctuated_lines)
            progress = f"trial {number} of {len(changes)}: {words}"
            if not self._succeeds(change.remedy, words, progress, times=2):
                continue
            if self._succeeds(Remedy(), _NO_CHANGE, "running it unchanged once more"):
                return "the command now succeeds unchanged too, so no fix is proved", None
            proved = with_proof(change.fix, "the program then succeeded")
            return "one change cures the failure", proved
        if not changes:
            return "the failure repeats, and the evidence suggests no change to try", None
        return f"the failure repeats, and {plural(len(changes), 'change')} did not cure it", None

    def _succeeds(self, remedy: Remedy, words: str, progress: str, times: int = 1) -> bool:
        self.show_progress(progress)
        for _ in range(times):
            trial = self._run(remedy, words)
            if not trial.succeeded:
                break
        self.done.append(trial)
        return trial.succeeded

    def _run(self, remedy: Remedy, words: str) -> Trial:
        command, variables = [*remedy.launcher, *self.command], dict(remedy.variables)
        if remedy.before:
            variables[_TRIAL_VARIABLE] = f"{remedy.before} import {remedy.module}"
        if remedy.start_method:
            variables[_TRIAL_VARIABLE] = f"multiprocessing start {remedy.start_method}"
        if remedy.stack_kib:
            command = ["sh", "-c", f'ulimit -s {remedy.stack_kib} && exec "$@"', "-", *command]
        # What is left of the last run would count against a limit on tasks.
        psutil.wait_procs(psutil.Process().children(), _SECONDS_TO_END)
        try:
            watch = start(command, self.timeout, variables)
        except OSError:
            return Trial(words, _CANNOT_RUN, False)
        status = exit_status(watch.wait())
        if watch.was_interrupted:
            raise KeyboardInterrupt
        # A change may only make a worker fail more quietly, as `spawn` does without a main guard.
        uncaught = sum(python.importing is not None for python in watch.pythons)
        if remedy == Remedy():
            self._usual_uncaught = uncaught - (status != 0 and uncaught > 0)
        is_sound = not watch.crashes and uncaught <= self._usual_uncaught
        return Trial(words, status, status == 0 and is_sound)


def exit_status(code: int | None) -> int:
    """Turn what a watch returns into the status that a shell would give."""
    if code is None:
        return TIMED_OUT
    return 128 - code if code < 0 and sys.platform != "win32" else code
