"""Speaks while a program runs: each crash at once, and its diagnosis when that is ready."""

from __future__ import annotations

import json
import queue
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ...base.errors import ignoring_own_errors
from ...base.problems import Problem, either
from ...base.results import REPORT_FORMAT
from ...base.text import listed, printable_lines
from ...engine.verdict import Remedy
from ...system import machine, process
from .. import facts
from ..load import full_stacks
from ..machines import Machine
from . import environments, text
from .analysis import Analysis, Answer, Question
from .evidence import Crash, Python
from .report import ReportFile
from .trials import Trials, exit_status
from .watch import Watch

_STOPPED_FROM_OUTSIDE = (129, 141, 143)  # by SIGHUP, SIGPIPE and SIGTERM
_MIN_TRIAL_SECONDS = 60
_TRIAL_TIME_FACTOR = 10  # a run that works may go far beyond the point of the failure
_SECONDS_TO_SETTLE = 5  # after a failed load, in which another file may load in its place


class Narrator:
    """Tells what a watch sees. A thread of its own diagnoses, so that no crash waits for that."""

    def __init__(
        self, watch: Watch, report: ReportFile | None, diagnosis_timeout: float, tries_fixes: bool
    ) -> None:
        self._watch, self._report, self._tries_fixes = watch, report, tries_fixes
        self._analysis = Analysis(diagnosis_timeout)
        self._crashes: queue.SimpleQueue[tuple[Crash, Python] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # for the output, and for all that follows

        self._has_ended = False
        self._problems: dict[Problem, None] = {}  # an ordered set
        self._changes: dict[Remedy, None] = {}  # likewise
        self._trials: list[dict[str, object]] = []
        self._first_pid_of_kind: dict[object, int] = {}
        self._latest_subject: Crash | None = None
        self._told_gaps: set[str] = set()
        self._asked_about: set[object] = set()  # the failed loads that were diagnosed early
        self._hung_at_deadline: list[tuple[Crash, Python]] = []

    def run(self, command: Sequence[str], timeout: float | None) -> int:
        """Tell the story of the program to its end, and return the exit status for `explain`."""
        started = time.monotonic()
        code = self._follow_program()
        status = exit_status(code)
        if code is None:
            ending = f"was ended after {timeout:g} s"
        else:
            ending = process.describe((None, code) if status == code else (-code, None))
        was_stopped = self._watch.was_interrupted or status in _STOPPED_FROM_OUTSIDE
        has_failed = (status or self._watch.crashes) and not was_stopped
        try:
            self._conclude(status, ending)
            if has_failed and self._tries_fixes:
                usual_seconds = _TRIAL_TIME_FACTOR * (time.monotonic() - started)
                self._try_fixes(command, timeout or max(usual_seconds, _MIN_TRIAL_SECONDS))
            elif has_failed:
                self._announce("explain --try-fixes reruns the command to look for a fix")
        finally:
            self._save(status)
        return status

    # While the program runs

    def _follow_program(self) -> int | None:
        """Return what the watch does, once each crash has its diagnosis. Each has a time limit."""
        self._watch.on_crash = self._tell_crash
        self._save()
        diagnoser = threading.Thread(target=self._diagnose_in_turn, daemon=True)
        with suppress(RuntimeError), full_stacks():  # under a limit on tasks
            diagnoser.start()
        code = self._watch.wait()
        self._has_ended = True
        for hang in (*self._hung_at_deadline, None):
            self._crashes.put(hang)
        if diagnoser.ident is None:
            self._diagnose_in_turn()
        else:
            diagnoser.join()
        return code

    def _tell_crash(self, crash: Crash, python: Python) -> None:
        with self._lock:
            kind = text.kind_of(crash)
            if kind in self._first_pid_of_kind:
                self._say([text.describe_repetition(crash, self._first_pid_of_kind[kind])])
            else:
                self._first_pid_of_kind[kind] = crash.pid
                self._say(text.describe_crash(crash, python), crash)
                if crash.is_stuck and crash.signal is None:  # the other stacks are about to follow
                    self._hung_at_deadline.append((crash, python))
                else:
                    self._crashes.put((crash, _copy_of(python)))
            self._save()

    def _diagnose_in_turn(self) -> None:
        while True:
            try:
                queued = self._crashes.get(timeout=1)
            except queue.Empty:
                self._tell_settled_loads()
                continue
            if queued is None:
                return
            self._diagnose(*queued)

    def _tell_settled_loads(self) -> None:
        """Explain a service's failed loads without waiting for its end."""
        for python in list(self._watch.pythons):
            loads = list(python.direct_loads.values())
            failed = {load.key for load in loads if not load.path}
            if (
                failed <= self._asked_about
                or time.monotonic() < loads[-1].time + _SECONDS_TO_SETTLE
            ):
                continue
            self._asked_about |= failed
            problems = self._ask(Question(_copy_of(python))).problems
            shown = [each for each in problems if each.severity != "note"]
            lines = list(text.describe_problems(shown, text.renderer_for(python), is_crash=False))
            with self._lock:
                if lines:
                    self._say(
                        [text.about_process(python.pid, time.time(), "goes on, but:"), *lines]
                    )
                self._save()

    def _diagnose(self, crash: Crash, python: Python) -> None:
        """Diagnose a crash, and say what is new."""
        answer = self._ask(Question(python, crash, has_failed=True))
        problem, renderer, lines = answer.crashs_problem, text.renderer_for(python), list[str]()
        if problem and answer.is_diagnosed:
            lines += renderer.problem(problem, "  ")
        elif problem:
            lines += renderer.details(problem.facts, problem.fixes)
        lines += text.describe_problems(answer.problems, renderer, is_crash=True)
        with self._lock:
            if lines and not (crash is self._latest_subject and self._has_ended):
                lines.insert(0, f"safeload: about process {crash.pid}:")
            self._say(lines, crash)
            if crash.gap and crash.gap not in self._told_gaps:
                self._told_gaps.add(crash.gap)
                self._say(text.describe_gap(crash.gap))
            self._save()

    def _ask(self, question: Question) -> Answer:
        """Record the answer to a question. Return it with only the problems that are new."""
        question, answer = replace(question, suggests_changes=self._tries_fixes), Answer()
        with ignoring_own_errors():  # the evidence stands without a diagnosis
            answer, self._analysis = environments.analyse(question, self._analysis)
        with self._lock:
            new = [each for each in answer.problems if each not in self._problems]
            self._problems.update(dict.fromkeys(filter(None, [answer.crashs_problem, *new])))
            self._changes.update(dict.fromkeys(answer.changes))
        return replace(answer, problems=tuple(new))

    # At its end

    def _conclude(self, status: int, ending: str) -> None:
        """Look at each Python once more. A healthy run skips the slow rules of `conflicts`."""
        has_crashed = bool(self._watch.crashes)
        is_troubled = bool(status) or has_crashed
        applies_rules = is_troubled or self._report is not None
        problems = list[Problem]()
        for python in self._watch.pythons:
            if applies_rules or python.has_something_to_explain:
                problems += self._ask(Question(python, None, bool(status), applies_rules)).problems
        # Notes are common in a healthy program.
        shown = [each for each in problems if is_troubled or each.severity != "note"]
        renderer = text.renderer_for(next(iter(self._watch.pythons), None))
        lines = list(text.describe_problems(shown, renderer, is_crash=False))
        if not has_crashed:
            headline = text.final_headline(self._watch, ending if status else None, bool(shown))
            lines[:0] = renderer.prose(headline)
        elif lines and self._latest_subject is None:
            lines.insert(0, "safeload: about the whole command:")
        if status and (limits := machine.tight_limits()):
            lines += renderer.prose(f"The command has {listed(limits)}", "  ")
        self._say(lines)

    def _try_fixes(self, command: Sequence[str], timeout: float) -> None:
        self._save()
        trials = Trials(command, timeout, self._announce, self._trials)
        try:
            outcome, proved = trials.find_fix(list(self._changes))
        except OSError as error:
            outcome, proved = f"the command cannot be run again: {error.strerror}", None
        self._announce(outcome)
        self._say(text.renderer_for(None).details((), either(proved)))

    # The output

    def _announce(self, words: str) -> None:
        self._say([f"safeload: {words}"])

    def _say(self, lines: Iterable[str], subject: Crash | None = None) -> None:
        if words := printable_lines(list(lines)):
            self._latest_subject = subject
            with suppress(OSError, ValueError):  # the command matters more than a closed stream
                if sys.stderr:
                    print(words, file=sys.stderr, flush=True)

    def _save(self, status: int | None = None) -> None:
        """Replace the report. Only the last one has a status."""
        if self._report is None:
            return
        try:
            content = json.dumps(self._to_dict(status), indent=2)
            self._report.write(f"{content}\n", is_final=status is not None)
        except OSError as error:
            self._announce(f"cannot write the report: {error.strerror}")

    def _to_dict(self, status: int | None) -> dict[str, Any]:
        """Return the report. It has no argument of the command, and only `check`'s variables."""
        return {
            "format": REPORT_FORMAT,
            "status": status,
            "machine": facts.machine_facts(Machine(), starts_driver=False),
            "crashes": [crash.to_dict() for crash in list(self._watch.crashes)],
            "loads": [
                {"pid": load.pid, "name": load.name, "path": load.path, "by": load.by}
                for python in list(self._watch.pythons)
                for load in python.loads()
            ],
            "problems": [problem.to_conflict().to_dict() for problem in self._problems],
            "trials": self._trials,
        }


def _copy_of(python: Python) -> Python:
    """Copy a Python's evidence, to which the watch goes on adding."""
    return replace(python, direct_loads=dict(python.direct_loads), libraries=dict(python.libraries))
