"""The host's side: decides which process runs a marked test, and when that process ends."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile, takewhile
from typing import Any

import pytest

from ..base.errors import ChildDiedError, NotFoundError, SafeloadError
from .marker import Marker, marks_of
from .process import PytestProcess
from .relay import Relay, fail_plainly

_PLUGIN_NAME = "safeload-host"


def run_in_child(item: pytest.Item, nextitem: pytest.Item | None, timeout: float | None) -> None:
    """Take the place of pytest's run protocol for one marked test."""
    plugins = item.config.pluginmanager
    if not plugins.has_plugin(_PLUGIN_NAME):
        plugins.register(_Host(), _PLUGIN_NAME)
    host: Any = plugins.get_plugin(_PLUGIN_NAME)
    host.run(item, nextitem, timeout)


@dataclass
class _Group:
    """Tests that share a process: those of one module with equal marks, or one test alone."""

    marks: list[pytest.Mark]
    marker: Marker
    process: PytestProcess | None = None
    start_error: Exception | None = None  # not retried for each test, since it may be a timeout


class _Host:
    """The plugin that keeps the current module's shared processes."""

    def __init__(self) -> None:
        self._groups: list[_Group] = []

    def run(self, item: pytest.Item, nextitem: pytest.Item | None, timeout: float | None) -> None:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        relay = Relay(item)
        if relay.apply_skip_marks():
            try:
                group = self._group_of(item)
            except (TypeError, ValueError, SafeloadError) as error:
                relay.reject(str(error))
            else:
                _run_in_group(group, item, _following(group, item, nextitem), timeout, relay)
        relay.finish(partial(self._tear_down_marked, item, nextitem, relay))
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _group_of(self, item: pytest.Item) -> _Group:
        marks = marks_of(item)
        for group in self._groups:
            if group.marks == marks:
                return group
        group = _Group(marks, Marker(marks))
        if group.marker.is_shared:
            self._groups.append(group)
        return group

    def _tear_down_marked(
        self, item: pytest.Item, nextitem: pytest.Item | None, relay: Relay
    ) -> None:
        try:
            # The previous test left up the fixtures that it shares with this one.
            item.session._setupstate.teardown_exact(nextitem)
        finally:
            self._after_test(item, nextitem, relay)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, Any, Any]:
        """Run `_after_test` for an unmarked test too, which may be the last of its module."""
        try:
            return (yield)
        finally:
            self._after_test(item, nextitem, Relay(item))

    def _after_test(self, item: pytest.Item, nextitem: pytest.Item | None, relay: Relay) -> None:
        """End the shared processes after a module's last test.

        As in plain pytest, errors in the teardown of the module's fixtures are reported on that
        test.
        """
        is_stopping = item.session.shouldfail or item.session.shouldstop
        if is_stopping or nextitem is None or nextitem.path != item.path:
            while self._groups:
                _finish(self._groups.pop(), relay)
        if relay.late_failures:
            fail_plainly("\n\n".join(relay.late_failures))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """End the processes that an interrupted run has left."""
        for group in self._groups:
            relay = Relay(session.items[-1])
            _finish(group, relay)
            for failure in relay.late_failures:  # no test is left to report them on
                print(f"\nerror in a fixture's teardown: {failure}", file=sys.stderr)


def _following(
    group: _Group, item: pytest.Item, nextitem: pytest.Item | None
) -> pytest.Item | None:
    """Return the next test that will probably run in the same process."""
    if not group.marker.is_shared or nextitem is None:
        return None
    # Under pytest-xdist, the tests after `nextitem` may go to other workers.
    remaining = dropwhile(lambda each: each is not nextitem, item.session.items)
    for later in takewhile(lambda each: each.path == item.path, remaining):
        if marks_of(later) == group.marks:
            return later
    return None


def _run_in_group(
    group: _Group,
    item: pytest.Item,
    following: pytest.Item | None,
    timeout: float | None,
    relay: Relay,
) -> None:
    if group.process and group.process.has_died_idle:  # not this test's fault, so start another
        _finish(group, relay)
    if group.process is None and group.start_error is None:
        try:
            group.process = PytestProcess(group.marker.recipe, item, timeout)
        except (SafeloadError, TypeError, OSError) as error:
            group.start_error = error
    if group.process is None:
        _report_start_error(group.start_error, item, relay)
        return
    try:
        _run_in_process(group.process, item, following, relay)
    finally:
        if not group.process.is_idle:
            group.process.close()
            group.process = None


def _report_start_error(error: Exception | None, item: pytest.Item, relay: Relay) -> None:
    if not isinstance(error, NotFoundError):
        relay.fail(_describe(error))
    elif item.config.getoption("safeload_strict"):
        relay.fail(str(error))
    else:
        relay.skip(error._summary)


def _run_in_process(
    process: PytestProcess, item: pytest.Item, following: pytest.Item | None, relay: Relay
) -> None:
    try:
        failure = _relay_messages(process, process.run(item, following), relay)
    except KeyboardInterrupt:
        process.interrupt()
        raise
    if relay.stop:
        raise relay.stop
    if failure and relay.is_complete:
        relay.late_failures.append(failure)
    elif failure:
        relay.fail(failure, process.captured_output())
    elif not relay.is_complete:
        relay.not_run(process.own_output())


def _finish(group: _Group, relay: Relay) -> None:
    """Have a group's process tear down its fixtures and exit."""
    process, group.process = group.process, None
    if process:
        with process:
            failure = _relay_messages(process, process.finish(), relay)
        if failure:
            relay.late_failures.append(failure)


def _relay_messages(
    process: PytestProcess, messages: Iterator[tuple[str, Any]], relay: Relay
) -> str | None:
    """Pass on a process's messages. Return a description of the error that ended them, if any."""
    try:
        for kind, value in messages:
            relay.handle(kind, value)
    except ChildDiedError as error:
        return process.describe_death(error)
    except Exception as error:  # fail this test, and not the whole run
        return _describe(error)
    return None


def _describe(error: object) -> str:
    return f"{type(error).__name__}: {error}"
