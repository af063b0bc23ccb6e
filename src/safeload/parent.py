"""The host's side of a child: it sends steps, enforces the deadline and trusts nothing."""

from __future__ import annotations

import time

import msgpack

from . import interpreter
from ._util.record import Record
from ._util.text import printable
from .child_probe import greeting
from .errors import ProbeUnavailableError
from .system import process

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from ._hints import Status

Step = tuple["Any", ...]  # a verb of `child_probe`, and its arguments

MAX_MESSAGE = 1 << 20
MAX_OUTPUT = 8192
MIN_START_SECONDS = 5  # a short timeout is meant for the library, not for Python's start
TICK = 0.05  # how soon a cancellation, or a death that closed no pipe, is noticed


class Cancelled(BaseException):
    """The caller no longer wants the answer."""


class Failure(Record):
    """How a step went wrong. The status is None if the child lived, and sent an error."""

    status: Status | None
    text: str
    signal: int | None = None
    exit_code: int | None = None

    @property
    def killed(self) -> bool:
        return process.was_killed((self.signal, self.exit_code))


class Replies:
    """Cuts a byte stream into `[error, value]` replies. Anything else raises ValueError."""

    def __init__(self, limit: int = MAX_MESSAGE) -> None:
        # Unpacker allocates a container at its declared length, so lengths are capped too.
        self._unpacker = msgpack.Unpacker(
            max_buffer_size=limit, read_size=4096, max_array_len=8, max_map_len=0, max_ext_len=0
        )

    def feed(self, data: bytes) -> None:
        try:
            self._unpacker.feed(data)
        except msgpack.BufferFull:
            raise ValueError("a message is larger than the limit") from None

    def next(self) -> tuple[str | None, Any] | None:
        """The next reply, or None until all of it has arrived."""
        try:
            message = self._unpacker.unpack()
        except msgpack.OutOfData:
            return None
        except msgpack.UnpackException as error:
            raise ValueError(repr(error)) from None
        match message:
            case [None, value]:
                return None, value
            case [bytes(text), None]:
                return text.decode("utf-8", "surrogatepass"), None
        raise ValueError("a message is not a reply")


class Child:
    """A spawned Python that runs `child_probe`. `echo` is given its stdout and stderr."""

    def __init__(
        self,
        environment: dict[str, str],
        arguments: Sequence[str] = (),
        *,
        runs_python: bool = False,
        limit: int = MAX_MESSAGE,
        echo: Callable[[bytes, bytes], None] | None = None,
    ) -> None:
        self.cancelled: Callable[[], bool] = lambda: False
        self._replies = Replies(limit)
        self._echo = echo
        self._output = b""
        self._greeted = False
        environment = dict(environment)
        command = interpreter.command(environment, runs_python)
        self._program = command[0]
        try:
            self._process = process.Process(command, environment, list(arguments))
        except OSError as error:
            raise self._unavailable(error.strerror or str(error)) from error

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.close()

    def take_output(self) -> str:
        """The last few KiB that it printed since this was last called."""
        output, self._output = self._output, b""
        return output.decode(errors="replace")

    def send(self, steps: Sequence[Step], timeout: float) -> Failure | None:
        """Hand over `steps`, once a new child has shown what it is. Says so if it was killed."""
        self._process.send(msgpack.packb(steps))
        if self._greeted:
            return None
        said = self.receive(max(timeout, MIN_START_SECONDS))
        if isinstance(said, Failure):
            if said.killed:
                return said
            raise self._unavailable(f"it {said.text} before it answered")
        if said != greeting():
            raise self._unavailable(f"it is {said!r}, and the host is {greeting()!r}")
        self._greeted = True
        return None

    def run(self, steps: Sequence[Step], timeout: float) -> tuple[list[Any], Failure | None]:
        """The value of each step that passed, and how the next one failed if it did."""
        values: list[Any] = []
        failure = self.send(steps, timeout)
        started = time.monotonic()
        while not failure and len(values) < len(steps):
            answer = self.receive(timeout, started)
            if isinstance(answer, Failure):
                failure = answer
            else:
                values.append(answer)
        return values, failure

    def receive(self, timeout: float, started: float | None = None) -> Any:
        """The next step's value, or a Failure. Only a reply is success, never an exit status."""
        deadline = (started or time.monotonic()) + timeout
        try:
            while (reply := self._replies.next()) is None:
                if self.cancelled():
                    raise Cancelled
                # Asked before reading, so that what it said just before it ended is not missed.
                # End of file proves nothing: a grandchild may hold the pipes.
                ending, left = self._process.ending(), deadline - time.monotonic()
                if self._read(0 if ending else min(max(left, 0), TICK)):
                    if left > -1:  # what is already here counts, but not an endless trickle
                        continue
                elif ending:
                    status: Status = "crashed" if process.is_crash(ending) else "exited"
                    return Failure(status, process.describe(ending), *ending)
                if left <= 0:
                    return Failure("timeout", f"hung for {timeout:g} s")
        except ValueError as error:
            return Failure("crashed", f"sent nonsense on its channel ({error})")
        error_text, value = reply
        return value if error_text is None else Failure(None, error_text)

    def _read(self, seconds: float) -> bool:
        """Take in what has arrived, and say whether any of it was on the channel."""
        data, out, err = self._process.receive(seconds)
        self._output = (self._output + out + err)[-MAX_OUTPUT:]
        if self._echo and (out or err):
            self._echo(out, err)
        self._replies.feed(data)
        return bool(data)

    def _unavailable(self, reason: str) -> ProbeUnavailableError:
        last_words = self.take_output().strip().rpartition("\n")[2]
        return ProbeUnavailableError(
            printable(f"cannot start a child with {self._program}: {reason}")
            + (f": {printable(last_words)}" if last_words else "")
            + "\n  If that is not a plain Python of the host's version, set SAFELOAD_PYTHON to one."
        )
