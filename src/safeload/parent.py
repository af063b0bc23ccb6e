"""The host's side of a child. It starts the child, enforces deadlines, and trusts nothing."""

from __future__ import annotations

import enum
import functools
import marshal
import os
import sys
import time
import types
import typing
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from .base import files, paths
from .base.causes import ChildDeath, StepError
from .base.errors import SHORTAGES, ProbeUnavailableError
from .base.modules import import_privately
from .base.record import Record
from .base.text import printable
from .steps import DEPTH_VARIABLE, WITHHELD_PREFIX, Bulky, Failed, Greeting, Reply, Step, greeting
from .steps.mirroring import Destructors, Exit
from .system import machine, process

# msgpack's pure-Python decoder. Its extension module would be native code that no child has tried.
_msgpack = import_privately("msgpack", "fallback")

StepFailure = StepError | ChildDeath
Echo = Callable[[bytes, bytes], None]  # is given what arrives on a child's stdout and stderr

MAX_REPLY = 1 << 20
MAX_RESULT = 1 << 30  # for a reply that has a function's result
MAX_OUTPUT = 8192
MAX_EVENTS = 100_000
MAX_DEPTH = 6  # children of children; a marked test that isolates a function that loads needs 3
MIN_START_SECONDS = 5  # a short timeout is meant for the library, not for Python's start
_MAX_FIELDS, _MAX_ITEMS = 24, 1 << 16  # of a map and of an array in a reply
_SHORT_MESSAGE = 100
_BYTES_TAG, _HEADER_SIZE = b"\xc6", 5
_TICK = 0.05  # how soon a cancellation, or a death that closed no pipe, is noticed
_MAX_SLOWDOWN = 20  # how many times its timeout a step may take on a busy machine
_GRACE_SECONDS = 1  # for reading what is already in the pipe at the deadline


class Cancelled(BaseException):
    """The caller no longer wants the answer."""


def never() -> bool:
    """Return False. This is `is_cancelled` for a call that cannot be cancelled."""
    return False


class Waiting(Record):
    """How the host waits for a child."""

    is_cancelled: Callable[[], bool] = staticmethod(never)
    # A child that only waits for a processor has not hung. `load` promises time on the clock.
    counts_time_in_queue: bool = False


class Deadline:
    """A time limit that starts now. It leaves out the time that `pid` waits for a processor."""

    def __init__(self, timeout: float, pid: int | None) -> None:
        self.timeout = timeout
        self._pid = pid
        self._started = time.monotonic()
        self._times_before: machine.ProcessorTimes | None = None
        self._extra_seconds = 0.0

    def seconds_left(self) -> float:
        """Return the time that is left, which is negative once the limit has passed."""
        elapsed = time.monotonic() - self._started
        if self._pid is not None and elapsed > _TICK:  # most steps end sooner, and read no file
            if self._times_before is None:
                self._times_before = machine.processor_times(self._pid)
            elif elapsed > self.timeout + self._extra_seconds:
                self._extend(self._times_before, machine.processor_times(self._pid))
        return self.timeout + self._extra_seconds - elapsed

    def _extend(self, before: machine.ProcessorTimes, now: machine.ProcessorTimes) -> None:
        """Add the longest wait of any thread, unless the threads have had the time between them."""
        running = longest_wait = 0.0
        for thread, (ran, waited) in now.items():
            ran_before, waited_before = before.get(thread, (0, 0))
            running += ran - ran_before
            longest_wait = max(longest_wait, waited - waited_before)
        if running < self.timeout:
            self._extra_seconds = min(longest_wait, (_MAX_SLOWDOWN - 1) * self.timeout)


def was_killed(failure: StepFailure | None) -> bool:
    """Say whether another process may have caused a failure, as the OOM killer does."""
    if not isinstance(failure, ChildDeath):
        return False
    return process.was_killed((failure.signal, failure.exit_code))


