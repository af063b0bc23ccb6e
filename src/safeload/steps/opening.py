"""The steps that open libraries: a candidate's files, and the replay of the host's libraries."""

from __future__ import annotations

import ctypes
import os

from ..base import paths
from ..system import WATCHED, child, native
from . import MAX_TEXT, Reply, Step
from .mirroring import Names

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .session import Session

_HAZARDS = ("floating-point", "signals", "working-directory", "descriptors")


class Opened(Reply):
    """What an open has done to the child."""

    effects: tuple[str, ...] = ()  # hazards, and "files" if the library may have made a file
    added: tuple[bytes, ...] = ()  # the library that was asked for, and what came with it
    shares_runtime: bool = False  # `added` uses the C++ runtime, of which there are several copies

    @property
    def added_paths(self) -> list[str]:
        """In the host, the absolute paths of `added`."""
        return [paths.absolute(os.fsdecode(name)) for name in self.added]

    @property
    def hazards(self) -> tuple[str, ...]:
        """The effects that would harm the host."""
        return tuple([name for name in _HAZARDS if name in self.effects])


class Open(Step):
    """One call of the system loader. A child makes the call first, and the host makes it last."""

    name: bytes  # a path, or a name for the loader to search for
    flags: int
    module: str | None = None  # the name of the extension module, if an import makes the call
    importer: str | None = None  # the top-level package whose import makes the call
    is_from_ctypes: bool = False
    is_own: bool = False  # safeload makes the call, and not other code

    reply_type = Opened

    @classmethod
    def for_path(cls, path: str, is_global: bool = False, deepbind: bool = False) -> Open:
        """Return the call with which safeload itself opens a file."""
        return cls(
            os.fsencode(paths.long(path)), native.open_flags(is_global, deepbind), is_own=True
        )

    @property
    def path(self) -> str:
        """The name as text."""
        return paths.short(os.fsdecode(self.name))

    @property
    def is_global(self) -> bool:
        """Whether the call puts the library in the global scope."""
        return native.has_global_flag(self.flags)

    def open_here(self) -> int:
        """Make the call in the host, and return the handle. The floating-point mode is kept."""
        with native.KeepFloatMode():
            return native.open_library(self.name, self.flags)

    def perform(self, session: Session) -> Opened:
        float_mode = native.KeepFloatMode()

        def open_library() -> int:
            with float_mode:
                return native.open_library(self.name, self.flags)

        before, new_libraries = _observe(session.mode), native.NewLibraries()
        handle = session.call(open_library, session.mode, session.stack_size)
        effects = [name for name, value in _observe(session.mode).items() if value != before[name]]
        if float_mode.changed:
            effects.append("floating-point")
        added = tuple(new_libraries.names(handle))
        runtimes = native.cpp_runtimes(added)
        session.cpp_runtimes |= runtimes
        shares_runtime = bool(runtimes) and len(session.cpp_runtimes) > 1
        return Opened(effects=tuple(effects), added=added, shares_runtime=shares_runtime)


def _observe(mode: str) -> dict[str, object]:
    if mode == WATCHED:  # a watched library cannot have made a file
        return child.observe()
    return child.observe() | {"files": child.file_activity()}


def opened_library(path: bytes) -> ctypes.CDLL:
    """In a child, return a library that an earlier step has opened."""
    name = os.fsdecode(path)
    handle = native.pin(name, is_global=False)
    if handle is None:
        raise OSError(f"{name} is no longer loaded")
    return native.as_cdll(name, handle)


class StartReplay(Step):
    """Note the state of the child, which `FinishReplay` puts back."""

    reports_state = False

    def perform(self, session: Session) -> Reply:
        session.replay_effects = child.SavedState()
        return Reply()


class Replayed(Reply):
    """The error, if one of the host's libraries or imports has failed. The replay goes on."""

    refusal: str | None = None
    code: int | None = None


class ReplayLibrary(Step):
    """Open one of the host's libraries, confined or watched."""

    path: bytes
    is_global: bool
    is_lazy: bool
    aliases: tuple[bytes, ...]  # the other names that the library serves in the host
    mode: str

    reply_type = Replayed
    reports_state = False

    def perform(self, session: Session) -> Reply:
        try:
            handle = session.call(self._open, self.mode)
        except native.LoaderError as error:
            return Replayed(refusal=str(error)[:MAX_TEXT], code=error.code)
        session.cpp_runtimes |= native.cpp_runtimes((self.path,))
        session.missing_aliases += _add_aliases([(handle, name) for name in self.aliases])
        return Replayed()

    def _open(self) -> int:
        name = os.fsencode(paths.long(os.fsdecode(self.path)))
        with native.KeepFloatMode():
            try:
                flags = native.open_flags(self.is_global, lazy=self.is_lazy)
                return native.open_library(name, flags)
            except native.LoaderError:  # the host's binding time cannot always be told
                return native.open_library(name, native.open_flags(self.is_global, lazy=True))


class FinishReplay(Step):
    """Undo the replay's effects. Reply with the aliases that only the host's libraries serve."""

    reply_type = Names

    def perform(self, session: Session) -> Reply:
        if session.replay_effects:
            session.replay_effects.undo()
        # A dependent that was replayed later may have supplied a name, as it did in the host.
        session.missing_aliases = _add_aliases(session.missing_aliases)
        return Names(names=tuple([name for _, name in session.missing_aliases]))


def _add_aliases(aliases: list[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
    """Have each handle's library serve a name. Return the pairs for which that fails."""
    return [(handle, name) for handle, name in aliases if not native.add_alias(handle, name)]
