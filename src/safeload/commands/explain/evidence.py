"""What `explain` has seen of a program: its Pythons, their loads, and how some processes ended."""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property
from itertools import takewhile
from typing import Any

from ...advice.packages import package_of
from ...base import files, paths
from ...base.causes import Unusable
from ...catalog.packages import Package
from ...system import headers, loader, native, process
from ...tracing import Opening, Snapshot
from ...tracing.stacks import NativeFrame, Stack

_MAX_LOADS = 20_000  # of one Python
_EXITING_FUNCTIONS = {"exit", "__run_exit_handlers", "Py_Exit", "Py_Finalize", "Py_FinalizeEx"}
# The functions of importlib that call an extension module's init function.
_INITIALIZING_FUNCTIONS = {"create_module", "exec_module"}
_EXTENSION_NAME = re.compile(r"\w+\.(cpython-[\w-]+|abi3)\.so")


@dataclass(eq=False)
class Load:
    """One request to the loader: a `dlopen`, or a dependency."""

    pid: int
    name: str
    by: str  # the file that asked
    path: str | None  # None if the load has failed, or has not returned
    is_direct: bool = True  # a `dlopen`
    flags: int = 0
    folder: str = os.sep  # in which a relative name starts
    time: float = field(default_factory=time.monotonic)

    @classmethod
    def of(cls, pid: int, opening: Opening, path: str | None) -> Load:
        """Take over what the tracer has seen."""
        path = path and paths.absolute(os.path.join(opening.folder, path))
        return cls(pid, opening.name, opening.caller, path, True, opening.flags, opening.folder)

    @property
    def key(self) -> object:
        """What a repetition of the load has too."""
        return self.pid, self.name, self.by, self.is_global, self.path is None

    @property
    def is_global(self) -> bool:
        """Whether the load is for the global scope."""
        return native.has_global_flag(self.flags)

    @cached_property
    def tried(self) -> str:
        """The file that was loaded, or that the loader would find, or else the bare name."""
        if self.path:
            return self.path
        if os.path.dirname(self.name):
            name = loader.expand_tokens(self.name, origin=os.path.dirname(self.by))
            return paths.absolute(os.path.join(self.folder, name))
        caller = headers.try_read(self.by)
        return loader.resolve(self.name, [caller] if caller else [], is_late=True) or self.name

    @property
    def is_by_python(self) -> bool:
        """Whether Python code has asked for the load: by an import, or through ctypes or cffi."""
        return self.is_direct and NativeFrame(self.by, None).is_pythons

    @property
    def is_pythons_own(self) -> bool:
        """Whether the load is that of a standard extension module."""
        return NativeFrame(self.name, None).is_pythons

    @cached_property
    def is_import(self) -> bool:
        """Whether the load is that of an extension module.

        The caller cannot tell, since ctypes may be built into Python, and the guard uses ctypes.
        """
        name = os.path.basename(self.name)
        if not self.is_by_python or not os.path.dirname(self.name):
            return False
        if _EXTENSION_NAME.fullmatch(name):
            return True
        binary = headers.try_read(self.tried)
        try:
            return bool(binary and not binary.missing_exports([f"PyInit_{name.partition('.')[0]}"]))
        except Unusable:
            return False


@dataclass(eq=False)
class Python:
    """One run of an interpreter. Its forks belong to it."""

    pid: int
    executable: str = ""  # empty if the process has not reported its start
    folder: str = os.sep  # its working directory at the start
    variables: dict[str, str] = field(default_factory=dict)  # those that steer its searches
    module_path: list[str] = field(default_factory=list)  # as far as that is known
    may_be_run: bool = True  # False for another user's, whose word `explain` does not take

    direct_loads: dict[object, Load] = field(default_factory=dict)  # by their keys
    libraries: dict[str, None] = field(default_factory=dict)  # all that were seen, in any process

    # After an uncaught exception: the failed imports on its traceback, and the top-level modules.
    importing: list[str] | None = None
    imported: list[str] = field(default_factory=list)
    looks_native: bool = False  # the exception speaks of a library, or an import has raised it
    absent_module: str | None = None  # that the exception says was not found
    libraries_with_threads: set[str] = field(default_factory=set)  # as a hang has shown them

    @property
    def has_something_to_explain(self) -> bool:
        """Whether a load has failed, or an exception was not caught."""
        has_failed_load = any(not load.path for load in self.direct_loads.values())
        return has_failed_load or self.importing is not None

    def add_load(self, load: Load) -> None:
        """Record a `dlopen`, unless its process has made the same one before."""
        if len(self.direct_loads) < _MAX_LOADS:
            self.direct_loads.setdefault(load.key, load)

    def loads(self, pid: int | None = None) -> list[Load]:
        """List the loads, each followed by the dependencies that it has brought in.

        With `pid`, only those of one process, and those that a fork has inherited.
        """
        direct = [
            each
            for each in list(self.direct_loads.values())
            if pid in (None, each.pid) or each.pid == self.pid
        ]
        return with_dependencies(direct, list(self.libraries), self.executable)