class ReplyReader:
    """Cuts a child's byte stream into replies. Anything that is not a reply raises ValueError."""

    def __init__(self, limit: int = MAX_REPLY) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._without_data: Bulky | None = None  # a reply whose data has yet to arrive

    def feed(self, data: bytes) -> None:
        """Take in more of the stream."""
        self._buffer += data
        if len(self._buffer) > self._limit + MAX_REPLY:  # one reply, and the read that completes it
            raise ValueError("more was sent than was asked for")

    def next(self, expected: Iterable[type[Reply]]) -> Reply | None:
        """Return the next reply, which must have one of some types. None until it is complete."""
        reply = self._without_data or self._next_message(expected)
        if not isinstance(reply, Bulky):
            return reply
        data = self._next_payload()
        self._without_data = reply if data is None else None
        return None if data is None else reply._replace(data=data)

    def _next_message(self, expected: Iterable[type[Reply]]) -> Reply | None:
        payload = self._next_payload()
        if payload is None:
            return None
        parse: Callable[..., Reply] = _parse_short if len(payload) < _SHORT_MESSAGE else _parse
        return parse(bytes(payload), tuple(expected))

    def _next_payload(self) -> bytearray | None:
        """Take the next msgpack byte string out of the stream: a tag, a length and the bytes."""
        if self._buffer[:1] not in (b"", _BYTES_TAG):
            raise ValueError("a message is not a reply")
        size = int.from_bytes(self._buffer[1:_HEADER_SIZE], "big")
        if size > self._limit:
            raise ValueError("a message is larger than the limit")
        end = _HEADER_SIZE + size
        if len(self._buffer) < end:
            return None
        if len(self._buffer) == end:  # the usual case, which needs no copy
            payload, self._buffer = self._buffer, bytearray()
        else:
            payload = self._buffer[:end]
            del self._buffer[:end]
        del payload[:_HEADER_SIZE]
        return payload


def _parse(payload: bytes, expected: tuple[type[Reply], ...]) -> Reply:
    message = _msgpack.unpackb(
        payload,
        use_list=False,
        unicode_errors="surrogatepass",
        max_array_len=_MAX_ITEMS,
        max_map_len=_MAX_FIELDS,
        max_ext_len=0,
    )
    name = message.pop("type", None) if isinstance(message, dict) else None
    for reply_type in expected:
        if name == reply_type.__name__:
            reply: Reply = _decode(message, reply_type)
            return reply
    raise ValueError("a message is not a reply")


# Each call of a worker has the same two short messages, and the decoder is slow.
_parse_short = functools.lru_cache(maxsize=16)(_parse)


def _decode(value: Any, hint: Any) -> Any:
    """Return a value from msgpack as the type that an annotation names, or raise ValueError."""
    origin, options = typing.get_origin(hint), typing.get_args(hint)
    if origin is types.UnionType:
        for option in options:
            with suppress(ValueError):
                return _decode(value, option)
    elif origin is tuple:
        if isinstance(value, tuple):
            return tuple([_decode(item, options[0]) for item in value])
    elif issubclass(hint, Record):
        hints = _field_types(hint)
        if isinstance(value, dict) and hint._required <= value.keys() <= hints.keys():
            return hint(**{name: _decode(item, hints[name]) for name, item in value.items()})
    elif isinstance(value, hint):
        return value
    raise ValueError("a field has the wrong type")


@functools.cache
def _field_types(record_type: type) -> dict[str, Any]:
    """Evaluate the annotations of a record's fields.

    From Python 3.14, `typing.get_type_hints` imports more modules when it is called. That is slow,
    and it fails once the program has changed its user or `sys.path`.
    """
    return {
        name: eval(hint, vars(sys.modules[owner.__module__])) if isinstance(hint, str) else hint
        for owner in record_type.__mro__
        if issubclass(owner, Record) and owner is not Record
        for name, hint in owner.__annotations__.items()
    }


class State(enum.Enum):
    """What can be done with a child."""

    NEW = "has been sent nothing"
    IDLE = "waits for more steps"
    RETIRED = "waits, but is fit only to finish the present call and to exit"
    EXITING = "has been told to exit"
    BUSY = "is in the middle of a step, or dead, so it can only be killed"


class Outcome(Record):
    """What came of a list of steps."""

    replies: Sequence[tuple[Step, Reply]]  # for the steps that passed
    failed_step: Step | None = None
    failure: StepFailure | None = None
    output: str = ""  # the last few KiB that the child printed meanwhile
    events: Sequence[Reply] = ()


# Each process that is not closed yet, with a weak reference that closes it if its Child is freed.
_unclosed: dict[process.Process, object] = {}


