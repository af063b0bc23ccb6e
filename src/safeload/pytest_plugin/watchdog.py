"""Enforces pytest-timeout's limit in a child, even inside a native call that holds the GIL."""

from __future__ import annotations

import faulthandler
import math
import os
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

_GRACE_SECONDS = 2  # for pytest-timeout to end the test in its own way first
_COLLECTION_SECONDS = 30


class Watchdog:
    """The plugin that ends the process, with a stack, a little after a test's time is up."""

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
        """Give work outside any test as long as the last test had."""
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
