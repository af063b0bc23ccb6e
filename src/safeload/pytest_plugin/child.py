"""The child's side: pytest again, with the same arguments, for the tests that the host names."""

from __future__ import annotations

import faulthandler
import gc
import math
import os
import pickle
import sys
import time
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pytest
from _pytest._code import filter_traceback

from ..steps.calling import Link
from . import STDERR, STDOUT, TERMINAL, Job, Names, RunTest, logs, names_of
from .measuring import Measurement

# These turn off what the host does once for the whole run, such as reports and distribution.
_OPTIONS: dict[str, object] = {
    **dict.fromkeys(("xmlpath", "pastebin", "debug", "numprocesses"), None),
    **dict.fromkeys(("usepdb", "trace", "cacheclear", "looponfail", "distload"), False),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip"), False),
    "stepwise_reset": False,
    "pyargs": False,
    "maxfail": 0,
    "dist": "no",
    "tx": [],
    "log_file": os.devnull,
}
_HOST_PLUGINS = ("lfplugin", "nfplugin", "_cov")
_GRACE_SECONDS = 2  # for pytest-timeout to end the test in its own way first
_COLLECTION_SECONDS = 30


def run(job: Job, link: Link) -> None:
    """Run pytest, until the host has no more tests for this process."""
    os.chdir(job.start_folder)
    watchdog = _Watchdog(job.timeout)
    plugins: list[object] = [_Runner(job, link, watchdog), _Reporter(link), watchdog]
    if job.coverage:
        plugins.append(Measurement(job.coverage))
    pytest.main(job.arguments, plugins=plugins)


class _Runner:
    """The plugin that narrows pytest to one file, and runs a test whenever the host says so."""

    __name__ = "safeload-child"

    def __init__(self, job: Job, link: Link, watchdog: _Watchdog) -> None:
        self._job, self._link, self._watchdog = job, link, watchdog
        self._items: dict[Names, pytest.Item] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(_OPTIONS, **self._job.options, basetemp=self._job.basetemp)
        config.args = [str(self._job.file)]
        if self._job.workerinput is not None:
            config.workerinput = self._job.workerinput  # type: ignore[attr-defined]
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        # The host prints the results. The child's output is kept in case a test never runs.
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            terminal._tw._file = (self._job.folder / TERMINAL).open("w", 1, "utf-8")
        for name in _HOST_PLUGINS:
            if plugin := session.config.pluginmanager.get_plugin(name):
                session.config.pluginmanager.unregister(plugin)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        collected = list(items)
        result = yield
        # The host selects the tests, so undo any deselection. Index the tests only now, because a
        # hook may have renamed them.
        self._items = {names_of(item): item for item in (*collected, *items)}
        items[:] = self._items.values()
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        send_log = partial(self._send, "log")
        forwarder = logs.Forwarder(session.config, self._job.log_handlers, send_log)
        command: RunTest | None = self._link.receive()
        while command and command.test in self._items:
            item = self._items[command.test]
            # If the next test was not collected here, it will not run, so any `nextitem` will do.
            following = command.following and self._items.get(command.following, item)
            session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
            if not command.following or self._watchdog.has_timed_out:
                break
            forwarder.is_on = False  # the host does not read while it runs other tests
            self._send("idle", None)
            command = self._link.receive()
            forwarder.is_on = True
        self._tear_down(session)
        forwarder.is_on = False
        self._send("ending", None)
        gc.freeze()  # pytest ends with full collections, which are slow beside a large package
        return True

    def _tear_down(self, session: pytest.Session) -> None:
        """Tear down the fixtures that were kept up for a test that never came."""
        teardown = partial(session._setupstate.teardown_exact, None)
        with self._watchdog.limit():
            error = pytest.CallInfo.from_call(teardown, "teardown").excinfo
        if error:
            frames = error.traceback.filter(filter_traceback)
            error.traceback = frames or error.traceback
            self._send("failure", f"{error.exconly()}\n\n{error.getrepr(style='short')}")

    def _send(self, kind: str, value: object) -> None:
        self._link.send((kind, value))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if item.config.option.capture == "fd":
            self._capture_into_named_files()
        # The previous test's `nextitem` was a guess. Tear down what this test does not share.
        item.session._setupstate.teardown_exact(item)

    def _capture_into_named_files(self) -> None:
        """Redirect pytest's capture into named files, which the host can read after a crash."""
        for number, stream, name in ((1, sys.stdout, STDOUT), (2, sys.stderr, STDERR)):
            with (self._job.folder / name).open("w+b") as file:
                os.dup2(file.fileno(), stream.fileno())
                os.dup2(file.fileno(), number)


class _Reporter:
    """The plugin that tells the host what happens, at once, so that a crash loses nothing."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        try:
            self._link.send(("report", data))
        except (pickle.PicklingError, TypeError, AttributeError):
            data["user_properties"] = [(key, str(value)) for key, value in data["user_properties"]]
            self._link.send(("report", data))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            # A skip is described by its file, its line and its reason.
            details = report.longrepr
            reason = details[2] if isinstance(details, tuple) else report.longreprtext
            self._link.send(("uncollected", (report.outcome, reason.removeprefix("Skipped: "))))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # the host has seen the others itself
            seen = warning_message
            details = str(seen.message), seen.category.__name__, seen.filename, seen.lineno
            self._link.send(("warning", details))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self._link.send(("exit", (excinfo.value.msg, excinfo.value.returncode)))
        elif excinfo.type is KeyboardInterrupt:
            self._link.send(("interrupt", None))


class _Watchdog:
    """The plugin that enforces pytest-timeout's limit inside native calls.

    pytest-timeout needs the GIL, which a hung native call may hold. faulthandler's timer does not.
    So that timer is set a little later, and prints the stacks and ends the process.
    """

    def __init__(self, first_timeout: float | None) -> None:
        self.has_timed_out = False
        self._stderr = os.dup(2)
        self._timeout = first_timeout
        self._deadline = math.inf
        self._arm(_COLLECTION_SECONDS)  # until the first test's own timer starts

    def _arm(self, extra_seconds: float) -> None:
        if self._timeout:
            seconds = self._timeout + extra_seconds
            faulthandler.dump_traceback_later(seconds, file=self._stderr, exit=True)

    @contextmanager
    def limit(self) -> Iterator[None]:
        """Apply the last test's timeout to work outside any test."""
        self._arm(_GRACE_SECONDS)
        yield
        faulthandler.cancel_dump_traceback_later()

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> Generator[None, Any, Any]:
        """Start with pytest-timeout's timer."""
        self._timeout = settings.timeout
        self._deadline = time.monotonic() + settings.timeout
        self._arm(_GRACE_SECONDS)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """Take faulthandler's one timer back from pytest's `faulthandler_timeout`."""
        if self._deadline != math.inf:
            self._arm(_GRACE_SECONDS)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, Any, Any]:
        """Stop with pytest-timeout's timer, and note whether the time was up."""
        faulthandler.cancel_dump_traceback_later()
        if time.monotonic() >= self._deadline:
            self.has_timed_out = True
        self._deadline = math.inf
        return (yield)
