"""`--try-fixes`: runs a command that has failed again, with one change at a time."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

from ...advice.remedies import as_fix, with_proof
from ...base.problems import Fix
from ...base.text import plural
from ...engine.verdict import Remedy
from . import start

MAX_CHANGES = 12
TIMED_OUT = 124
_SECONDS_TO_END = 1
_TRIAL_VARIABLE = "_SAFELOAD_TRIAL"  # see `_safeload_explain`
_NO_CHANGE = Remedy()


@dataclass
class Trials:
    """The trials of one command. `show_progress` hears of each as it starts."""

    command: Sequence[str]
    timeout: float
    show_progress: Callable[[str], None]
    done: list[dict[str, object]]  # the report's "trials"
    _usual_uncaught: int = 0  # the Pythons that end in an exception, other than the failure itself

    def find_fix(self, changes: Sequence[Remedy]) -> tuple[str, Fix | None]:
        """Return the outcome in words, and the first change with which the command succeeds.

        The command must fail unchanged, both before and after it succeeds twice with the change.
        Otherwise an earlier run may have cured it, as by finishing a download. Raises OSError.
        """
        if self._succeeds(_NO_CHANGE, "running the command again, unchanged"):
            return "the failure does not repeat in a run with no input, so no fix is tried", None
        changes = changes[:MAX_CHANGES]
        for number, change in enumerate(changes, 1):
            progress = f"trial {number} of {len(changes)}: {_words_for(change)}"
            if not self._succeeds(change, progress, times=2):
                continue
            if self._succeeds(_NO_CHANGE, "running it unchanged once more"):
                return "the command now succeeds unchanged too, so no fix is proved", None
            proved = with_proof(as_fix(change), "the program then succeeded")
            return "one change cures the failure", proved
        if not changes:
            return "the failure repeats, and the evidence suggests no change to try", None
        return f"the failure repeats, and {plural(len(changes), 'change')} did not cure it", None

    def _succeeds(self, remedy: Remedy, progress: str, times: int = 1) -> bool:
        self.show_progress(progress)
        for _ in range(times):
            status, succeeded = self._run(remedy)
            if not succeeded:
                break
        self.done.append({"change": _words_for(remedy), "status": status, "succeeded": succeeded})
        return succeeded

    def _run(self, remedy: Remedy) -> tuple[int, bool]:
        """Return the command's status, and whether the run was a success."""
        command, variables = self.command, dict(remedy.variables)
        if remedy.before:
            variables[_TRIAL_VARIABLE] = f"{remedy.before} import {remedy.module}"
        if remedy.start_method:
            variables[_TRIAL_VARIABLE] = f"multiprocessing start {remedy.start_method}"
        if remedy.stack_kib:
            command = ["sh", "-c", f'ulimit -s {remedy.stack_kib} && exec "$@"', "-", *command]
        # What is left of the last run would count against a limit on tasks.
        psutil.wait_procs(psutil.Process().children(), _SECONDS_TO_END)
        watch = start(command, self.timeout, variables)
        status = exit_status(watch.wait())
        if watch.was_interrupted:
            raise KeyboardInterrupt
        # A change may only make a worker fail more quietly, as `spawn` does without a main guard.
        uncaught = sum(python.importing is not None for python in watch.pythons)
        if remedy == _NO_CHANGE:
            self._usual_uncaught = uncaught - (status != 0 and uncaught > 0)
        is_sound = not watch.crashes and uncaught <= self._usual_uncaught
        return status, status == 0 and is_sound


def _words_for(remedy: Remedy) -> str:
    return "no change" if remedy == _NO_CHANGE else " ".join(as_fix(remedy).punctuated_lines)


def exit_status(code: int | None) -> int:
    """Turn what a watch returns into the status that a shell would give."""
    if code is None:
        return TIMED_OUT
    return 128 - code if code < 0 and sys.platform != "win32" else code