def _close(child: process.Process, _reference: object = None) -> None:
    child.close()
    _unclosed.pop(child, None)


class Child:
    """A process that replies to steps. `create` starts it; `spawn` is the usual way.

    `limit` bounds the size of a reply. `echo` is given the child's stdout and stderr as they come.
    """

    def __init__(
        self,
        create: Callable[[process.Process], None],
        limit: int = MAX_REPLY,
        echo: Echo | None = None,
    ) -> None:
        self.state = State.NEW
        self.waiting = Waiting()
        self._program: str | None = None  # set until a spawned child has sent its greeting
        self._reader = ReplyReader(limit)
        self._echo = echo
        self._output = b""
        self._events: list[Reply] = []
        self._process = process.Process()
        # Ctrl-C can arrive just before a `close`, or before the caller has stored this object.
        _unclosed[self._process] = weakref.ref(self, partial(_close, self._process))
        try:
            create(self._process)
        except BaseException:
            self.close()
            raise
        self.pid = self._process.pid

    @classmethod
    def spawn(
        cls,
        environment: dict[str, str],
        runs_python: bool = False,
        limit: int = MAX_REPLY,
        echo: Echo | None = None,
    ) -> Child:
        """Start a new Python that runs `child_probe`. This does not wait for it."""
        environment = dict(environment)
        command = _command(environment, runs_python)
        try:
            child = cls(lambda new: new.start(command, environment), limit, echo)
        except OSError as error:
            reason = error.strerror or str(error)
            raise _cannot_start(command[0], reason, error.errno in SHORTAGES) from error
        child._program = command[0]
        return child

    def close(self) -> None:
        """Kill the child and its descendants."""
        try:
            _close(self._process)
        except BaseException:
            _close(self._process)  # an interrupt must not leave the work half done
            raise

    def retire(self) -> None:
        """Keep an idle child from serving another call."""
        if self.state is State.IDLE:
            self.state = State.RETIRED

    def is_reachable(self) -> bool:
        """Say whether this process still has the child's pipes."""
        return self._process.is_reachable()

    def has_ended(self) -> bool:
        """Say whether the child is no longer running."""
        return self._process.ending() is not None

    def pass_output_on(self) -> None:
        """Read what an idle child has printed, so that its threads do not block on a full pipe."""
        with suppress(ValueError):  # nonsense on the channel, which the next call will meet too
            self._read(0)

    def run(self, steps: Sequence[Step], timeout: float, is_per_step: bool = False) -> Outcome:
        """Run steps until one fails. `timeout` is for all the steps, or else for each."""
        state_after = State.RETIRED if self.state is State.RETIRED else State.IDLE
        self.state, self._output, self._events = State.BUSY, b"", []
        replies: list[tuple[Step, Reply]] = []
        failure: StepFailure | None = self.send(steps, timeout)
        deadline = self.deadline(timeout)
        while failure is None and len(replies) < len(steps):
            step = steps[len(replies)]
            answer = self.receive(step.reply_type, deadline, step.event_types)
            if isinstance(answer, Reply):
                replies.append((step, answer))
            else:
                failure = answer
            if is_per_step:
                deadline = self.deadline(timeout)
        if not isinstance(failure, ChildDeath):
            self.state = state_after
        failed_step = steps[len(replies)] if failure and steps else None
        return Outcome(replies, failed_step, failure, self.output, self._events)

    def exit(self, timeout: float, libraries: Destructors | None = None) -> ChildDeath | None:
        """Have an idle child exit normally. Return how that went wrong, if it did."""
        if not self.is_reachable():
            return None
        self.state = State.BUSY
        return self.send([Exit(libraries)], timeout) or self.await_exit(timeout)

    def begin_exit(self) -> None:
        """Tell an idle child to exit normally, and do not wait. `await_exit` does that."""
        if self.is_reachable():
            self.state = State.EXITING
            self.send([Exit(None)], 0)
            self._read(0)  # which also writes what has been queued

    def await_exit(self, timeout: float) -> ChildDeath | None:
        """Wait for a child that is exiting. Return how that went wrong, if it did."""
        deadline, has_replied = self.deadline(timeout), False
        while not isinstance(ending := self.receive(Reply, deadline), ChildDeath):
            has_replied = True
        # The status is None if other code has reaped the child. Then only the reply can tell.
        is_clean = ending.exit_code == 0 or (ending.exit_code is None and has_replied)
        return None if ending.status == "exited" and is_clean else ending

    @property
    def output(self) -> str:
        """The last few KiB that the child has printed since the latest `run` began."""
        return self._output.decode(errors="replace")

    def send(self, steps: Sequence[Step], timeout: float) -> ChildDeath | None:
        """Hand over steps, and check a new child's greeting. Return the death if it was killed."""
        requests = [
            (type(step).__module__.rpartition(".")[2], type(step).__name__, vars(step))
            for step in steps
        ]
        self._process.send(marshal.dumps(requests))
        if self._program is None:
            return None
        answer = self.receive(Greeting, self.deadline(max(timeout, MIN_START_SECONDS)))
        if answer == greeting():
            self._program = None
            return None
        if not isinstance(answer, ChildDeath):
            reason = f"it is {getattr(answer, 'text', '')!r}, and the host is {greeting().text!r}"
        elif was_killed(answer):
            return answer
        else:
            reason = f"it {answer.ending} before it answered"
        last_line = self.output.strip().rpartition("\n")[2]
        raise _cannot_start(self._program, f"{reason}: {last_line}" if last_line else reason)

    def deadline(self, timeout: float) -> Deadline:
        """Start a time limit for `receive`."""
        return Deadline(timeout, None if self.waiting.counts_time_in_queue else self.pid)

    def receive(
        self, reply_type: type[Reply], deadline: Deadline, event_types: tuple[type[Reply], ...] = ()
    ) -> Reply | StepFailure:
        """Return the next reply, or how the step failed. An exit status is never success."""
        try:
            while True:
                reply = self._reader.next([reply_type, Failed, *event_types])
                if reply is None:
                    if death := self._wait(deadline):
                        return death
                elif isinstance(reply, Failed):
                    return StepError(reply.text, reply.code, reply.is_own_error)
                elif not isinstance(reply, event_types):
                    return reply
                elif len(self._events) < MAX_EVENTS:
                    self._events.append(reply)
                else:
                    raise ValueError("too many events")
        except ValueError as error:
            return ChildDeath("crashed", f"sent nonsense on its channel ({error})")

    def _wait(self, deadline: Deadline) -> ChildDeath | None:
        """Wait briefly for more of a reply. Return the child's death if no more can come."""
        if self.waiting.is_cancelled():
            raise Cancelled
        # The ending is checked before reading, so that the child's last reply is not missed.
        # End of file proves nothing, because a grandchild may hold the pipes.
        ending = self._process.ending()
        seconds_left = deadline.seconds_left()
        has_read = self._read(0 if ending else min(max(seconds_left, 0), _TICK))
        if has_read and seconds_left > -_GRACE_SECONDS:
            return None
        if ending and not has_read:
            if process.is_crash(ending):
                return ChildDeath("crashed", process.describe(ending), *ending)
            return ChildDeath("exited", process.describe(ending), *ending)
        if seconds_left <= 0:
            return ChildDeath("timeout", f"hung for {deadline.timeout:g} s")
        return None

    def _read(self, seconds: float) -> bool:
        """Take in what has arrived, and say whether any of that was on the channel."""
        data, stdout, stderr = self._process.receive(seconds)
        self._output = (self._output + stdout + stderr)[-MAX_OUTPUT:]
        if self._echo and (stdout or stderr):
            self._echo(stdout, stderr)
        self._reader.feed(data)
        return bool(data)