def with_dependencies(direct: Sequence[Load], libraries: Iterable[str], program: str) -> list[Load]:
    """Put after each load the `libraries` that it needs, and that nothing earlier has needed."""
    unplaced = {each.name: each for each in filter(None, map(headers.try_read, libraries))}

    def brought_in_by(root: Load) -> list[Load]:
        loads = [root]
        for load in loads:  # breadth first, as the loader goes
            dependent = headers.try_read(load.path) if load.path else None
            if dependent:
                unplaced.pop(dependent.name, None)
            for name in dependent.needed if dependent else ():
                if found := unplaced.pop(name, None):
                    loads.append(Load(root.pid, name, load.tried, found.path, False, root.flags))
        return loads

    brought_in_by(Load(0, program, "", program))
    return [load for root in direct for load in brought_in_by(root)]


def chain_of(path: str, loads: list[Load]) -> list[Load]:
    """List the load of a file, then the load of the file that asked for it, and so on."""
    by_identity = {files.identity(load.path): load for load in reversed(loads) if load.path}
    chain: list[Load] = []
    while (load := by_identity.get(files.identity(path))) and load not in chain:
        chain.append(load)
        if load.is_by_python:
            break
        path = load.by
    return chain


class Crash(Snapshot):
    """A process that has crashed or hangs, and what is to blame."""

    ending: str = "hangs"  # or such as "died of SIGSEGV"
    running_load: Load | None = None  # a `dlopen` that the thread had not finished
    library: str | None = None

    @classmethod
    def of(cls, snapshot: Snapshot) -> Crash:
        """Take over what the tracer has read."""
        number, ending = snapshot.signal, cls.ending
        if number and snapshot.is_stuck:
            ending = f"was stuck, and was sent {signal.Signals(number).name}"
        elif number:
            ending = process.describe((number, None))
        load = Load.of(snapshot.pid, snapshot.opening, None) if snapshot.opening else None
        library = _library_at_fault(snapshot, load)
        return cls(**vars(snapshot), ending=ending, running_load=load, library=library)

    @property
    def phase(self) -> str:
        """What the thread was doing. The innermost of loading and initializing counts."""
        if self.is_stuck:
            return "hung"
        callers = [frame.function for frame in self.stack.python[:2]]
        if self.running_load:
            return "loading"
        if callers[:1] == ["_call_with_frames_removed"] and callers[-1] in _INITIALIZING_FUNCTIONS:
            return "initializing"
        symbols = {frame.symbol for frame in self.stack.native}
        # A stripped libc may not name `exit`. After `main`, only the entry point is Python's.
        pythons_symbols = [frame.symbol for frame in self.stack.native if frame.is_pythons]
        has_main_returned = pythons_symbols == ["_start"]
        return "exiting" if has_main_returned or symbols & _EXITING_FUNCTIONS else "running"

    @property
    def inner_frames(self) -> list[NativeFrame]:
        """The native frames that the innermost Python code has called."""
        inner = takewhile(lambda frame: isinstance(frame, NativeFrame), self.stack.frames)
        return Stack(tuple(inner)).native

    @property
    def package(self) -> Package | None:
        """The package that has installed `library`."""
        return package_of(self.library) if self.library else None

    def to_dict(self) -> dict[str, Any]:
        """Return an item of "crashes"."""
        package, when = self.package, datetime.fromtimestamp(self.time, timezone.utc)
        return {
            "pid": self.pid,
            "time": when.isoformat(timespec="milliseconds"),
            "signal": None if self.is_stuck else self.signal,
            "phase": self.phase,
            "library": self.library,
            "package": package.name if package else None,
            "native": [dict(vars(frame)) for frame in self.stack.native],
            "python": [dict(vars(frame)) for frame in self.stack.python],
        }


def _library_at_fault(snapshot: Snapshot, running_load: Load | None) -> str | None:
    """Name the file being loaded, or else the innermost that is neither Python's nor a runtime."""
    stack = snapshot.stack
    if running_load is None:
        return next((frame.library for frame in stack.in_libraries), None)
    # The loader has called the constructor of that file, or of a dependency.
    in_load = takewhile(lambda frame: frame.symbol != "dlopen", stack.native)
    constructors = Stack(tuple(in_load)).in_libraries
    is_whole = "dlopen" in [frame.symbol for frame in stack.native]
    if constructors and is_whole:
        return constructors[-1].library
    return snapshot.unreadable_file or running_load.tried
