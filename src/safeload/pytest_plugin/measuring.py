"""Extends the host's coverage measurement to a child.

The child writes a data file of its own beside the host's. pytest-cov combines all such files at
the end of the run, as does `coverage combine`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from typing import Any

import pytest

_OPTIONS = (
    *("data_file", "source", "source_pkgs", "include", "omit"),
    *("branch", "concurrency", "context"),
)
# Neither side sees all the code run, so each would give these warnings wrongly.
_PARTIAL_DATA_WARNINGS = ("no-data-collected", "module-not-imported", "module-not-measured")


def share_measurement() -> dict[str, Any] | None:
    """In the host, return the arguments for a child's `Coverage`. None if nothing would use it."""
    coverage_class = getattr(sys.modules.get("coverage"), "Coverage", None)
    coverage = coverage_class.current() if coverage_class else None
    if coverage is None or not coverage.get_option("run:parallel"):
        return None
    _expect_partial_data(coverage)
    arguments = {name: coverage.get_option(f"run:{name}") or None for name in _OPTIONS}
    arguments["config_file"] = coverage.config.config_file or False
    # With its default suffix, coverage treats two files as duplicates if their first saves match.
    arguments["data_suffix"] = f"safeload.{os.urandom(8).hex()}"
    return arguments


def _expect_partial_data(coverage: Any) -> None:
    disabled = {*coverage.get_option("run:disable_warnings"), *_PARTIAL_DATA_WARNINGS}
    coverage.set_option("run:disable_warnings", sorted(disabled))


class Measurement:
    """The plugin that measures in the child, in place of pytest-cov's."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        import coverage

        self._coverage = coverage.Coverage(**arguments)
        _expect_partial_data(self._coverage)
        self._coverage.start()

    def _enter_phase(self, item: pytest.Item, phase: str) -> None:
        if item.config.getoption("cov_context", None) == "test":
            self._coverage.switch_context(f"{item.nodeid}|{phase}")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Follow `--cov-context`."""
        self._enter_phase(item, "setup")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Follow `--cov-context`, and pytest-cov's `no_cover` mark and fixture."""
        self._enter_phase(item, "run")
        fixtures = getattr(item, "fixturenames", ())
        if not item.get_closest_marker("no_cover") and "no_cover" not in fixtures:
            return (yield)
        self._coverage.stop()
        try:
            return (yield)
        finally:
            self._coverage.start()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        """Follow `--cov-context`."""
        self._enter_phase(item, "teardown")

    def pytest_runtest_logfinish(self) -> None:
        """Save after each test, since the next one may crash."""
        self._coverage.save()

    def pytest_unconfigure(self) -> None:
        """Save what the last fixtures and hooks have run."""
        self._coverage.stop()
        self._coverage.save()