def _cannot_start(program: str, reason: str, is_shortage: bool = False) -> ProbeUnavailableError:
    if is_shortage:
        advice = "Out of processes, file descriptors or memory: free some, or raise the limit."
    elif not os.path.exists(__file__):  # as after a `setuid` or a `chroot`
        advice = "This process can no longer read safeload's files: give its user access."
    else:
        advice = "If that is no plain Python of the host's version, set SAFELOAD_PYTHON to one."
    problem = printable(f"cannot start a child with {program}: {reason}")
    return ProbeUnavailableError(f"{problem}\n  {advice}")


# The command line that starts a child

# Not a script, which would be compiled anew each time. The first step drops the working
# directory, where a stray struct.py would shadow the real one.
_BOOTSTRAP = (
    "import gc, sys; gc.disable(); sys.path[:] = filter(None, sys.path); "
    "package = sys.modules['safeload_child'] = type(sys)('safeload_child'); "
    "package.__path__ = [sys.argv[1]]; "
    "from safeload_child.base.shadows import import_module; "
    "import_module('safeload_child.child_probe').main()"
)
_PACKAGE = os.path.dirname(os.path.abspath(__file__))
_SHARED_FLAGS = {"isolated": "I", "ignore_environment": "E", "no_user_site": "s", "no_site": "S"}


