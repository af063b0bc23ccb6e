"""The child's side: pytest again, with the same arguments, for one test.

It leaves its reports in a folder as it goes, so that a crash loses none of them.
"""

from __future__ import annotations

import faulthandler
import os
import pickle
import sys
import warnings
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

_GRACE_SECONDS = 2  # for pytest-timeout to end the test in its own way first
_COLLECTION_SECONDS = 30
# What the host does for the whole run, and a child must not do again.
_OPTIONS: dict[str, object] = {
    **dict.fromkeys(("xmlpath", "pastebin", "debug", "numprocesses"), None),
    **dict.fromkeys(("usepdb", "trace", "cacheclear", "looponfail", "distload"), False),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip"), False),
    "stepwise_reset": False,
    "pyargs": False,
    "dist": "no",
    "tx": [],
    "log_file": os.devnull,
}
_CACHE_WRITERS = ("lfplugin", "nfplugin")


@dataclass
class Job:
    """What a child needs to run one test."""

    arguments: list[str]
    start_folder: Path  # where pytest was started, which its arguments are relative to
    file: Path
    names: list[str]  # of the classes around the test, and of the test
    folder: Path  # for the reports and the captured output
    basetemp: Path | None
    workerinput: object  # pytest-xdist's, if the host is one of its workers
    timeout: float | None  # pytest-timeout's, for the test

    @property
    def journal(self) -> Path:
        """The file to which the child appends its pickled reports."""
        return self.folder / "journal"


def names_of(item: pytest.Item) -> list[str]:
    """List the names that identify a test within its file."""
    chain = item.listchain()
    files = [index for index, node in enumerate(chain) if isinstance(node, pytest.File)]
    return [node.name for node in chain[files[-1] + 1 :]]


def run(job: Job) -> None:
    """Run pytest for the job's test."""
    os.chdir(job.start_folder)
    pytest.main(job.arguments, plugins=[_OneTest(job)])


class _OneTest:
    """The plugin that narrows the child's pytest to one test, and records what happens."""

    __name__ = "safeload-child"

    def __init__(self, job: Job) -> None:
        self._job = job
        self._stderr = os.dup(2)
        if job.timeout:  # until the test's own timer starts
            self._arm_watchdog(job.timeout + _COLLECTION_SECONDS)

    def _arm_watchdog(self, seconds: float) -> None:
        """End the process later, even inside a native call that holds the GIL."""
        faulthandler.dump_traceback_later(seconds, file=self._stderr, exit=True)

    def _record(self, kind: str, value: object) -> None:
        data = pickle.dumps((kind, value))
        with self._job.journal.open("ab") as journal:
            journal.write(data)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        vars(config.option).update(_OPTIONS, basetemp=self._job.basetemp)
        config.args = [str(self._job.file)]
        self._config = config
        if self._job.workerinput is not None:
            config.workerinput = self._job.workerinput  # type: ignore[attr-defined]
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        # The host prints the results. The child's are worth having only if the test never runs.
        if terminal := session.config.pluginmanager.get_plugin("terminalreporter"):
            terminal._tw._file = (self._job.folder / "terminal").open("w", 1, "utf-8")
        for name in _CACHE_WRITERS:
            if plugin := session.config.pluginmanager.get_plugin(name):
                session.config.pluginmanager.unregister(plugin)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, Any, Any]:
        collected = list(items)
        result = yield
        # The host has selected it, whatever a second selection says; and hooks may have named it.
        items[:] = [item for item in (*items, *collected) if names_of(item) == self._job.names][:1]
        return result

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        """Put named files under pytest's capture, which then outlive a crash."""
        if self._config.option.capture == "fd":
            for number, stream in ((1, sys.stdout), (2, sys.stderr)):
                with (self._job.folder / f"output{number}").open("w+b") as file:
                    os.dup2(file.fileno(), stream.fileno())
                    os.dup2(file.fileno(), number)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> Generator[None, Any, Any]:
        self._arm_watchdog(settings.timeout + _GRACE_SECONDS)
        return (yield)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, Any, Any]:
        faulthandler.cancel_dump_traceback_later()
        return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        try:
            self._record("report", data)
        except (pickle.PicklingError, TypeError, AttributeError):
            data["user_properties"] = [(k, str(v)) for k, v in data["user_properties"]]
            self._record("report", data)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":  # the host has seen the others itself
            seen = warning_message
            self._record(
                "warning", (str(seen.message), seen.category.__name__, seen.filename, seen.lineno)
            )

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self._record("exit", (excinfo.value.msg, excinfo.value.returncode))
        elif excinfo.type is KeyboardInterrupt:
            self._record("interrupt", None)
