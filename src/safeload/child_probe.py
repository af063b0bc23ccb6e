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

from .child.protocol import DEPTH_VARIABLE, WITHHELD_PREFIX, greeting, pack
from .system import effects, native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_ERROR = 8192


def main() -> None:
    """Serve the host's requests until the host closes the channel."""
    _, _, depth, *arguments = sys.argv
    os.environ[DEPTH_VARIABLE] = depth
    for name in [name for name in os.environ if name.startswith(WITHHELD_PREFIX)]:
        os.environ[name.removeprefix(WITHHELD_PREFIX)] = os.environ.pop(name)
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
        self._stack_size: int | None = None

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
        if verb in ("replay", "prepare", "open"):
            return getattr(self, f"_{verb}")(*arguments)
        if verb == "footprint":
            return native.footprint()
        if verb == "exit":
            native.exit_normally()
        if verb == "health":
            from .child import health

            return health.examine(self._opened(arguments[0]), *arguments[1:])

        from .child import python_steps

        if verb == "check":
            arguments = (self._opened(arguments[0]),)
        return python_steps.VERBS[verb](*arguments)

    def _replay(self, path: bytes, is_global: bool, is_lazy: bool, aliases: list[bytes]) -> bytes:
        """Open one of the host's libraries. Return the aliases that it could not be given."""
        with native.KeepFloatMode():
            try:
                handle = native.open_library(path, is_global, lazy=is_lazy)
            except native.LoaderError:  # the host's binding time cannot always be told
                handle = native.open_library(path, is_global, lazy=True)
        return b"/".join([name for name in aliases if not native.add_alias(handle, name)])

    def _prepare(self, stack_size: int | None) -> None:
        """End a replay. `stack_size` is that of the thread on which the host will load."""
        effects.undo_replay()
        self._stack_size = stack_size

    def _open(self, path: bytes, is_global: bool, deepbind: bool) -> list[str]:
        """Open one file of a plan, and return the names of its effects."""
        before = effects.observe()
        usual_stack_size = native.limit_stack(self._stack_size) if self._stack_size else None
        try:
            with native.KeepFloatMode() as float_mode:
                self._handles[path] = native.open_library(path, is_global, deepbind)
        finally:
            if usual_stack_size:
                native.limit_stack(usual_stack_size)
        changed = [name for name, value in effects.observe().items() if value != before[name]]
        return ["floating-point", *changed] if float_mode.changed else changed

    def _opened(self, path: bytes) -> ctypes.CDLL:
        return native.as_cdll(os.fsdecode(path), self._handles[path])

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
