"""The steps that open libraries."""

from __future__ import annotations

import ctypes
import os

from ..system import child, native
from .protocol import CONFINED, FREE, WATCHED
from .threads import Threads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

Opened = tuple[list[str], bytes]  # the names of the effects, and the new files between NULs


class Opener:
    """Opens libraries in a child. `mode` is for those that are not the host's."""

    def __init__(self, threads: Threads) -> None:
        self.mode = FREE
        self.stack_size: int | None = None  # that of the thread on which the host will load
        self._threads = threads
        self._missing_aliases: list[tuple[int, bytes]] = []  # each with its library's handle

    def replay(
        self, path: bytes, is_global: bool, is_lazy: bool, aliases: list[bytes], mode: str
    ) -> None:
        """Open one of the host's libraries, confined or watched."""

        def open_library() -> int:
            with native.KeepFloatMode():
                try:
                    return native.open_library(path, is_global, lazy=is_lazy)
                except native.LoaderError:  # the host's binding time cannot always be told
                    return native.open_library(path, is_global, lazy=True)

        handle = self._threads.call(open_library, mode)
        self._missing_aliases += [
            (handle, name) for name in aliases if not native.add_alias(handle, name)
        ]

    def replay_as(self, name: bytes, flags: int) -> None:
        """Make a load that a replayed import asks for."""
        self._threads.call(lambda: native.open_as(name, flags), CONFINED)

    def missing_aliases(self) -> list[bytes]:
        """List the names that replayed libraries serve in the host, and not here."""
        # A dependent that was replayed later may have supplied the name, as it did in the host.
        self._missing_aliases = [
            each for each in self._missing_aliases if not native.add_alias(*each)
        ]
        return [name for _, name in self._missing_aliases]

    def open(self, path: bytes, is_global: bool, deepbind: bool) -> Opened:
        """Open one file of a plan."""
        return self._observe(lambda: native.open_library(path, is_global, deepbind))

    def open_as(self, name: bytes, flags: int) -> Opened:
        """Make a load that other code has asked the host for."""
        return self._observe(lambda: native.open_as(name, flags))

    def _observe(self, open_library: Callable[[], int]) -> Opened:
        float_mode = native.KeepFloatMode()

        def call() -> int:
            with float_mode:
                return open_library()

        before, additions = self._state(), native.Additions()
        handle = self._threads.call(call, self.mode, self.stack_size)
        changed = [effect for effect, value in self._state().items() if value != before[effect]]
        if float_mode.changed:
            changed.append("floating-point")
        return changed, b"\0".join(additions.names(handle))

    def _state(self) -> dict[str, object]:
        if self.mode == WATCHED:
            return child.observe()
        return child.observe() | {"files": child.file_activity()}


def opened_library(path: bytes) -> ctypes.CDLL:
    """Return a library that an earlier step has opened."""
    name = os.fsdecode(path)
    handle = native.pin(name, is_global=False)
    if handle is None:
        raise OSError(f"{name} is no longer loaded")
    return native.as_cdll(name, handle)
