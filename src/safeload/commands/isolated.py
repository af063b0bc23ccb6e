"""Calls functions in a fresh process, which has none of the host's libraries."""

from __future__ import annotations

import codecs
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ..base.causes import ChildDeath, StepError
from ..base.errors import ChildDiedError, SafeloadError
from ..base.text import printable, printable_lines
from ..engine import calls
from ..engine.mirror import Mirror
from ..engine.replica import Outcome
from ..engine.request import Request
from ..parent import SpawnedChild, Step, StepFailure
from ..steps import sending
from ..steps.link import Link

T = TypeVar("T")
Echo = Callable[[bytes, bytes], None]  # is given what arrives on a child's stdout and stderr

MAX_RESULT = 1 << 30
_STARTUP_SECONDS = 30
_OUTPUT_LINES = 12


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in a child. Its text is the traceback there."""


def call_in_fresh_process(
    function: Callable[..., T],
    arguments: Sequence[object],
    requests: Iterable[Request],
    timeout: float | None,
) -> T:
    """Load libraries in a new process, call a function there, and end the process."""
    name = getattr(function, "__qualname__", None) or repr(function)
    pickled = sending.pickled(partial(function, *arguments), f"{name} and its arguments")
    with FreshProcess(echo_to_own_streams()) as process:
        process.load(requests)
        result: T = process.call_pickled(pickled, name, timeout)
        return result


class FreshProcess:
    """A child with the host's module path and environment, which runs one call after another."""

    def __init__(self, echo: Echo | None = None, variables: Mapping[str, str] = {}) -> None:
        self._child = SpawnedChild(
            {**os.environ, **variables}, runs_python=True, limit=MAX_RESULT, echo=echo
        )
        self.pid = self._child.pid
        self._adoption: Step | None = sending.adoption()  # None once the process has it

    def __enter__(self) -> FreshProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.close()

    def load(self, requests: Iterable[Request]) -> None:
        """Load libraries in the process, without importing any of the user's modules there."""
        sealed = []
        for request in requests:
            check = sending.sealed(request.check) if request.check else None
            sealed.append(request._replace(check=check))
        if sealed:
            self.call(partial(_load_all, sealed), "loading the targets")

    def call(self, function: Callable[[], T], description: str, timeout: float | None = None) -> T:
        """Call a function in the process, and return or raise what the function does."""
        result: T = self.call_pickled(sending.pickled(function, description), description, timeout)
        return result

    def call_pickled(self, pickled: bytes, description: str, timeout: float | None) -> Any:
        """Do what `call` does, for a function from `sending.pickled`."""
        outcome = self.run(("call", pickled), timeout or math.inf)
        if outcome.failure:
            raise self._error_for(outcome.failure, outcome.output, description)
        return _unpack(outcome.values[0], description)

    def run(self, step: Step, timeout: float) -> Outcome:
        """Run one step in the process."""
        values: list[Any] = []
        failure = self._set_up()
        if failure is None:
            self._child.take_output()  # an earlier step printed this
            values, failure = self._child.run([step], timeout)
        return Outcome(values, failure, self._child.take_output(), self._child.take_events())

    def _set_up(self) -> StepFailure | None:
        adoption, self._adoption = self._adoption, None
        if adoption is None:
            return None
        _, failure = self._child.run([adoption], _STARTUP_SECONDS)
        return failure

    def start(self, function: Callable[[Link], None], description: str) -> None:
        """Start a function, which then exchanges messages with `send` and `receive`."""
        pickled = sending.pickled(function, description)
        failure = self._set_up()
        if failure:
            raise self._error_for(failure, self._child.take_output(), description)
        self._child.send([("converse", pickled)], _STARTUP_SECONDS)

    def send(self, message: object) -> None:
        """Send a message to the function that `start` has started."""
        self._child.send([("message", pickle.dumps(message))], _STARTUP_SECONDS)

    def receive(self, description: str, timeout: float = math.inf) -> Any:
        """Wait for that function's next message. At its end, return None or raise what it does."""
        answer = self._child.receive(timeout)
        if isinstance(answer, StepFailure):
            raise self._error_for(answer, self._child.take_output(), description)
        return _unpack(answer, description)

    def has_ended(self) -> bool:
        """Say whether the process is no longer running."""
        return self._child.has_ended()

    def exit(self, timeout: float) -> ChildDeath | None:
        """Have the process exit normally. Return how that went wrong, if it did."""
        return self._child.exit(timeout)

    def _error_for(self, failure: StepFailure, output: str, description: str) -> Exception:
        if isinstance(failure, StepError):  # the function or its result could not be pickled
            return TypeError(failure.text)
        summary = f"the process for {description} {failure.fate}"
        lines = [f"  | {line}" for line in _telling_lines(output) if line.strip()]
        text = printable_lines([summary, *lines])
        error = ChildDiedError(text, failure.signal, failure.exit_code, output)
        error._summary = printable(summary)
        return error


def _unpack(result: bytes, description: str) -> Any:
    """Return or raise what `python_steps.call` has pickled."""
    has_returned, packed, traceback = pickle.loads(result)
    try:
        value = pickle.loads(packed)
    except Exception as error:
        if has_returned:
            raise TypeError(f"cannot receive the result of {description}: {error!r}") from error
        last_line = traceback.splitlines()[-1]
        value = SafeloadError(
            f"{description} raised an exception that cannot be sent back: {last_line}"
        )
    if has_returned:
        return value
    raise value from RemoteTraceback(f"in the child process\n{traceback.rstrip()}")


def _telling_lines(output: str) -> list[str]:
    """Return the top of faulthandler's stack if the output has one, and else the last lines."""
    _, has_stack, stack = output.rpartition("Fatal Python error")
    frames = stack.partition("Extension modules")[0].splitlines()[1:]
    if has_stack and frames:
        return frames[:_OUTPUT_LINES]
    return output.splitlines()[-_OUTPUT_LINES:]


def _load_all(requests: list[Request]) -> None:
    with Mirror() as mirror:
        calls.load_all(requests, mirror)


def echo_to_own_streams() -> Echo:
    """Return a function that passes a child's output on to `sys.stdout` and `sys.stderr`."""
    decoders = [codecs.getincrementaldecoder("utf-8")("backslashreplace") for _ in range(2)]

    def echo(*chunks: bytes) -> None:
        for stream, decoder, chunk in zip((sys.stdout, sys.stderr), decoders, chunks, strict=True):
            if stream and chunk:
                with suppress(OSError, ValueError):  # a closed stream is not the function's fault
                    stream.write(decoder.decode(chunk).replace(os.linesep, "\n"))
                    stream.flush()

    return echo
