"""The steps that open libraries."""

from __future__ import annotations

import _thread
import ctypes
import os

from ..system import effects, native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

Opened = tuple[list[str], bytes]  # the names of the effects, and the new files between NULs


class Opener:
    """Opens libraries in a child, and keeps their handles."""

    def __init__(self) -> None:
        self.stack_size: int | None = None
        self._handles: dict[bytes, int] = {}
        self._missing_aliases: list[tuple[int, bytes]] = []  # each with its library's handle

    def replay(self, path: bytes, is_global: bool, is_lazy: bool, aliases: list[bytes]) -> None:
        """Open one of the host's libraries."""
        with native.KeepFloatMode():
            try:
                handle = native.open_library(path, is_global, lazy=is_lazy)
            except native.LoaderError:  # the host's binding time cannot always be told
                handle = native.open_library(path, is_global, lazy=True)
        self._missing_aliases += [
            (handle, name) for name in aliases if not native.add_alias(handle, name)
        ]

    def missing_aliases(self) -> list[bytes]:
        """List the names that replayed libraries serve in the host, and not here."""
        # A dependent that was replayed later may have supplied the name, as it did in the host.
        self._missing_aliases = [
            each for each in self._missing_aliases if not native.add_alias(*each)
        ]
        return [name for _, name in self._missing_aliases]

    def open(self, path: bytes, is_global: bool, deepbind: bool) -> Opened:
        """Open one file of a plan."""
        return self._observe(path, lambda: native.open_library(path, is_global, deepbind))

    def open_as(self, name: bytes, flags: int) -> Opened:
        """Make a load that other code has asked the host for."""
        return self._observe(name, lambda: native.open_as(name, flags))

    def unload(self) -> None:
        """Run the destructors of what was opened, ahead of those of the host's libraries."""
        while self._handles:
            native.close_library(self._handles.popitem()[1])

    def library(self, path: bytes) -> ctypes.CDLL:
        """Return a library that `open` has opened."""
        return native.as_cdll(os.fsdecode(path), self._handles[path])

    def _observe(self, name: bytes, open_library: Callable[[], int]) -> Opened:
        float_mode = native.KeepFloatMode()

        def call() -> None:
            with float_mode:
                self._handles[name] = open_library()

        before, additions = effects.observe(), native.Additions()
        _call_with_stack(call, self.stack_size)
        changed = [effect for effect, value in effects.observe().items() if value != before[effect]]
        if float_mode.changed:
            changed.append("floating-point")
        return changed, b"\0".join(additions.names(self._handles[name]))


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
