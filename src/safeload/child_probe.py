"""The child. It does what the host asks, one step at a time, and may die of it.

`child/protocol.py` describes the messages.
The child imports this package under another name, so that the package's `__init__` does not run.
"""

from __future__ import annotations

import ctypes
import gc
import marshal
import os
import sys

from .child.protocol import DEPTH_VARIABLE, greeting, pack
from .system import native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_ERROR = 8192


def main() -> None:
    """Serve the host's requests until the host closes the channel."""
    _, _, depth, *arguments = sys.argv
    os.environ[DEPTH_VARIABLE] = depth
    requests, replies = native.become_child(arguments)
    gc.enable()  # the command line turned it off, to start sooner
    child = _Child(replies)
    child.reply(None, greeting())
    with open(requests, "rb", closefd=False) as channel:
        while channel.peek(1):
            child.run(marshal.load(channel))
    native.leave()


class _Child:
    def __init__(self, replies: int) -> None:
        self._replies = replies
        self._pid = os.getpid()
        self._handles: dict[bytes, int] = {}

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
        if verb == "replay":
            path, is_global = arguments
            native.open_library(path, is_global, lazy=True)  # the host may have bound lazily
            return None
        if verb == "open":
            self._handles[arguments[0]] = native.open_library(*arguments)
            return None
        if verb == "footprint":
            return native.footprint()
        if verb == "health":
            from .child import health

            return health.examine(self._opened(arguments[0]), *arguments[1:])

        from .child import python_steps

        if verb == "check":
            arguments = (self._opened(arguments[0]),)
        return python_steps.VERBS[verb](*arguments)

    def _opened(self, path: bytes) -> ctypes.CDLL:
        return ctypes.CDLL(os.fsdecode(path), handle=self._handles[path])

    def _reply_with_error(self, error: Exception) -> None:
        # A step words its expected failures itself. Any other exception is shown with its type.
        text = str(error) if type(error) in (OSError, native.LoaderError) else repr(error)
        code = error.code if isinstance(error, native.LoaderError) else None
        self.reply(text[:MAX_ERROR].encode("utf-8", "surrogatepass"), code)

    def reply(self, error: bytes | None, value: object) -> None:
        if os.getpid() != self._pid:  # a constructor forked, and the fork returned to this code
            native.leave()
        unsent = memoryview(pack([error, value]))
        while unsent:
            unsent = unsent[os.write(self._replies, unsent) :]
