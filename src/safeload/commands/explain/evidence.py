"""What `explain` has seen of a program: its Pythons, and how some of their processes ended."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any

from ...advice.packages import package_of
from ...base import files
from ...base.results import Conflict
from ...catalog.packages import Package
from ...engine.stacks import NativeFrame, Stack
from .loader_log import Load

_LOADING_FUNCTIONS = {"dlopen", "dlmopen", "_dl_open"}
_EXITING_FUNCTIONS = {"exit", "__run_exit_handlers", "Py_Exit", "Py_Finalize", "Py_FinalizeEx"}
# The functions of importlib that call an extension module's init function.
_INITIALIZING_FUNCTIONS = {"create_module", "exec_module"}


@dataclass(eq=False)
class Python:
    """One run of an interpreter. Its forks belong to it."""

    pid: int
    executable: str = ""  # empty if the process has not reported its start
    folder: str = os.sep  # its working directory at the start
    variables: dict[str, str] = field(default_factory=dict)  # those that steer its searches
    module_path: list[str] = field(default_factory=list)  # as far as that is known
    descriptor: int | None = None  # on which its faulthandler writes
    loads: list[Load] = field(default_factory=list)
    crashes: list[Crash] = field(default_factory=list)
    # After an uncaught exception: the modules on its traceback, and then all of `sys.modules`.
    importing: list[str] | None = None
    imported: list[str] = field(default_factory=list)
    problems: list[Conflict] = field(default_factory=list)  # other than those of its crashes

    def loads_of(self, pid: int) -> list[Load]:
        """List the loads of one process, with those that a fork has inherited."""
        return [load for load in self.loads if load.pid in (self.pid, pid)]


@dataclass(eq=False)
class Crash:
    """A process that has crashed or hangs, with the stack of the thread at fault."""

    pid: int
    ending: str  # such as "died of SIGSEGV"
    signal: int | None
    stack: Stack = field(default_factory=Stack)
    is_hung: bool = False
    other_threads: list[Stack] = field(default_factory=list)  # of a process that hangs
    running_load: Load | None = None  # a `dlopen` that some thread had not finished
    is_exiting: bool = False  # the destructors had begun
    problem: Conflict | None = None
    is_diagnosed: bool = False  # the problem has come from repeating the crash in a child

    @cached_property
    def phase(self) -> str:
        """What the thread was doing. The innermost of loading and initializing counts."""
        if self.is_hung:
            return "hung"
        if self.is_loading:
            return "loading"
        callers = [frame.function for frame in self.stack.python[:2]]
        if callers[:1] == ["_call_with_frames_removed"] and callers[-1] in _INITIALIZING_FUNCTIONS:
            return "initializing"
        symbols = {frame.symbol for frame in self.stack.native}
        return "exiting" if self.is_exiting or symbols & _EXITING_FUNCTIONS else "running"

    @property
    def is_loading(self) -> bool:
        """Whether the thread was in `dlopen`. With no native frames, any thread's load counts."""
        if not self.stack.native:
            return self.running_load is not None
        return any(frame.symbol in _LOADING_FUNCTIONS for frame in self.inner_frames)

    @property
    def inner_frames(self) -> list[NativeFrame]:
        """The native frames that the innermost Python code has called."""
        inner = takewhile(lambda frame: isinstance(frame, NativeFrame), self.stack.frames)
        return Stack(tuple(inner)).native

    @cached_property
    def library(self) -> str | None:
        """The file being loaded, or else the innermost that is neither Python's nor a runtime."""
        if self.is_loading and (load := self.running_load):
            mapped = [each.tried for each in (load, *load.dependencies) if each.is_found]
            return load.constructing or mapped[-1]
        return next((frame.library for frame in self.stack.in_libraries), None)

    @property
    def package(self) -> Package | None:
        """The package that has installed `library`."""
        return package_of(self.library) if self.library else None

    def to_dict(self) -> dict[str, Any]:
        """Return an item of "crashes"."""
        package = self.package
        return {
            "pid": self.pid,
            "signal": self.signal,
            "phase": self.phase,
            "library": self.library,
            "package": package.name if package else None,
            "native": [dict(vars(frame)) for frame in self.stack.native],
            "python": [dict(vars(frame)) for frame in self.stack.python],
        }


def is_by_python(load: Load) -> bool:
    """Say whether Python code has asked for a load: by an import, or through ctypes or cffi."""
    return load.is_direct and NativeFrame(load.by, None).is_pythons


def is_import(load: Load) -> bool:
    """Say whether a load is that of an extension module."""
    return is_by_python(load) and not os.path.basename(load.by).startswith("_")


def chain_of(path: str, loads: list[Load]) -> list[Load]:
    """List the load of a file, then the load of the file that asked for it, and so on."""
    by_identity = {files.identity(load.tried): load for load in reversed(loads) if load.is_found}
    chain: list[Load] = []
    while (load := by_identity.get(files.identity(path))) and load not in chain:
        chain.append(load)
        if is_by_python(load):
            break
        path = load.by
    return chain
