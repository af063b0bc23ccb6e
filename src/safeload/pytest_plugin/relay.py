"""Reports a marked test in the host, as if it had run there."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NoReturn

import pytest
from _pytest import skipping

from . import logs

Phase = Literal["setup", "call", "teardown"]


def fail_plainly(message: str) -> NoReturn:
    """Fail with this message alone: no traceback, and no chained exception."""
    raise pytest.fail.Exception(message, pytrace=False) from None


class Relay:
    """Passes a child's messages about one test on to the host's hooks.

    Reporters expect a setup report, a call report if the setup passed, and exactly one teardown
    report. The child's setup and call reports are logged as they arrive. Its teardown report is
    held back, because the host has fixtures of its own to tear down, and `finish` merges the two.
    If the child dies or never starts, `fail` makes up the missing reports.

    A plugin such as pytest-rerunfailures repeats the phases. Each repetition is an "attempt".
    """

    def __init__(self, item: pytest.Item) -> None:
        self.late_failures: list[str] = []  # of fixtures that outlived their last test
        self.stop: BaseException | None = None  # ends the run, once the child has torn down
        self._item = item
        self._logged: list[pytest.TestReport] = []  # of this attempt, if a plugin reruns the test
        self._uncollected: tuple[str, str] | None = None
        self._teardown: pytest.TestReport | None = None  # the child's, not yet logged

    @property
    def is_complete(self) -> bool:
        """Whether the child has reported all the phases of the test."""
        return self._teardown is not None and not self._awaits_rerun

    @property
    def _awaits_rerun(self) -> bool:
        outcomes: list[str] = [report.outcome for report in self._logged]
        return "rerun" in outcomes

    def handle(self, kind: str, value: Any) -> None:
        """Act on one of the messages that this package's docstring lists."""
        config = self._item.config
        if kind == "report":
            report = config.hook.pytest_report_from_serializable(config=config, data=value)
            report.nodeid = self._item.nodeid
            self._add(report)
        elif kind == "warning":
            self._warn(*value)
        elif kind == "log":
            logs.emit(config, *value)
        elif kind == "uncollected":
            self._uncollected = value
        elif kind == "failure":
            self.late_failures.append(value)
        elif kind == "exit":
            self.stop = pytest.exit.Exception(*value)
        elif kind == "interrupt":
            self.stop = KeyboardInterrupt()

    def _add(self, report: pytest.TestReport) -> None:
        if self._teardown or (self._awaits_rerun and report.when == "setup"):
            self._end_attempt()
        if report.when == "teardown":
            self._teardown = report
        else:
            self._log(report)

    def _end_attempt(self) -> None:
        if self._teardown:
            self._log(self._teardown)
        self._teardown, self._logged = None, []

    def _log(self, report: pytest.TestReport) -> None:
        self._logged.append(report)
        self._item.ihook.pytest_runtest_logreport(report=report)

    def _warn(self, text: str, category_name: str, file: str, line: int) -> None:
        category: Any = type(category_name, (Warning,), {"__module__": "builtins"})
        message = warnings.WarningMessage(category(text), category, file, line)
        details = {"when": "runtest", "nodeid": self._item.nodeid, "location": None}
        self._item.ihook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": message, **details}
        )

    def apply_skip_marks(self) -> bool:
        """Evaluate `skip` and `xfail` marks, and return whether the test is to run.

        This is done in the host, so that `xfail` also covers a crash of the child.
        """
        report = self._report("setup", partial(skipping.pytest_runtest_setup, self._item))
        if not report.passed:
            self._add(report)
        return report.passed

    def skip(self, reason: str) -> None:
        """Skip a test that has not started."""

        def raise_skip() -> None:
            raise pytest.skip.Exception(reason, _use_item_location=True)

        self._add(self._report("setup", raise_skip))

    def reject(self, message: str) -> None:
        """Fail a test whose marker is invalid, even if the test has an `xfail` mark."""
        self._item.stash[skipping.xfailed_key] = None
        self.fail(f"@pytest.mark.safeload: {message}")

    def not_run(self, output: str) -> None:
        """Report a test that the child did not find. `output` is what its pytest printed."""
        match self._uncollected:
            case "skipped", reason:
                self.skip(reason)
            case _, reason:
                self.fail(f"the module could not be collected in its own process\n\n{reason}")
            case _:
                self.fail(
                    "the test did not run in its own process. If its parameters differ from one "
                    f"process to the next, give them fixed ids.\n\n{output}"
                )

    def fail(self, message: str, output: dict[str, str] | None = None) -> None:
        """Fail a test that could not start or was cut short. `output` is what it had printed.

        The failure is reported for the call phase, after a passed setup if none has been logged. If
        the test already has a result, the failure is reported for the teardown instead.
        """
        if self._awaits_rerun:
            self._end_attempt()
        if not self._logged:
            self._add(self._report("setup", lambda: None))
        phases = [report.when for report in self._logged if type(report) is pytest.TestReport]
        has_result = "call" in phases or not self._logged[0].passed
        phase: Phase = "teardown" if has_result else "call"
        failed = self._report(phase, partial(fail_plainly, message))
        failed.sections = list(self._logged[-1].sections)
        for stream, text in (output or {}).items():
            if text:
                failed.sections.append((f"Captured {stream} {phase}", text))
        self._add(failed)

    def finish(self, host_teardown: Callable[[], None]) -> None:
        """Run the host's part of the teardown, and report one teardown for both sides."""
        in_host = self._report("teardown", host_teardown)
        in_child = self._teardown
        if in_child is None or (in_host.failed and not in_child.failed):
            self._log(in_host)
            return
        if in_host.failed:
            in_child.sections.append(("Another error at teardown", in_host.longreprtext))
        self._log(in_child)

    def _report(self, phase: Phase, action: Callable[[], None]) -> pytest.TestReport:
        item = self._item
        call = pytest.CallInfo.from_call(action, phase, (pytest.exit.Exception, KeyboardInterrupt))
        try:
            report: pytest.TestReport = item.ihook.pytest_runtest_makereport(item=item, call=call)
        except Exception:  # a hook may need fixtures, which were set up only in the child
            return pytest.TestReport.from_item_and_call(item, call)
        return report
