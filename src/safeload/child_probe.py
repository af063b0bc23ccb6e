"""The child. It does what the host asks, one step at a time, and may die of it.

`child/protocol.py` describes the messages.
The child imports this package under another name, so that the package's `__init__` does not run.
"""

from __future__ import annotations

import gc
import marshal
import os
import sys

from .steps.opening import Opener, opened_library
from .steps.protocol import DEPTH_VARIABLE, EVENT, FREE, WATCHED, WITHHELD_PREFIX, encode, greeting
from .steps.threads import Threads
from .steps.wire import pack
from .system import child, confinement, native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_OPENING_VERBS = ("replay", "open", "open_as")
_OWN_VERBS = (
    "start_watched",
    "follow",
    "start_replay",
    "finish_replay",
    "begin",
    "footprint",
    "libraries",
    "exit",
)


def main() -> None:
    """Serve the host's requests until the host closes the channel, or leaves it idle."""
    _, _, depth, *arguments = sys.argv
    os.environ[DEPTH_VARIABLE] = depth
    for name in [name for name in os.environ if name.startswith(WITHHELD_PREFIX)]:
        os.environ[name.removeprefix(WITHHELD_PREFIX)] = os.environ.pop(name)
    server = Server(*child.become_child(arguments))
    gc.enable()  # the command line turned it off, to start sooner
    server.reply(None, greeting())
    server.serve()


