"""The host's side of a child. It sends steps, enforces the deadline, and trusts nothing."""

from __future__ import annotations

import marshal
import os
import time
from _weakref import ref
from collections.abc import Callable, Sequence
from functools import partial

from .base.causes import ChildDeath, StepError
from .base.errors import SHORTAGES, ProbeUnavailableError
from .base.text import printable
from .steps import interpreter, wire
from .steps.protocol import EVENT, decode, greeting
from .system import process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

Step = tuple["Any", ...]  # a verb of `child_probe`, and its arguments
StepFailure = StepError | ChildDeath

MAX_MESSAGE = 1 << 20
MAX_OUTPUT = 8192
MAX_EVENTS = 100_000
MIN_START_SECONDS = 5  # a short timeout is meant for the library, not for Python's start
TICK = 0.05  # how soon a cancellation, or a death that closed no pipe, is noticed
_GRACE_SECONDS = 1  # for reading what is already in the pipe at the deadline


class Cancelled(BaseException):
    """The caller no longer wants the answer."""


def never() -> bool:
    """Return False. This is `is_cancelled` for a call that cannot be cancelled."""
    return False


def was_killed(failure: StepFailure | None) -> bool:
    """Say whether another process may have caused a failure."""
    if not isinstance(failure, ChildDeath):
        return False
    return process.was_killed((failure.signal, failure.exit_code))


class Replies:
    """Cuts a byte stream into replies. Anything that is not a reply raises ValueError."""

    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        self.events: list[Any] = []
        self._limit = limit
        self._received = bytearray()

    def feed(self, data: bytes) -> None:
        """Take in more of the stream."""
        self._received += data

    def next(self) -> tuple[str | None, Any] | None:
        """Return (None, value) or (error text, error number). None until a reply is complete."""
        while (message := wire.take_message(self._received, self._limit)) is not None:
            match wire.unpack(message):
                case [None, value]:
                    return None, value
                case [bytes(text), int() | None as code]:
                    return decode(text), code
                case [flag, event] if flag is EVENT and len(self.events) < MAX_EVENTS:
                    self.events.append(event)
                case _:
                    raise ValueError("a message is not a reply")
        return None


# Each process that is not closed yet, with a weak reference that closes it if its Child is freed.
_unclosed: dict[process.Process, object] = {}


def _close(child: process.Process, _reference: object = None) -> None:
    child.close()
    _unclosed.pop(child, None)


