"""The child. It does what the host asks, one step at a time, and may die of it.

`child/protocol.py` describes the messages.
The child imports this package under another name, so that the package's `__init__` does not run.
"""

from __future__ import annotations

import _thread
import ctypes
import gc
import marshal
import os
import sys

from .child.protocol import DEPTH_VARIABLE, WITHHELD_PREFIX, greeting, pack
from .system import effects, native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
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
        self._missing_aliases: list[tuple[int, bytes]] = []  # each with its library's handle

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
        if verb in ("replay", "prepare", "open", "unload", "exit"):
            return getattr(self, f"_{verb}")(*arguments)
        if verb == "footprint":
            return native.footprint()
        if verb == "health":
            from .child import health

            return health.examine(self._opened(arguments[0]), *arguments[1:])

        from .child import python_steps

        if verb == "check":
            arguments = (self._opened(arguments[0]),)
        return python_steps.VERBS[verb](*arguments)

    def _replay(self, path: bytes, is_global: bool, is_lazy: bool, aliases: list[bytes]) -> None:
        """Open one of the host's libraries."""
        with native.KeepFloatMode():
            try:
                handle = native.open_library(path, is_global, lazy=is_lazy)
            except native.LoaderError:  # the host's binding time cannot always be told
                handle = native.open_library(path, is_global, lazy=True)
        self._missing_aliases += [
            (handle, name) for name in aliases if not native.add_alias(handle, name)
        ]

    def _prepare(self, stack_size: int | None) -> bytes:
        """End a replay, and return the aliases that are still missing.

        `stack_size` is that of the thread on which the host will load.
        """
        effects.undo_replay()
        self._stack_size = stack_size
        # A dependent that was replayed later may have supplied the name, as it did in the host.
        self._missing_aliases = [
            each for each in self._missing_aliases if not native.add_alias(*each)
        ]
        return b"\0".join([name for _, name in self._missing_aliases])

    def _open(self, path: bytes, is_global: bool, deepbind: bool) -> list[str]:
        """Open one file of a plan, and return the names of its effects."""
        float_mode = native.KeepFloatMode()

        def open_library() -> None:
            with float_mode:
                self._handles[path] = native.open_library(path, is_global, deepbind)

        before = effects.observe()
        _call_with_stack(open_library, self._stack_size)
        changed = [name for name, value in effects.observe().items() if value != before[name]]
        return ["floating-point", *changed] if float_mode.changed else changed

    def _unload(self) -> None:
        """Run the destructors of what was opened, ahead of those of the host's libraries."""
        while self._handles:
            native.close_library(self._handles.popitem()[1])

    def _exit(self) -> None:
        """Exit as the host would: Python finalises, and then every destructor runs."""
        native.write_at_exit(self._replies, pack([None, None]))
        sys.exit()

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


def _call_with_stack(function: Callable[[], None], size: int | None) -> None:
    """Call a function on a thread with `size` bytes of stack, or on this thread for None."""
    if size is None:
        function()
        return
    errors = []
    is_running = _thread.allocate_lock()

    def call() -> None:
        try:
            function()
        except Exception as error:
            errors.append(error)
        is_running.release()

    is_running.acquire()
    _thread.stack_size(size)
    _thread.start_new_thread(call, ())
    is_running.acquire()
    if errors:
        raise errors[0]
