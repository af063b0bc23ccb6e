"""Calls functions in a fresh process, which has none of the host's libraries."""

from __future__ import annotations

import codecs
import math
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from io import FileIO
from typing import Any, NamedTuple

from ..base import files, paths
from ..base.causes import StepError
from ..base.errors import ChildDiedError, SafeloadError
from ..base.text import printable, printable_lines
from ..engine.children.pool import Pool
from ..engine.request import Request, parse_many, parse_seconds, parse_variables
from ..parent import MAX_RESULT, Child, Echo, State, StepFailure, Waiting, never
from ..steps import Reply, calling
from ..steps.calling import Call, Link, Message, Result
from ..steps.mirroring import Adopt
from ..tracing.stacks import read_dump
from .load import load_all

Variables = Mapping[str, str | None]  # None unsets one

_STARTUP_SECONDS = 30
_OUTPUT_LINES = 12
_WINDOWS_SIGNAL_STATUS = 3  # the C runtime exits with this after `abort` or `raise`
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "")


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in a child. Its text is the traceback there."""


@dataclass(frozen=True)
class Recipe:
    """How a process for the user's functions is prepared."""

    targets: Any = ()  # as `load_all` takes them. The process parses them, with its own variables
    variables: Variables = field(default_factory=dict)
    initializer: PickledCall | None = None
    timeout: float = math.inf  # for each call
    requests: Sequence[Request] = ()  # more targets, which the host has parsed

    @classmethod
    def parse(cls, load: Any, timeout: float | None, env: object = None) -> Recipe:
        """Check the caller's arguments. Raises TypeError or ValueError."""
        targets = list(load) if isinstance(load, Iterator) else load
        parse_many(targets)
        seconds = math.inf if timeout is None else parse_seconds(timeout, "timeout")
        return cls(targets, parse_variables(env), None, seconds)

    def start(
        self, is_cancelled: Callable[[], bool] = never, echo: Echo | None = None
    ) -> IsolatedProcess:
        """Start a process, load the targets there, and call the initializer."""
        process = IsolatedProcess(self.variables, is_cancelled, echo or echo_to_own_streams())
        try:
            if self.targets or self.requests:
                arguments = self.targets, self.requests
                process.call(PickledCall.of(_load, arguments, {}, "loading the targets"))
            if self.initializer:
                process.call(self.initializer, self.timeout, is_initializer=True)
        except BaseException:
            process.close()
            raise
        return process


class PickledCall(NamedTuple):
    """A function with its arguments, ready to be sent."""

    pickled: bytes
    description: str

    @classmethod
    def of(
        cls,
        function: Any,
        args: Iterable[object],
        kwargs: Mapping[str, object],
        description: str = "",
    ) -> PickledCall:
        """Pickle a call. Raises TypeError if that is impossible."""
        if not callable(function):
            raise TypeError(f"a function is needed, not {function!r}")
        inner = getattr(function, "func", function)
        name = description or getattr(inner, "__qualname__", type(inner).__name__)
        call = partial(function, *args, **kwargs)
        return cls(calling.pickled(call, f"{name} and its arguments"), name)


def run_isolated(call: PickledCall, recipe: Recipe) -> Any:
    """Prepare a new process, make one call there, and end the process."""
    with recipe.start() as process:
        return process.call(call, recipe.timeout)


