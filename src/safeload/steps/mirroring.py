"""The steps that manage the child itself: its settings, its mode and its exit."""

from __future__ import annotations

import ctypes
import gc
import os
import sys

from ..system import WATCHED, child, confinement, native
from . import DEPTH_VARIABLE, Reply, Step, pack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

    from .session import Session

Variables = tuple[tuple[bytes, bytes], ...]
Destructors = tuple[tuple[bytes, tuple[int, ...]], ...]  # each path, with its `Binary.destructors`


def encode_variables(variables: Mapping[str, str]) -> Variables:
    """Prepare an environment for a step."""
    return tuple([(os.fsencode(name), os.fsencode(value)) for name, value in variables.items()])


class Adopt(Step):
    """Take on the host's module path, arguments and dlopen flags."""

    path: tuple[bytes, ...]
    argv: tuple[bytes, ...]
    dlopen_flags: int | None

    @classmethod
    def from_host(cls) -> Adopt:
        """Return the step that lets a child import whatever this process can."""
        path = [os.fsencode(entry) for entry in sys.path if isinstance(entry, str)]
        argv = map(os.fsencode, getattr(sys, "argv", []))
        dlopen_flags = sys.getdlopenflags() if hasattr(sys, "getdlopenflags") else None
        return cls(tuple(path), tuple(argv), dlopen_flags)

    def perform(self, session: Session) -> Reply:
        session.runs_python = True
        sys.path[:] = map(os.fsdecode, self.path)
        sys.argv[:] = map(os.fsdecode, self.argv)
        if sys.platform != "win32" and self.dlopen_flags is not None:
            sys.setdlopenflags(self.dlopen_flags)
        return Reply()


class Following(Reply):
    """The child has taken on the host's settings."""

    can_watch: bool = False


class Follow(Step):
    """Take on the host's settings. This makes the child a mirror."""

    variables: Variables
    dll_directories: tuple[str, ...]
    limits: Any  # from `child.read_limits`
    stack_size: int | None
    idle_seconds: float | None

    reply_type = Following

    def perform(self, session: Session) -> Reply:
        variables = {os.fsdecode(name): os.fsdecode(value) for name, value in self.variables}
        variables[DEPTH_VARIABLE] = (session.variables or os.environ)[DEPTH_VARIABLE]
        if variables != session.variables:
            session.variables = variables
            _set_variables(variables)
        child.set_dll_directories(list(self.dll_directories))
        child.set_limits(self.limits)
        session.start_confined_worker()
        session.stack_size, session.idle_seconds = self.stack_size, self.idle_seconds
        return Following(can_watch=session.can_watch)


class Begin(Step):
    """Set the mode for the steps that follow."""

    mode: str
    restores_variables: bool  # undo what libraries have set in the child

    def perform(self, session: Session) -> Reply:
        if self.restores_variables and session.variables:
            _set_variables(session.variables)
        # Python code must be able to write files, so a child that runs it keeps a free main thread.
        if self.mode == WATCHED and not session.runs_python:
            session.watch_main()
        else:
            child.reset_crash_handlers()
        session.mode = self.mode
        return Reply()


def _set_variables(wanted: dict[str, str]) -> None:
    present = child.variables()
    for name in {*present, *os.environ} - wanted.keys():
        os.environ.pop(name, None)
        os.unsetenv(name)  # in case only native code has set it
    for name, value in wanted.items():
        if not value == present.get(name) == os.environ.get(name):
            os.environ[name] = value


class DropThreads(Step):
    """Go on in a fork of the child, which lacks the threads that the host's libraries started."""

    def perform(self, session: Session) -> Reply:
        if sys.platform != "win32":
            from ..system.linux.fork import fork_call

            if pid := next(fork_call()):
                os.waitpid(pid, 0)
                child.exit_immediately()
            session.forget_threads()
        return Reply()


class StartWatched(Step):
    """Become a Python that is watched from its first instruction, and that prints "started"."""

    variables: Variables

    def perform(self, session: Session) -> Reply:
        confinement.watch_thread(may_exec=True)
        code = "import posix; posix.write(1, b'started'); posix._exit(0)"
        os.execve(sys.executable, [sys.executable, "-I", "-S", "-c", code], dict(self.variables))


class Names(Reply):
    """Some file names."""

    names: tuple[bytes, ...] = ()


class ListLibraries(Step):
    """Name every library that the child has loaded."""

    reply_type = Names
    reports_state = False

    def perform(self, session: Session) -> Reply:
        return Names(names=tuple(native.library_names()))


class Exit(Step):
    """Exit normally, and run the destructors of some libraries. None means all libraries.

    The reply comes, if at all, after the last destructor.
    """

    libraries: Destructors | None

    def perform(self, session: Session) -> Reply:
        if session.is_mirror:
            gc.freeze()  # collecting a large package's objects would double the time of the exit
            _keep_objects_of(session.hosts_modules)
        child.exit_normally(self.libraries, session.replies, pack(Reply()))


def _keep_objects_of(names: frozenset[str]) -> None:
    """Keep the objects of some modules alive through the exit, so that no `__del__` runs."""
    modules = [sys.modules[name] for name in names & sys.modules.keys()]
    contents = [dict(module.__dict__) for module in modules if type(module) is type(sys)]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(contents))
