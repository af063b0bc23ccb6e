"""Confines the Python modules that the host has already run, when a child runs them again.

Such a module may empty a log or commit to a database as it is imported. So its import runs on a
confined thread. A child repeats an import to be like the host, and again if a new module needs it.
"""

from __future__ import annotations

import _imp
import _signal  # type: ignore[import-not-found]
import atexit
import builtins
import importlib
import io
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import _bootstrap
from typing import TYPE_CHECKING, Any, TypeVar

from ..base.text import describe_exception
from ..system import CONFINED_PYTHON
from . import MAX_TEXT, REIMPORT_VARIABLE, Reply, Step
from .hooks import Patches
from .opening import Replayed

if TYPE_CHECKING:
    from .session import Session

T = TypeVar("T")


class ConfineImports(Step):
    """Note which modules the host has run, and the folder for their temporary files."""

    modules: tuple[str, ...]
    scratch_folder: bytes  # the child makes it when it is needed, and the host removes it

    @classmethod
    def of(cls, modules: Iterable[str], scratch_folder: str) -> ConfineImports:
        """Return the step for a host's modules. The standard library's are harmless."""
        names = [name for name in modules if type(name) is str]
        own = [name for name in names if name.partition(".")[0] not in sys.stdlib_module_names]
        return cls(tuple(own), os.fsencode(scratch_folder))

    def perform(self, session: Session) -> Reply:
        session.hosts_modules |= frozenset(self.modules)
        session.scratch_folder = os.fsdecode(self.scratch_folder)
        return Reply()


class ReplayImport(Step):
    """Import a module that the host has imported. The child does without a module that raises."""

    name: str

    reply_type = Replayed
    runs_python = True
    reports_state = False

    def perform(self, session: Session) -> Reply:
        os.environ[REIMPORT_VARIABLE] = self.name
        try:
            run_confined(session, lambda: importlib.import_module(self.name))
        except BaseException as error:
            return Replayed(refusal=describe_exception(error)[:MAX_TEXT])
        finally:
            os.environ.pop(REIMPORT_VARIABLE, None)
        return Replayed()


class Repeating(Reply):
    """The child now repeats one of the host's imports, or with no `module` has finished that."""

    module: str | None = None


@contextmanager
def confining_repeats(session: Session) -> Iterator[None]:
    """Within a `with` block, confine each import of a module that the host has run."""

    def find_and_load(original: Callable[..., T], name: str, *rest: Any) -> T:
        is_repeat = name in session.hosts_modules and name not in sys.modules
        # A thread that confined code has started is confined already.
        may_hand_over = threading.current_thread() is threading.main_thread()
        if not is_repeat or not may_hand_over or session.is_repeating or _imp.lock_held():
            return original(name, *rest)
        session.send(Repeating(module=name))
        session.is_repeating = True
        try:
            return run_confined(session, lambda: original(name, *rest))
        finally:
            session.is_repeating = False
            session.send(Repeating())

    patches = Patches()
    if session.hosts_modules:
        patches.wrap(_bootstrap, "_find_and_load", find_and_load)
    try:
        yield
    finally:
        patches.undo()


def run_confined(session: Session, run_import: Callable[[], T]) -> T:
    """Run an import on the confined thread, and spare it some needless failures."""
    patches = Patches()
    patches.wrap(builtins, "open", _open_or_discard)
    patches.wrap(io, "open", _open_or_discard)
    # Only the main thread may set a handler.
    patches.wrap(_signal, "signal", lambda _, number, handler: _signal.getsignal(number))
    # An exit handler would run later, on the main thread, which is free.
    patches.wrap(atexit, "register", lambda _, function, *arguments, **keywords: function)
    # The main thread holds the lock of each module that it is importing, and waits for this import.
    patches.replace(_bootstrap, "_module_locks", {})
    try:
        with _scratch_as_temporary_folder(session.scratch_folder):
            return session.call(run_import, CONFINED_PYTHON)
    finally:
        patches.undo()


def _open_or_discard(
    original: Callable[..., T], file: Any, mode: str = "r", *rest: Any, **keywords: Any
) -> T:
    """Open a file. If a module may not open its log, let it write to nowhere and go on."""
    try:
        return original(file, mode, *rest, **keywords)
    except PermissionError:
        if "r" in mode:
            raise
    return original(os.devnull, mode.replace("x", "w"), *rest, **keywords)


@contextmanager
def _scratch_as_temporary_folder(folder: str | None) -> Iterator[None]:
    usual = os.environ.get("TMPDIR")
    if folder:
        with suppress(OSError):  # it is there already, or the import must do without
            os.mkdir(folder, 0o700)
        os.environ["TMPDIR"] = folder
    try:
        yield
    finally:
        if usual is None:
            os.environ.pop("TMPDIR", None)
        else:
            os.environ["TMPDIR"] = usual
