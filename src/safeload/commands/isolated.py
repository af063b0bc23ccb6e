"""Calls functions in a fresh process, which has none of the host's libraries."""

from __future__ import annotations

import codecs
import math
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from ..base import files, paths
from ..base.causes import ChildDeath, StepError
from ..base.errors import ChildDiedError, SafeloadError
from ..base.text import printable, printable_lines
from ..engine.children.pool import Pool
from ..engine.request import Request, parse_many, parse_seconds, parse_variables
from ..parent import MAX_RESULT, Child, Echo, Outcome, State, StepFailure, Waiting, never
from ..steps import Reply, calling
from ..steps.calling import Call, Link, Message, Result
from ..steps.mirroring import Adopt
from .load import load_all

Variables = Mapping[str, str | None]  # None unsets one

_STARTUP_SECONDS = 30
_OUTPUT_LINES = 12
_MAX_DUMP = 1 << 20
_LOADING = "loading the targets"
_START_OF_DUMP = re.compile("Fatal Python error|Windows fatal exception")
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "")


class RemoteTraceback(Exception):
    """The cause of an exception that was raised in a child. Its text is the traceback there."""


@dataclass(frozen=True)
class Recipe:
    """How a process for the user's functions is prepared."""

    targets: Any = ()  # as `load_all` takes them
    variables: Variables = field(default_factory=dict)
    initializer: PickledCall | None = None
    timeout: float = math.inf  # for each call

    @classmethod
    def parse(cls, load: Any, timeout: float | None, env: object = None) -> Recipe:
        """Check the caller's arguments. Raises TypeError or ValueError."""
        targets = list(load) if isinstance(load, Iterator) else load
        parse_many(targets)
        seconds = math.inf if timeout is None else parse_seconds(timeout, "timeout")
        return cls(targets, parse_variables(env), None, seconds)

    def start(self, is_cancelled: Callable[[], bool] = never) -> IsolatedProcess:
        """Start a process, load the targets there, and call the initializer."""
        process = IsolatedProcess(None, self.variables)
        process.child.waiting = process.child.waiting._replace(is_cancelled=is_cancelled)
        try:
            if self.targets:  # they are parsed there, since a variable may pin one
                process.call(PickledCall.of(_load_targets, (self.targets,), {}, _LOADING))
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
    Without `echo`, its output goes to this process's streams.
    """

    def __init__(self, echo: Echo | None, variables: Variables | None = None) -> None:
        changes = variables or {}
        environment = {
            key: value for key, value in (os.environ | changes).items() if value is not None
        }
        # A child copies the host's `sys.path`, which would override PYTHONPATH.
        first = map(os.fsencode, paths.split_list(changes.get("PYTHONPATH") or ""))
        adopt = Adopt.from_host()
        self._adopt = adopt._replace(path=(*first, *adopt.path))
        # On Windows, faulthandler also reports the exceptions that a healthy program handles.
        self._stack_file = files.new_temporary_path() if sys.platform == "win32" else ""
        self._output = _PassedOnOutput()
        self.child = Child.spawn(
            environment, runs_python=True, limit=MAX_RESULT, echo=echo or self._output.take
        )
        self.child.waiting = Waiting(counts_time_in_queue=True)

    def __enter__(self) -> IsolatedProcess:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Kill the process, and all that it has started."""
        self.child.close()
        with suppress(OSError):
            os.remove(self._stack_file)

    @property
    def is_usable(self) -> bool:
        """Whether the process has ended its last call, as far as this process knows."""
        return self.child.state is not State.BUSY

    def load(self, requests: Sequence[Request]) -> None:
        """Load libraries in the process, without importing any of the user's modules there."""
        if requests:
            self.call(PickledCall.of(_load, (requests,), {}, _LOADING))

    def call(
        self, call: PickledCall, timeout: float = math.inf, is_initializer: bool = False
    ) -> Any:
        """Call a function in the process, and return or raise what the function does."""
        self._set_up(call.description)
        outcome = self.child.run(
            [self._with_stack_file(Call(call.pickled, is_initializer=is_initializer))], timeout
        )
        if isinstance(outcome.failure, ChildDeath):
            output = outcome.output + self._last_stack()
            has_run = outcome.events or outcome.failure.status == "timeout"
            raise error_for(outcome.failure, output, call.description, bool(has_run))
        self._output.release()
        return result_of(outcome, call.description)

    def _with_stack_file(self, call: Call) -> Call:
        return call._replace(stack_file=os.fsencode(self._stack_file))

    def _last_stack(self) -> str:
        stacks = os.fsdecode(files.contents(self._stack_file)) if self._stack_file else ""
        return "".join(stacks.rpartition("Windows fatal exception")[1:])

    def start(self, function: Callable[[Link], None], description: str) -> None:
        """Start a function, which then exchanges values with `send` and `receive`."""
        call = Call(calling.pickled(function, description), takes_link=True)
        self._set_up(description)
        self.child.send([self._with_stack_file(call)], _STARTUP_SECONDS)

    def send(self, value: object) -> None:
        """Send a value to the function that `start` has started."""
        self.child.send([Message(pickle.dumps(value))], _STARTUP_SECONDS)

    def receive(self, description: str, timeout: float = math.inf) -> Any:
        """Wait for that function's next value. At its end, return None or raise what it does."""
        answer = self.child.receive(Result, self.child.deadline(timeout))
        if not isinstance(answer, Reply):
            raise error_for(answer, self.child.output + self._last_stack(), description)
        return _unpickle(answer, description)

    def _set_up(self, description: str) -> None:
        if self.child.state is State.NEW:
            outcome = self.child.run([self._adopt], _STARTUP_SECONDS)
            if outcome.failure:
                raise error_for(outcome.failure, outcome.output, description, has_run=False)