class IsolatedProcess:
    """A child with the host's module path and present variables, which runs the user's functions.

    It needs no mirror: nothing is replayed, and a function must never be run a second time.
    """

    def __init__(self, variables: Variables, is_cancelled: Callable[[], bool], echo: Echo) -> None:
        environment = {
            key: value for key, value in (os.environ | variables).items() if value is not None
        }
        # A child copies the host's `sys.path`, which would override PYTHONPATH.
        first = map(os.fsencode, paths.split_list(variables.get("PYTHONPATH") or ""))
        adopt = Adopt.from_host()
        self._adopt = adopt._replace(path=(*first, *adopt.path))
        # faulthandler's stack belongs in the exception, and not in the output that is passed on.
        # The child removes the file's name at once, so that a host which is killed leaves nothing.
        self._stack_file = os.fsencode(files.new_temporary_path())
        self._stacks: FileIO | None = None
        self.child = Child.spawn(environment, runs_python=True, limit=MAX_RESULT, echo=echo)
        self.child.waiting = Waiting(is_cancelled, counts_time_in_queue=True)

    def __enter__(self) -> IsolatedProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kill the process, and all that it has started."""
        self.child.close()
        if self._stacks:
            self._stacks.close()
        with suppress(OSError):
            os.remove(self._stack_file)

    @property
    def is_usable(self) -> bool:
        """Whether the process has ended its last call, as far as this process knows."""
        return self.child.state is not State.BUSY

    def call(
        self, call: PickledCall, timeout: float = math.inf, is_initializer: bool = False
    ) -> Any:
        """Call a function in the process, and return or raise what the function does."""
        step = Call(call.pickled, self._stack_file, is_initializer=is_initializer)
        self._set_up(call.description)
        outcome = self.child.run([step], timeout)
        if outcome.failure:
            raise self.error_for(outcome.failure, call.description, has_run=bool(outcome.events))
        return _unpickle(outcome.replies[-1][1], call.description)

    def start(self, function: Callable[[Link], None], description: str) -> None:
        """Start a function, which then exchanges values with `send` and `receive`."""
        step = Call(calling.pickled(function, description), self._stack_file, takes_link=True)
        self._set_up(description)
        self.child.send([step], _STARTUP_SECONDS)

    def send(self, value: object) -> None:
        """Send a value to the function that `start` has started."""
        self.child.send([Message(pickle.dumps(value))], _STARTUP_SECONDS)

    def receive(self, description: str, timeout: float = math.inf) -> Any:
        """Wait for that function's next value. At its end, return None or raise what it does."""
        answer = self.child.receive(Result, self.child.deadline(timeout))
        if not isinstance(answer, Reply):
            raise self.error_for(answer, description)
        return _unpickle(answer, description)

    def _set_up(self, description: str) -> None:
        if self.child.state is State.NEW:
            with suppress(OSError):  # the stack then goes to the output
                self._stacks = FileIO(self._stack_file, "x+", opener=partial(os.open, mode=0o600))
            outcome = self.child.run([self._adopt], _STARTUP_SECONDS)
            if outcome.failure:
                raise self.error_for(outcome.failure, description, has_run=False)

    def error_for(self, failure: StepFailure, description: str, has_run: bool = True) -> Exception:
        """Return the exception for a step that has failed in the process."""
        if isinstance(failure, StepError):  # the function or its result could not be pickled
            return TypeError(failure.text)
        # A fork may have written there too. So may an exception that Windows code has handled.
        is_windows_signal = sys.platform == "win32" and failure.exit_code == _WINDOWS_SIGNAL_STATUS
        is_crash = failure.status == "crashed" or is_windows_signal
        dump = os.fsdecode(self._stacks.readall()) if is_crash and self._stacks else ""
        summary = f"the process for {description} {failure.ending}"
        output = self.child.output + dump
        lines = _lines_to_show(output)
        text = printable_lines([summary, *[f"  | {line}" for line in lines if line.strip()]])
        error = ChildDiedError(text, failure.signal, failure.exit_code, output)
        error._summary = printable(summary)
        error._has_run = has_run or failure.status == "timeout"
        return error


def _load(targets: Any, requests: Sequence[Request]) -> None:
    load_all([*parse_many(targets).values(), *requests], Pool())


def _unpickle(result: Reply, description: str) -> Any:
    assert isinstance(result, Result)
    try:
        value = calling.unpickled(result.data)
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


def _lines_to_show(output: str) -> list[str]:
    """Return the user's frames from faulthandler's stack, or else the last lines of the output."""
    fault, stack = read_dump(output)
    if not fault:
        return output.splitlines()[-_OUTPUT_LINES:]
    frames = stack.python
    # Below the outermost frame of safeload's is only the command line that started the child.
    own = [number for number, frame in enumerate(frames) if frame.file.startswith(_PACKAGE)]
    return [
        f'  File "{frame.file}", line {frame.line} in {frame.function}'
        for frame in frames[: own[-1] if own else None]
        if not frame.file.startswith(_PACKAGE)
    ][:_OUTPUT_LINES]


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