class Server:
    """Reads steps from one descriptor, and writes their replies to another."""

    def __init__(self, requests: int, replies: int) -> None:
        self._channel = open(requests, "rb", closefd=False)  # noqa: SIM115  # for the child's life
        self._replies = replies
        self._pid = os.getpid()
        self._depth = os.environ.get(DEPTH_VARIABLE, "")
        self._threads = Threads()
        self._opener = Opener(self._threads)
        self._idle_seconds: float | None = None  # if set, the child ends after so long a silence
        self._hosts_variables: dict[str, str] | None = None  # set if this child is a mirror
        self._runs_python = False

    def serve(self) -> None:
        """Run steps until the child ends."""
        requests = self._channel.fileno()
        while self._idle_seconds is None or child.await_request(requests, self._idle_seconds):
            self._run(self._next_steps())
        child.leave()  # an idle child has only the host's libraries, whose destructors never run

    def _next_steps(self) -> list[tuple[Any, ...]]:
        """Wait for the host's next request. Leave if the host is gone, or in a forked process."""
        if os.getpid() != self._pid or not self._channel.peek(1):
            child.leave()
        steps: list[tuple[Any, ...]] = marshal.load(self._channel)
        return steps

    def _run(self, steps: list[tuple[Any, ...]]) -> None:
        for verb, *arguments in steps:
            try:
                value = self._perform(verb, *arguments)
            except Exception as error:
                self._reply_with_error(error)
                if verb != "replay":
                    return
            else:
                self.reply(None, value)

    def _perform(self, verb: str, *arguments: Any) -> object:
        if verb in _OPENING_VERBS:
            return getattr(self._opener, verb)(*arguments)
        if verb in _OWN_VERBS:
            return getattr(self, f"_{verb}")(*arguments)
        if verb == "health":
            from .steps import health

            library, mode = opened_library(arguments[0]), self._opener.mode
            return self._threads.call(lambda: health.examine(library, *arguments[1:]), mode)
        # Python code needs to write files, and a caller's check may need anything.
        return self._threads.call(lambda: self._perform_python(verb, *arguments), FREE)

    def _perform_python(self, verb: str, *arguments: Any) -> object:
        if verb in ("import", "reimport"):
            from .steps import importing

            if verb == "import":
                return importing.record_import(self._opener, self._report, *arguments)
            importing.replay_import(self._opener, *arguments)
            return None

        from .steps import python_steps

        if verb == "converse":
            from .steps.link import Link

            link = Link(self._next_steps, lambda value: self.reply(None, value))
            return python_steps.call(arguments[0], link)
        if verb == "check":
            arguments = (opened_library(arguments[0]),)
        return python_steps.VERBS[verb](*arguments)

    def _follow(
        self,
        variables: list[tuple[bytes, bytes]],
        dll_directories: list[str],
        limits: Any,
        stack_size: int | None,
        idle_seconds: float | None,
        runs_python: bool,
    ) -> tuple[bool, list[int]]:
        """Take on the host's settings. Return whether this child can watch, and the footprint.

        `stack_size` is that of the thread on which the host will load.
        """
        wanted = {os.fsdecode(name): os.fsdecode(value) for name, value in variables}
        wanted[DEPTH_VARIABLE] = self._depth
        if wanted != self._hosts_variables:
            self._hosts_variables = wanted
            self._restore_variables()
        child.set_dll_directories(dll_directories)
        child.set_limits(limits)
        self._threads.start_mirror()
        self._opener.stack_size = stack_size
        self._idle_seconds = idle_seconds
        self._runs_python = runs_python
        return self._threads.can_watch, self._footprint()

    def _restore_variables(self) -> None:
        """Undo what libraries have set here. The host may have changed those variables since."""
        assert self._hosts_variables is not None
        wanted, present = self._hosts_variables, child.variables()
        for name in {*present, *os.environ} - wanted.keys():
            os.environ.pop(name, None)
            os.unsetenv(name)  # in case only native code has set it
        for name, value in wanted.items():
            if not value == present.get(name) == os.environ.get(name):
                os.environ[name] = value

    def _start_replay(self) -> None:
        self._replay = child.ReplayEffects()

    def _finish_replay(self) -> bytes:
        """End a replay, and return the aliases that are still missing."""
        self._replay.undo()
        return b"\0".join(self._opener.missing_aliases())

    def _begin(self, mode: str, restores_variables: bool) -> list[int]:
        """Set the mode for the opens that follow. Return the footprint."""
        if restores_variables:
            self._restore_variables()
        if mode == WATCHED and not self._runs_python:
            self._threads.watch_main()
        else:
            child.reset_crash_handlers()
        self._opener.mode = mode
        return self._footprint()

    def _start_watched(self, variables: list[tuple[bytes, bytes]]) -> None:
        """Become a Python that is watched from its first instruction, and that only prints."""
        confinement.watch_thread(may_exec=True)
        code = "import posix; posix.write(1, b'started'); posix._exit(0)"
        os.execve(sys.executable, [sys.executable, "-I", "-S", "-c", code], dict(variables))

    def _footprint(self) -> list[int]:
        return [child.descriptor_count(), *native.change_counts()]

    def _libraries(self) -> bytes:
        return b"\0".join(native.library_names())

    def _exit(self, libraries: list[tuple[bytes, tuple[int, ...]]] | None) -> None:
        """Finalise Python, and run the destructors of some libraries. None means all."""
        if self._hosts_variables is not None:
            gc.freeze()  # collecting a large package's objects would double the time of the exit
        child.exit_normally(libraries, self._replies, pack([None, None]))

    def _reply_with_error(self, error: Exception) -> None:
        # A step words its expected failures itself. Any other exception is shown with its type.
        text = str(error) if type(error) in (OSError, native.LoaderError) else repr(error)
        code = error.code if isinstance(error, native.LoaderError) else None
        self.reply(encode(text), code)

    def _report(self, *event: object) -> None:
        if os.getpid() == self._pid:  # and not a worker that the import has forked
            self._send([EVENT, event])

    def reply(self, error: bytes | None, value: object) -> None:
        """Answer the present step."""
        if os.getpid() != self._pid:  # a constructor forked, and the fork returned to this code
            child.leave()
        self._send([error, value])

    def _send(self, message: object) -> None:
        unsent = memoryview(pack(message))
        while unsent:
            unsent = unsent[os.write(self._replies, unsent) :]
