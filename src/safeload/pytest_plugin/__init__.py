"""Runs a test that has the `safeload` marker in a fresh process.

The pytest hooks that call this package are in `_safeload_pytest`. In the host, `marker` parses the
test's marks, `host` picks a `process` for the test, and `relay` reports the results. In that
process, `child` runs pytest again. `logs` and `measuring` carry logging and coverage across.

This file defines the protocol. The child starts with a `Job`. The host then sends a `RunTest` for
each test, or None to end the child. The child sends `(kind, value)` pairs:

    report       a test report, as `pytest_report_to_serializable` gives it
    warning      the text, category name, file and line of a warning
    log          see `logs.Forwarder`
    uncollected  "skipped" or "failed", and the reason, if the module could not be collected
    failure      the error of a fixture that was torn down after its last test had ended
    exit         the arguments of `pytest.exit`
    interrupt    None: the test raised KeyboardInterrupt
    idle         None: the test is over, and the child waits for another
    ending       None: all fixtures are torn down, so nothing that follows concerns a test
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import pytest

Names = tuple[str, ...]

# The files in a job's folder: what pytest itself prints, and the output of the running phase.
TERMINAL, STDOUT, STDERR = "terminal", "stdout", "stderr"


class Job(NamedTuple):
    """What a child needs to collect the tests of one file."""

    arguments: list[str]
    options: dict[str, object]  # values that a plugin chose at random, such as a seed
    start_folder: Path  # where pytest was started, which its arguments are relative to
    file: Path
    folder: Path  # for output that must outlive a crash
    basetemp: Path | None
    workerinput: object  # pytest-xdist's, if the host is one of its workers
    timeout: float | None  # pytest-timeout's, for the first test
    coverage: dict[str, Any] | None  # the arguments of `coverage.Coverage`, if the host measures
    log_handlers: list[str]  # see `logs.handlers_in_use`


class RunTest(NamedTuple):
    """One test to run."""

    test: Names
    following: Names | None  # pytest's `nextitem`. None ends the process after this test


def names_of(item: pytest.Item) -> Names:
    """Return the names that identify a test within its file: its classes' and its own."""
    chain = item.listchain()
    files = [index for index, node in enumerate(chain) if isinstance(node, pytest.File)]
    return tuple(node.name for node in chain[files[-1] + 1 :])
