"""The host's side: run a marked test in a child, and report it as if it had run here."""

from __future__ import annotations

import pickle
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pytest
from _pytest import skipping

from .. import request
from ..errors import ChildDiedError, NotFoundError
from ..isolation import functions
from . import child

Phase = Literal["setup", "call", "teardown"]
_MAX_OUTPUT = 1 << 20


def run_in_child(item: pytest.Item, nextitem: pytest.Item | None, timeout: float | None) -> None:
    """Take the place of pytest's run protocol for one marked test."""
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    marks = _report(item, "setup", partial(_apply_skip_marks, item))
    reports = _Run(item, timeout).reports() if marks.passed else [marks]

    # The previous test left up the fixtures that it shares with this one.
    teardown = _report(item, "teardown", partial(item.session._setupstate.teardown_exact, nextitem))
    if reports[-1].when != "teardown":
        reports.append(teardown)
    elif teardown.failed:
        reports[-1] = teardown
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def _apply_skip_marks(item: pytest.Item) -> None:
    """Apply the marks here, so that a skipped test starts no child and `xfail` covers a crash."""
    skipping.pytest_runtest_setup(item)


def _report(item: pytest.Item, when: Phase, action: Callable[[], None]) -> pytest.TestReport:
    call = pytest.CallInfo.from_call(action, when, (pytest.exit.Exception, KeyboardInterrupt))
    try:
        report: pytest.TestReport = item.ihook.pytest_runtest_makereport(item=item, call=call)
    except Exception:  # a hook that counts on fixtures, which were set up only in the child
        return pytest.TestReport.from_item_and_call(item, call)
    return report


class _Run:
    """One marked test's run in a child."""

    def __init__(self, item: pytest.Item, timeout: float | None) -> None:
        self._timeout = timeout
        self._item, self._config = item, item.config
        self._stderr = b""
        self._echo = functions.echo_to_own_streams()

    def reports(self) -> list[pytest.TestReport]:
        with tempfile.TemporaryDirectory(prefix="safeload-", ignore_cleanup_errors=True) as folder:
            job = self._job(Path(folder))
            trouble = None
            try:
                self._spawn(job)
            except NotFoundError as error:
                if not self._config.getoption("safeload_strict"):
                    return [self._skipped(error._summary)]
                trouble = str(error)
            except ChildDiedError as error:
                stack = self._stderr.decode(errors="replace") or error.output
                trouble = f"{error._summary}\n\n{stack.partition('Extension modules')[0]}"
                trouble += _timeout_report(job.folder)
            except Exception as error:  # whatever it is, it concerns this one test
                trouble = f"{type(error).__name__}: {error}"
            reports = list(self._read(job.journal))
            if reports and reports[-1].when == "teardown":
                return reports
            return self._cut_short(reports, trouble or self._not_run(job.folder), job.folder)

    def _job(self, folder: Path) -> child.Job:
        config, item = self._config, self._item
        arguments = list(config.invocation_params.args)
        if config.pluginmanager.has_plugin("_cov"):  # it would erase the host's data
            arguments.insert(0, "--no-cov")
        # Under the host's, so that `tmp_path` is kept and cleaned as usual.
        factory = getattr(config, "_tmp_path_factory", None)
        return child.Job(
            arguments,
            config.invocation_params.dir,
            item.path,
            child.names_of(item),
            folder,
            factory.mktemp("safeload") if factory else None,
            getattr(config, "workerinput", None),
            self._timeout,
        )

    def _spawn(self, job: child.Job) -> None:
        wanted: list[request.Request] = []
        for mark in reversed(list(self._item.iter_markers("safeload"))):
            for targets in mark.args or [()]:
                wanted += request.parse_many(targets, **mark.kwargs).values()
        with functions.FreshProcess(self._take_output) as process:
            process.load(wanted)
            process.call(partial(child.run, job), self._item.name)

    def _take_output(self, stdout: bytes, stderr: bytes) -> None:
        self._stderr = (self._stderr + stderr)[-_MAX_OUTPUT:]
        if self._config.option.capture in ("no", "tee-sys"):
            self._echo(stdout, stderr)

    def _read(self, journal: Path) -> Iterator[pytest.TestReport]:
        for kind, value in _entries(journal):
            if kind == "exit":
                pytest.exit(*value)
            elif kind == "interrupt":
                raise KeyboardInterrupt
            elif kind == "warning":
                text, name, file, line = value
                category: Any = type(name, (Warning,), {"__module__": "builtins"})
                message = warnings.WarningMessage(category(text), category, file, line)
                details = {"when": "runtest", "nodeid": self._item.nodeid, "location": None}
                self._item.ihook.pytest_warning_recorded.call_historic(
                    kwargs={"warning_message": message, **details}
                )
            else:
                hook = self._config.hook.pytest_report_from_serializable
                report = hook(config=self._config, data=value)
                report.nodeid = self._item.nodeid
                yield report

    def _skipped(self, reason: str) -> pytest.TestReport:
        skip = pytest.skip.Exception(reason, _use_item_location=True)

        def raise_skip() -> None:
            raise skip

        return _report(self._item, "setup", raise_skip)

    def _cut_short(
        self, reports: list[pytest.TestReport], trouble: str, folder: Path
    ) -> list[pytest.TestReport]:
        """Complete the reports of a child that stopped early. The test itself fails."""
        reports = reports or [_report(self._item, "setup", lambda: None)]
        phases = [report.when for report in reports if type(report) is pytest.TestReport]
        has_result = "call" in phases or not reports[0].passed
        when: Phase = "teardown" if has_result else "call"
        failed = _report(self._item, when, partial(pytest.fail, trouble, pytrace=False))
        failed.sections = list(reports[-1].sections)
        for number, stream in ((1, "stdout"), (2, "stderr")):
            text = _text_of(folder / f"output{number}")
            if text:
                failed.sections.append((f"Captured {stream} {when}", text))
        return [*reports, failed]

    def _not_run(self, folder: Path) -> str:
        output = _text_of(folder / "terminal") + self._stderr.decode(errors="replace")
        return (
            "the test did not run in its own process. If its parameters differ from one "
            f"process to the next, give them fixed ids.\n\n{output}"
        )


def _timeout_report(folder: Path) -> str:
    """Return the stacks that pytest-timeout's thread method printed before it ended the child."""
    _, banner, stacks = _text_of(folder / "terminal").partition("+ Timeout +")
    return banner + stacks


def _text_of(file: Path) -> str:
    return file.read_text("utf-8", "replace") if file.exists() else ""


def _entries(journal: Path) -> Iterator[tuple[str, Any]]:
    if journal.exists():
        with journal.open("rb") as file:
            while file.peek(1):
                try:
                    yield pickle.load(file)
                except (EOFError, pickle.UnpicklingError):  # it died while writing
                    return