def _command(environment: dict[str, str], runs_python: bool) -> list[str]:
    """Return the child's command, and add to `environment` what the child needs.

    A child that runs the user's Python starts as the host did, with `site` and so with editable
    installs. Any other child skips all that, and starts in a third of the time.
    """
    depth = os.environ.get(DEPTH_VARIABLE, "")
    level = int(depth) + 1 if depth.isdecimal() else 1
    if level > MAX_DEPTH:
        raise ProbeUnavailableError(
            "safeload's child would start children without end. Either it is not a plain Python "
            "interpreter (set SAFELOAD_PYTHON to one), or what it imports calls safeload again."
        )
    # Only a true child lowers this again, so a host program started by mistake cannot loop.
    environment[DEPTH_VARIABLE] = str(MAX_DEPTH)

    # PYTHONHOME may have been set since the host started, for some other Python.
    home = environment.get("PYTHONHOME", "").split(os.pathsep)[0]
    needs_home = bool(home) and files.identity(home) == files.identity(sys.base_prefix)
    if not needs_home:
        withhold(environment, ["PYTHONHOME"])

    if runs_python:
        flags = [f"-{letter}" for name, letter in _SHARED_FLAGS.items() if getattr(sys.flags, name)]
        flags += ["-u", f"-Xutf8={sys.flags.utf8_mode}", *["-O"] * sys.flags.optimize]
    elif needs_home:  # which -I would ignore, along with these others
        flags = ["-S"]
        others = [
            name for name in environment if name.startswith("PYTHON") and name != "PYTHONHOME"
        ]
        withhold(environment, others)
    else:
        flags = ["-I", "-S"]
    if sys.dont_write_bytecode:
        flags.append("-B")
    return [_find_interpreter(environment), *flags, "-c", _BOOTSTRAP, _PACKAGE, str(level)]


def withhold(environment: dict[str, str], names: list[str]) -> None:
    """Hide variables from the child's Python. The child restores them for the libraries."""
    for name in names:
        if name in environment:
            environment[WITHHELD_PREFIX + name] = environment.pop(name)


def _find_interpreter(environment: dict[str, str]) -> str:
    chosen = paths.tidy(os.environ.get("SAFELOAD_PYTHON", ""))
    if os.path.dirname(chosen):
        return paths.absolute(chosen)
    if chosen:
        return _first_program(paths.from_variable("PATH"), [chosen]) or chosen
    if _executable_is_python():
        return process.direct_interpreter(environment)

    versioned = f"python{sys.version_info.major}.{sys.version_info.minor}"
    folders = []
    for prefix in (sys.prefix, sys.base_prefix):
        folders += [os.path.join(prefix, "bin"), prefix]
    found = _first_program(folders, [versioned, "python.exe"])
    found = found or _first_program(paths.from_variable("PATH"), [versioned])
    if found is None:
        raise ProbeUnavailableError(
            f"no Python interpreter was found for the child ({sys.executable!r} is not one). "
            f"Set SAFELOAD_PYTHON to the path of {versioned}."
        )
    return found


def _executable_is_python() -> bool:
    """Check `sys.executable`. Under uWSGI, mod_wsgi or PyInstaller it is the host program."""
    if getattr(sys, "frozen", False) or not os.path.isfile(sys.executable or ""):
        return False
    name = os.path.basename(sys.executable).lower().removesuffix(".exe")
    return name.rstrip("0123456789.dtw") == "python"


def _first_program(folders: list[str], names: list[str]) -> str | None:
    for folder in folders:
        for name in names:
            path = os.path.join(folder, name)
            if os.path.isfile(path) and os.access(path, os.X_OK):
                return path
    return None
