"""Speaks while a program runs: each crash at once, and its diagnosis when that is ready."""

from __future__ import annotations

import json
import queue
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from ...base.errors import ignoring_own_errors
from ...base.problems import Problem, either
from ...base.results import REPORT_FORMAT
from ...base.text import listed, printable_lines
from ...system import machine, process
from .. import facts
from ..load import full_stacks
from ..machines import Machine
from . import environments, text
from .analysis import Analysis, Question
from .changes import Change
from .evidence import Crash, Python
from .report import ReportFile
from .trials import Trial, Trials, exit_status
from .watch import Watch

_STOPPED_FROM_OUTSIDE = (129, 141, 143)  # by SIGHUP, SIGPIPE and SIGTERM
_MIN_TRIAL_SECONDS = 60
_TRIAL_TIME_FACTOR = 10  # a run that works may go far beyond the point of the failure
_SECONDS_TO_SETTLE = 5  # after a failed load, in which another file may load in its place


class Narrator:
    """Tells what a watch sees. A thread of its own diagnoses, so that no crash waits for that."""

    def __init__(self, watch: Watch, report: ReportFile | None, diagnosis_timeout: float) -> None:
        self._watch, self._report = watch, report
        self._analysis = Analysis(diagnosis_timeout)
        self._questions: queue.SimpleQueue[Question | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # for the output, and for all that follows

        self._status: int | None = None
        self._has_ended = False
        self._problems: dict[Problem, None] = {}  # other than those of crashes, as an ordered set
        self._first_of_kind: dict[object, Crash] = {}
        self._latest_subject: Crash | None = None
        self._told_gaps: set[str] = set()
        self._asked_about: set[object] = set()  # the failed loads that were diagnosed early
        self._hung_at_deadline: list[tuple[Crash, Python]] = []

        self._started = time.monotonic()
        self._changes: dict[Change, None] = {}  # for `--try-fixes`, as an ordered set
        self._trials: list[Trial] = []

    def run(self, timeout: float | None) -> int:
        """Tell the story of the program to its end, and return the exit status for `explain`."""
        self._watch.on_crash = self._tell_crash
        self._save()
        diagnoser = threading.Thread(target=self._diagnose_in_turn, daemon=True)
        with suppress(RuntimeError), full_stacks():  # under a limit on tasks
            diagnoser.start()
        code = self._watch.wait()
        self._has_ended = True
        for crash, python in self._hung_at_deadline:
            self._questions.put(Question(python, crash, has_failed=True))
        self._questions.put(None)
        if diagnoser.ident is None:
            self._diagnose_in_turn()
        else:
            diagnoser.join()

        status = exit_status(code)
        if code is None:
            ending = f"was ended after {timeout:g} s"
        else:
            ending = process.describe((None, code) if status == code else (-code, None))
        self._conclude(status, ending)
        return status

    def follow_up(self, command: Sequence[str], timeout: float | None, tries_fixes: bool) -> None:
        """After a failure, try changes on the program itself, or else offer to."""
        was_stopped = self._watch.was_interrupted or self._status in _STOPPED_FROM_OUTSIDE
        has_failed = (self._status or self._watch.crashes) and not was_stopped
        try:
            if has_failed and tries_fixes:
                self._try_fixes(command, timeout)
            elif has_failed:
                self._say(
                    ["safeload: explain --try-fixes reruns the command to look for a fix"], None
                )
        finally:
            self._save(is_final=True)

    def _try_fixes(self, command: Sequence[str], timeout: float | None) -> None:
        usual_seconds = _TRIAL_TIME_FACTOR * (time.monotonic() - self._started)
        seconds = timeout or max(usual_seconds, _MIN_TRIAL_SECONDS)
        trials = Trials(command, seconds, lambda words: self._say([f"safeload: {words}"], None))
        self._trials = trials.done
        outcome, proved = trials.find_fix(list(self._changes))
        lines = text.layout_for(None).details((), either(proved))
        self._say([f"safeload: {outcome}", *lines], None)

    # While the program runs

    def _tell_crash(self, crash: Crash, python: Python) -> None:
        python.libraries.update(dict.fromkeys(crash.libraries))
        with self._lock:
            first = self._first_of_kind.setdefault(text.kind_of(crash), crash)
            if first is crash:
                self._say(text.describe_crash(crash, python), crash)
                if crash.ending == "hangs":  # the other processes' stacks are about to follow
                    self._hung_at_deadline.append((crash, python))
                else:
                    self._questions.put(Question(_copy_of(python), crash, has_failed=True))
            else:
                self._say([text.describe_repetition(crash, first)], None)
            self._save()

    def _diagnose_in_turn(self) -> None:
        while True:
            try:
                question = self._questions.get(timeout=1)
            except queue.Empty:
                self._ask_about_settled_loads()
                continue
            if question is None:
                return
            self._answer(question)

    def _ask_about_settled_loads(self) -> None:
        """Have a service's failed loads explained without waiting for its end."""
        for python in list(self._watch.pythons):
            loads = list(python.direct_loads.values())
            failed = {load.key for load in loads if not load.path}
            if (
                failed - self._asked_about
                and time.monotonic() > loads[-1].time + _SECONDS_TO_SETTLE
            ):
                self._asked_about |= failed
                self._answer(Question(_copy_of(python)))

    def _answer(self, question: Question) -> None:
        """Diagnose a crash, or failed loads, and say what is new."""
        crash = question.crash
        problems, is_diagnosed = self._findings_for(question)
        with self._lock:
            shown = list(filter(None if crash else text.matters_to_a_healthy_run, problems))
            layout = text.layout_for(question.python)
            lines = list(text.describe_findings(crash, is_diagnosed, shown, layout))
            if lines and not (crash and crash is self._latest_subject and self._has_ended):
                lines.insert(0, text.headline_for_more(crash, question.python))
            if crash and crash.gap and crash.gap not in self._told_gaps:
                self._told_gaps.add(crash.gap)
                lines += text.describe_gap(crash.gap)
            self._say(lines, crash)
            self._save()

    def _findings_for(self, question: Question) -> tuple[list[Problem], bool]:
        """Return the problems that are new, and whether a child has repeated the crash."""
        with ignoring_own_errors():  # the evidence stands without a diagnosis
            findings, self._analysis = environments.analyse(question, self._analysis)
            with self._lock:
                if question.crash:
                    question.crash.problem = findings.crashs_problem
                new = [each for each in findings.problems if each not in self._problems]
                self._problems.update(dict.fromkeys(new))
                self._changes.update(dict.fromkeys(findings.changes))
            return new, findings.is_diagnosed
        return [], False

    # At its end

    def _conclude(self, status: int, ending: str) -> None:
        """Look at each Python once more. A healthy run skips the slow rules of `conflicts`."""
        has_crashed = bool(self._watch.crashes)
        is_troubled = bool(status) or has_crashed
        applies_rules = is_troubled or self._report is not None
        problems = []
        for python in self._watch.pythons:
            question = Question(python, has_failed=bool(status), applies_rules=applies_rules)
            if question.is_worth_asking:
                problems += self._findings_for(question)[0]
        shown = list(filter(None if is_troubled else text.matters_to_a_healthy_run, problems))
        layout = text.layout_for(next(iter(self._watch.pythons), None))
        lines = list(text.describe_findings(None, False, shown, layout))
        if not has_crashed:
            headline = text.final_headline(self._watch, ending if status else None, bool(shown))
            lines[:0] = layout.prose(headline)
        if status and (limits := machine.tight_limits()):
            lines += layout.prose(f"The command has {listed(limits)}", "  ")
        self._status = status
        self._save()
        self._say(lines, None)

    def _say(self, lines: Iterable[str], subject: Crash | None) -> None:
        if words := printable_lines(list(lines)):
            self._latest_subject = subject
            with suppress(OSError, ValueError):  # the command matters more than a closed stream
                if sys.stderr:
                    print(words, file=sys.stderr, flush=True)

    def _save(self, is_final: bool = False) -> None:
        if self._report is None:
            return
        try:
            self._report.write(json.dumps(self._to_dict(), indent=2) + "\n", is_final)
        except OSError as error:
            self._say([f"safeload: cannot write the report: {error.strerror}"], None)

    def _to_dict(self) -> dict[str, Any]:
        """Return the report. It has no argument of the command, and only `check`'s variables."""
        crashes = list(self._watch.crashes)
        problems = [*filter(None, [crash.problem for crash in crashes]), *self._problems]
        return {
            "format": REPORT_FORMAT,
            "status": self._status,
            "machine": facts.machine_facts(Machine(), starts_driver=False),
            "crashes": [crash.to_dict() for crash in crashes],
            "loads": [
                {"pid": load.pid, "name": load.name, "path": load.path, "by": load.by}
                for python in list(self._watch.pythons)
                for load in python.loads()
            ],
            "problems": [problem.to_conflict().to_dict() for problem in dict.fromkeys(problems)],
            "trials": list(map(asdict, self._trials)),
        }


def _copy_of(python: Python) -> Python:
    """Copy a Python's evidence, to which the watch goes on adding."""
    return replace(python, direct_loads=dict(python.direct_loads), libraries=dict(python.libraries))
