"""The child. It does what the host asks, one step at a time, and may die of it.

`child/protocol.py` describes the messages.
The child imports this package under another name, so that the package's `__init__` does not run.
"""

from __future__ import annotations

import gc
import marshal
import os
import sys

from .child.opening import Opener
from .child.protocol import DEPTH_VARIABLE, EVENT, WITHHELD_PREFIX, encode, greeting
from .child.wire import pack
from .system import effects, native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from io import BufferedReader
    from typing import Any


def main() -> None:
    """Serve the host's requests until the host closes the channel, or leaves it idle."""
    _, _, depth, *arguments = sys.argv
    os.environ[DEPTH_VARIABLE] = depth
    for name in [name for name in os.environ if name.startswith(WITHHELD_PREFIX)]:
        os.environ[name.removeprefix(WITHHELD_PREFIX)] = os.environ.pop(name)
    requests, replies = native.become_child(arguments)
    gc.enable()  # the command line turned it off, to start sooner
    with open(requests, "rb", closefd=False) as channel:
        child = _Child(channel, replies)
        child.reply(None, greeting())
        while child.idle_seconds is None or native.await_request(requests, child.idle_seconds):
            child.run(child.next_steps())
    native.limit_exit()  # no host is waiting, to end an exit that hangs


class _Child:
    def __init__(self, channel: BufferedReader, replies: int) -> None:
        self.idle_seconds: float | None = None  # if set, the child exits after so long a silence
        self._channel = channel
        self._replies = replies
        self._pid = os.getpid()
        self._opener = Opener()
        self._is_mirror = False

    def next_steps(self) -> list[tuple[Any, ...]]:
        """Wait for the host's next request. Leave if the host is gone, or in a forked process."""
        if os.getpid() != self._pid or not self._channel.peek(1):
            native.leave()
        steps: list[tuple[Any, ...]] = marshal.load(self._channel)
        return steps

    def run(self, steps: list[tuple[Any, ...]]) -> None:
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
        if verb in ("replay", "open", "open_as", "unload"):
            return getattr(self._opener, verb)(*arguments)
        if verb in ("follow", "finish_replay", "footprint", "exit"):
            return getattr(self, f"_{verb}")(*arguments)
        if verb == "health":
            from .child import health

            return health.examine(self._opener.library(arguments[0]), *arguments[1:])
        if verb == "import":
            from .child import importing

            return importing.record_import(self._report, *arguments)

        from .child import python_steps

        if verb == "converse":
            from .child.link import Link

            link = Link(self.next_steps, lambda value: self.reply(None, value))
            return python_steps.call(arguments[0], link)
        if verb == "check":
            arguments = (self._opener.library(arguments[0]),)
        return python_steps.VERBS[verb](*arguments)

    def _follow(
        self,
        variables: list[tuple[bytes, bytes | None]],
        dll_directories: list[str] | None,
        stack_size: int | None,
        idle_seconds: float | None,
    ) -> list[int]:
        """Take on what has changed in the host, other than its libraries. None unsets a variable.

        `stack_size` is that of the thread on which the host will load. Returns the footprint.
        """
        for name, value in variables:
            if value is None:
                os.environ.pop(os.fsdecode(name), None)
                os.unsetenv(os.fsdecode(name))  # in case native code set it
            else:
                os.environ[os.fsdecode(name)] = os.fsdecode(value)
        if dll_directories is not None:
            native.set_dll_directories(dll_directories)
        self._opener.stack_size = stack_size
        self.idle_seconds = idle_seconds
        self._is_mirror = True
        return self._footprint()

    def _finish_replay(self) -> bytes:
        """End a replay, and return the aliases that are still missing."""
        effects.undo_replay()
        return b"\0".join(self._opener.missing_aliases())

    def _footprint(self) -> list[int]:
        return [native.descriptor_count(), *native.change_counts()]

    def _exit(self) -> None:
        """Exit as the host would: Python finalises, and then every destructor runs."""
        native.write_at_exit(self._replies, pack([None, None]))
        if self._is_mirror:
            gc.freeze()  # collecting a large package's objects would double the time of the exit
        sys.exit()

    def _reply_with_error(self, error: Exception) -> None:
        # A step words its expected failures itself. Any other exception is shown with its type.
        text = str(error) if type(error) in (OSError, native.LoaderError) else repr(error)
        code = error.code if isinstance(error, native.LoaderError) else None
        self.reply(encode(text), code)

    def _report(self, *event: object) -> None:
        if os.getpid() == self._pid:  # and not a worker that the import has forked
            self._send([EVENT, event])

    def reply(self, error: bytes | None, value: object) -> None:
        if os.getpid() != self._pid:  # a constructor forked, and the fork returned to this code
            native.leave()
        self._send([error, value])

    def _send(self, message: object) -> None:
        unsent = memoryview(pack(message))
        while unsent:
            unsent = unsent[os.write(self._replies, unsent) :]