class Child:
    """A process that answers steps. `create` starts it.

    `limit` bounds the size of a reply. `echo` is given the child's stdout and stderr as they come.
    """

    def __init__(
        self,
        create: Callable[[process.Process], None],
        limit: int = MAX_MESSAGE,
        echo: Callable[[bytes, bytes], None] | None = None,
    ) -> None:
        self.is_cancelled: Callable[[], bool] = never
        self._replies = Replies(limit)
        self._echo = echo
        self._output = b""
        self._process = process.Process()
        # Ctrl-C can arrive just before a `close`, or before the caller has stored this object.
        _unclosed[self._process] = ref(self, partial(_close, self._process))
        try:
            create(self._process)
        except BaseException:
            self.close()
            raise
        self.pid = self._process.pid

    def close(self) -> None:
        """Kill the child and its descendants."""
        try:
            _close(self._process)
        except BaseException:
            _close(self._process)  # an interrupt must not leave the work half done
            raise

    def is_reachable(self) -> bool:
        """Say whether this process still has the child's pipes."""
        return self._process.is_reachable()

    def has_ended(self) -> bool:
        """Say whether the child is no longer running."""
        return self._process.ending() is not None

    def exit(self, timeout: float, libraries: Sequence[object] | None = None) -> ChildDeath | None:
        """Have an idle child exit normally. Return how that went wrong, if it did.

        Only the destructors of `libraries` run, or all for None; see `native.exit_normally`.
        """
        if not self.is_reachable():
            return None
        return self.send([("exit", libraries)], timeout) or self.await_exit(timeout)

    def await_exit(self, timeout: float) -> ChildDeath | None:
        """Wait for a child that is exiting. Return how that went wrong, if it did."""
        started = time.monotonic()
        answer = self.receive(timeout)
        has_answered = False
        while not isinstance(answer, ChildDeath):
            has_answered, answer = True, self.receive(timeout, started)
        # The status is None if other code has reaped the child. Then only the answer can tell.
        is_clean = answer.exit_code == 0 or (answer.exit_code is None and has_answered)
        return None if answer.status == "exited" and is_clean else answer

    def take_output(self) -> str:
        """Return the last few KiB that the child has printed since the previous call."""
        output, self._output = self._output, b""
        return output.decode(errors="replace")

    def take_events(self) -> list[Any]:
        """Return the events that the child has sent since the previous call."""
        events, self._replies.events = self._replies.events, []
        return events

    def run(self, steps: Sequence[Step], timeout: float) -> tuple[list[Any], StepFailure | None]:
        """Return the value of each step that passed, and how the next step failed if it did."""
        values: list[Any] = []
        death = self.send(steps, timeout)
        if death:
            return values, death
        started = time.monotonic()
        for _ in steps:
            answer = self.receive(timeout, started)
            if isinstance(answer, StepFailure):
                return values, answer
            values.append(answer)
        return values, None

    def send(self, steps: Sequence[Step], timeout: float) -> ChildDeath | None:
        """Hand over steps. Return the child's death, if that shows already."""
        self._process.send(marshal.dumps(list(steps)))
        return None

    def receive(self, timeout: float, started: float | None = None) -> Any:
        """Return the next step's value, or a StepFailure. An exit status is never success."""
        deadline = (started or time.monotonic()) + timeout
        try:
            while (reply := self._replies.next()) is None:
                death = self._wait(deadline, timeout)
                if death:
                    return death
        except ValueError as error:
            return ChildDeath("crashed", f"sent nonsense on its channel ({error})")
        error_text, value = reply
        return value if error_text is None else StepError(error_text, value)

    def _wait(self, deadline: float, timeout: float) -> ChildDeath | None:
        """Wait briefly for more of a reply. Return the child's death if no more can come."""
        if self.is_cancelled():
            raise Cancelled
        # The ending is checked before reading, so that the child's last reply is not missed.
        # End of file proves nothing, because a grandchild may hold the pipes.
        ending = self._process.ending()
        seconds_left = deadline - time.monotonic()
        has_read = self._read(0 if ending else min(max(seconds_left, 0), TICK))
        if has_read and seconds_left > -_GRACE_SECONDS:
            return None
        if ending and not has_read:
            if process.is_crash(ending):
                return ChildDeath("crashed", process.describe(ending), *ending)
            return ChildDeath("exited", process.describe(ending), *ending)
        if seconds_left <= 0:
            return ChildDeath("timeout", f"hung for {timeout:g} s")
        return None

    def _read(self, seconds: float) -> bool:
        """Take in what has arrived, and say whether any of that was on the channel."""
        data, stdout, stderr = self._process.receive(seconds)
        self._output = (self._output + stdout + stderr)[-MAX_OUTPUT:]
        if self._echo and (stdout or stderr):
            self._echo(stdout, stderr)
        self._replies.feed(data)
        return bool(data)


class SpawnedChild(Child):
    """A new Python that runs `child_probe`."""

    def __init__(
        self,
        environment: dict[str, str],
        *,
        runs_python: bool = False,
        limit: int = MAX_MESSAGE,
        echo: Callable[[bytes, bytes], None] | None = None,
    ) -> None:
        environment = dict(environment)
        command = interpreter.command(environment, runs_python)
        self._program = command[0]
        self._has_greeted = False
        try:
            super().__init__(lambda child: child.start(command, environment), limit, echo)
        except OSError as error:
            reason = error.strerror or str(error)
            raise self._unavailable(reason, is_shortage=error.errno in SHORTAGES) from error

    def send(self, steps: Sequence[Step], timeout: float) -> ChildDeath | None:
        """Hand over steps, and check a new child's greeting. Return the death if it was killed."""
        super().send(steps, timeout)
        if self._has_greeted:
            return None
        answer = self.receive(max(timeout, MIN_START_SECONDS))
        if isinstance(answer, ChildDeath):
            if was_killed(answer):
                return answer
            raise self._unavailable(f"it {answer.fate} before it answered")
        if answer != greeting():
            raise self._unavailable(f"it is {answer!r}, and the host is {greeting()!r}")
        self._has_greeted = True
        return None

    def _unavailable(self, reason: str, is_shortage: bool = False) -> ProbeUnavailableError:
        problem = f"cannot start a child with {self._program}: {reason}"
        last_line = self.take_output().strip().rpartition("\n")[2]
        if last_line:
            problem += f": {last_line}"
        if is_shortage:
            advice = "Out of processes, file descriptors or memory: free some, or raise the limit."
        elif not os.path.exists(__file__):  # as after a `setuid` or a `chroot`
            advice = "This process can no longer read safeload's files: give its user access."
        else:
            advice = "If that is no plain Python of the host's version, set SAFELOAD_PYTHON to one."
        return ProbeUnavailableError(f"{printable(problem)}\n  {advice}")
