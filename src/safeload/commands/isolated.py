"""Calls functions in a fresh process, which has none of the host's libraries."""

from __future__ import annotations

import codecs
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from ..base.causes import StepError
from ..base.errors import ChildDiedError, SafeloadError
from ..base.text import printable, printable_lines
from ..engine.pool import Pool
from ..engine.request import Request
from ..parent import MAX_RESULT, Child, Echo, Outcome, State, StepFailure
from ..steps import Reply, calling
from ..steps.calling import Call, Link, Message, Result
from ..steps.mirroring import Adopt
from .load import load_all

T = TypeVar("T")

_STARTUP_SECONDS = 30
_OUTPUT_LINES = 12


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in a child. Its text is the traceback there."""


def run_isolated(
    function: Callable[..., T],
    arguments: Sequence[object],
    requests: Iterable[Request],
    timeout: float | None,
) -> T:
    """Load libraries in a new process, call a function there, and end the process."""
    name = getattr(function, "__qualname__", None) or repr(function)
    call = Call(calling.pickled(partial(function, *arguments), f"{name} and its arguments"))
    with IsolatedProcess(echo_to_own_streams()) as process:
        process.load(requests)
        result: T = process.call(call, name, timeout or math.inf)
        return result


class IsolatedProcess:
    """A child with the host's module path and present variables, which runs the user's functions.

    It needs no mirror: nothing is replayed, and a function must never be run a second time.
    """

    def __init__(self, echo: Echo) -> None:
        self._adopt = Adopt.from_host()
        self.child = Child.spawn(dict(os.environ), runs_python=True, limit=MAX_RESULT, echo=echo)

    def __enter__(self) -> IsolatedProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self.child.close()

    def load(self, requests: Iterable[Request]) -> None:
        """Load libraries in the process, without importing any of the user's modules there."""
        to_send = [
            each._replace(check=calling.kept_pickled(each.check)) if each.check else each
            for each in requests
        ]
        if to_send:
            description = "loading the targets"
            self.call(Call(calling.pickled(partial(_load, to_send), description)), description)

    def call(self, call: Call, description: str, timeout: float = math.inf) -> Any:
        """Call a function in the process, and return or raise what the function does."""
        self._set_up(description)
        return result_of(self.child.run([call], timeout), description)

    def start(self, function: Callable[[Link], None], description: str) -> None:
        """Start a function, which then exchanges values with `send` and `receive`."""
        call = Call(calling.pickled(function, description), takes_link=True)
        self._set_up(description)
        self.child.send([call], _STARTUP_SECONDS)

    def send(self, value: object) -> None:
        """Send a value to the function that `start` has started."""
        self.child.send([Message(pickle.dumps(value))], _STARTUP_SECONDS)

    def receive(self, description: str, timeout: float = math.inf) -> Any:
        """Wait for that function's next value. At its end, return None or raise what it does."""
        answer = self.child.receive(Result, timeout)
        if not isinstance(answer, Reply):
            raise error_for(answer, self.child.output, description)
        return _unpickle(answer, description)

    def _set_up(self, description: str) -> None:
        if self.child.state is State.NEW:
            outcome = self.child.run([self._adopt], _STARTUP_SECONDS)
            if outcome.failure:
                raise error_for(outcome.failure, outcome.output, description)


def _load(requests: list[Request]) -> None:
    load_all(requests, Pool())


def result_of(outcome: Outcome, description: str) -> Any:
    """Return or raise what the function of a `Call` step has."""
    if outcome.failure:
        raise error_for(outcome.failure, outcome.output, description)
    return _unpickle(outcome.replies[-1][1], description)


def _unpickle(result: Reply, description: str) -> Any:
    assert isinstance(result, Result)
    try:
        value = pickle.loads(result.pickled)
    except Exception as error:
        if result.traceback is None:
            raise TypeError(f"cannot receive the result of {description}: {error!r}") from error
        last_line = result.traceback.splitlines()[-1]
        value = SafeloadError(
            f"{description} raised an exception that cannot be sent back: {last_line}"
        )
    if result.traceback is None:
        return value
    raise value from RemoteTraceback(f"in the child process\n{result.traceback.rstrip()}")


def error_for(failure: StepFailure, output: str, description: str) -> Exception:
    """Return the exception for a step that has failed in the process."""
    if isinstance(failure, StepError):  # the function or its result could not be pickled
        return TypeError(failure.text)
    summary = f"the process for {description} {failure.ending}"
    lines = [f"  | {line}" for line in _lines_to_show(output) if line.strip()]
    text = printable_lines([summary, *lines])
    error = ChildDiedError(text, failure.signal, failure.exit_code, output)
    error._summary = printable(summary)
    return error


def _lines_to_show(output: str) -> list[str]:
    """Return the top of faulthandler's stack if the output has one, and else the last lines."""
    _, has_stack, stack = output.rpartition("Fatal Python error")
    frames = stack.partition("Extension modules")[0].splitlines()[1:]
    if has_stack and frames:
        return frames[:_OUTPUT_LINES]
    return output.splitlines()[-_OUTPUT_LINES:]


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
