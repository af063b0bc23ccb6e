"""A fresh process that runs pytest for one marked test, or for several of one module."""

from __future__ import annotations

import math
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from ..base.errors import ChildDiedError
from ..commands import isolated
from ..parent import was_killed
from . import STDERR, STDOUT, TERMINAL, Job, RunTest, child, logs, measuring, names_of

_MAX_OUTPUT = 1 << 20
_EXIT_SECONDS = 2  # for `atexit` handlers and destructors
_INTERRUPT_SECONDS = 10  # for tearing down after Ctrl-C
_RESOLVED_OPTIONS = ("randomly_seed",)  # plugins choose these anew in each process
# Matches pytest's own frames in faulthandler's stack: the innermost hook call, and its callers.
_PYTEST_FRAMES = re.compile(r'^  File ".*[/\\]pluggy[/\\].*\n(  File .*\n)*', re.MULTILINE)


class PytestProcess(ExitStack):
    """The host's handle on a child that runs pytest. `close` kills the child.

    The constructor loads the marker's targets in the child, and raises what `load_all` would.
    """

    def __init__(self, recipe: isolated.Recipe, item: pytest.Item, timeout: float | None) -> None:
        super().__init__()
        self.is_idle = False  # whether the process waits for another test
        self._config = item.config
        self._description = item.name
        self._stderr = b""
        self._echo = isolated.echo_to_own_streams()
        with ExitStack() as stack:
            folder = tempfile.TemporaryDirectory(prefix="safeload-", ignore_cleanup_errors=True)
            self._folder = Path(stack.enter_context(folder))
            self._process = stack.enter_context(recipe.start(echo=self._take_output))
            self._process.start(partial(child.run, self._job(item, timeout)), item.name)
            self.push(stack.pop_all())

    def _job(self, item: pytest.Item, timeout: float | None) -> Job:
        config = self._config
        arguments = list(config.invocation_params.args)
        if config.pluginmanager.has_plugin("_cov"):  # it would erase the host's data
            arguments.insert(0, "--no-cov")
        # The child's basetemp is under the host's, so `tmp_path` is kept and cleaned as usual.
        factory = getattr(config, "_tmp_path_factory", None)
        return Job(
            arguments=arguments,
            options={
                key: value for key, value in vars(config.option).items() if key in _RESOLVED_OPTIONS
            },
            start_folder=config.invocation_params.dir,
            file=item.path,
            folder=self._folder,
            basetemp=factory.mktemp("safeload") if factory else None,
            workerinput=getattr(config, "workerinput", None),
            timeout=timeout,
            coverage=measuring.share_measurement(),
            log_handlers=logs.handlers_in_use(config),
        )

    def _take_output(self, stdout: bytes, stderr: bytes) -> None:
        self._stderr = (self._stderr + stderr)[-_MAX_OUTPUT:]
        if self._config.option.capture in ("no", "tee-sys"):
            self._echo(stdout, stderr)

    @property
    def has_died_idle(self) -> bool:
        """Whether the process has ended while it waited for another test."""
        return self.is_idle and self._process.child.has_ended()

    def run(self, item: pytest.Item, following: pytest.Item | None) -> Iterator[tuple[str, Any]]:
        """Run a test, and yield the child's messages. Without `following`, the process ends."""
        self._description = item.name
        return self._exchange(RunTest(names_of(item), names_of(following) if following else None))

    def finish(self) -> Iterator[tuple[str, Any]]:
        """Have an idle process tear down its fixtures, and yield its messages."""
        self._description = f"the module's shared tests, after {self._description},"
        return self._exchange(None)

    def _exchange(self, command: RunTest | None) -> Iterator[tuple[str, Any]]:
        if self.is_idle:  # what has been read so far belongs to earlier tests
            self._stderr = b""
        self.is_idle = False
        self._process.send(command)
        while message := self._process.receive(self._description):
            if message[0] == "idle":
                self.is_idle = True
                return
            if message[0] == "ending":
                self._await_end(math.inf)
                break
            yield message
        # A thread or a handler that is slow to end is no crash.
        death = self._process.child.exit(_EXIT_SECONDS)
        if death and death.status == "crashed" and not was_killed(death):
            at_exit = death._replace(ending=f"{death.ending} at exit")
            raise self._process.error_for(at_exit, self._description)

    def _await_end(self, seconds: float) -> None:
        """Wait for pytest to return. Ignore errors: its last hooks may need the host's state."""
        deadline = time.monotonic() + seconds
        with suppress(Exception):
            while self._process.receive(self._description, deadline - time.monotonic()):
                pass

    def interrupt(self) -> None:
        """Pass Ctrl-C on, so that fixtures are torn down. Windows cannot signal one process."""
        if sys.platform != "win32" and not self._process.child.has_ended():
            os.kill(self._process.child.pid, signal.SIGINT)
            self._await_end(_INTERRUPT_SECONDS)

    def describe_death(self, error: ChildDiedError) -> str:
        """Say how the process ended, with the stacks that it printed."""
        stack = self._stderr.decode(errors="replace").partition("Extension modules")[0]
        stack = _PYTEST_FRAMES.sub("", stack)
        # pytest-timeout's thread method prints to the terminal before it ends the process.
        _, banner, stacks = self._text_of(TERMINAL).partition("+ Timeout +")
        summary = error._summary
        if banner or "Timeout (" in stack:  # faulthandler prints this
            summary = f"the process for {self._description} timed out"
        return f"{summary}\n\n{stack or error.output}{banner}{stacks}"

    def own_output(self) -> str:
        """Return what pytest itself has printed."""
        return self._text_of(TERMINAL) + self._stderr.decode(errors="replace")

    def captured_output(self) -> dict[str, str]:
        """Return what the interrupted phase of a test had printed, by the stream's name."""
        return {name: self._text_of(name) for name in (STDOUT, STDERR)}

    def _text_of(self, name: str) -> str:
        file = self._folder / name
        return file.read_text("utf-8", "replace") if file.exists() else ""