def _load(requests: Sequence[Request]) -> None:
    load_all(requests, Pool())


def _load_targets(targets: Any) -> None:
    _load(list(parse_many(targets).values()))


def result_of(outcome: Outcome, description: str) -> Any:
    """Return or raise what the function of a `Call` step has."""
    if outcome.failure:
        raise error_for(outcome.failure, outcome.output, description)
    return _unpickle(outcome.replies[-1][1], description)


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


def error_for(
    failure: StepFailure, output: str, description: str, has_run: bool = True
) -> Exception:
    """Return the exception for a step that has failed in the process."""
    if isinstance(failure, StepError):  # the function or its result could not be pickled
        return TypeError(failure.text)
    summary = f"the process for {description} {failure.ending}"
    lines = [f"  | {line}" for line in _lines_to_show(output) if line.strip()]
    text = printable_lines([summary, *lines])
    error = ChildDiedError(text, failure.signal, failure.exit_code, output)
    error._summary, error._has_run = printable(summary), has_run
    return error


def _lines_to_show(output: str) -> list[str]:
    """Return the last lines of the output, or else the user's frames from faulthandler's stack."""
    dump = _START_OF_DUMP.split(output)[1:]
    if not dump:
        return output.splitlines()[-_OUTPUT_LINES:]
    thread = dump[-1].rpartition("Current thread")[2].partition("\n\nThread ")[0]
    frames = [line for line in thread.splitlines() if line.startswith("  File ")]
    # Below the outermost frame of safeload's is only the command line that started the child.
    own = [number for number, frame in enumerate(frames) if _PACKAGE in frame]
    users = [frame for frame in frames[: own[-1] if own else None] if _PACKAGE not in frame]
    return users[:_OUTPUT_LINES]


class _PassedOnOutput:
    """Passes a child's output on, except faulthandler's stack. The exception has those frames."""

    def __init__(self) -> None:
        self._echo = echo_to_own_streams()
        self._withheld = b""

    def take(self, stdout: bytes, stderr: bytes) -> None:
        if self._withheld:
            self._withheld, stderr = self._withheld + stderr, b""
        else:
            stderr, start, rest = stderr.partition(b"Fatal Python error: ")
            self._withheld = start + rest
        self._echo(stdout, stderr)
        if len(self._withheld) > _MAX_DUMP:
            self.release()

    def release(self) -> None:
        """Pass on what was withheld. The child lives, so the stack was that of another process."""
        if self._withheld:
            self._echo(b"", self._withheld)
            self._withheld = b""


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
