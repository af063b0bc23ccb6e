"""The stacks of a process that has crashed or hangs, with native and Python frames merged."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable

from ..base.errors import ProbeUnavailableError
from ..base.modules import find_spec
from ..base.record import Record
from ..parent import MAX_RESULT, Child, never
from ..steps.stacks import ReadStacks, Stacks
from ..system import headers, loader

_READ_SECONDS = 60  # pystack reads the symbols of every library
_HANDLER_DEPTH = 12  # frames within which a signal's handlers end
_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)")
_PYTHONS_FILE = re.compile(r"python[\d.]*[dtmu]*|libpython3.*|libffi[.-].*|_cffi_backend\..*")


class NativeFrame(Record):
    """A call in native code. A library that was stripped names only the functions it exports."""

    library: str
    symbol: str | None

    @property
    def function(self) -> str:
        """The symbol without C++'s return type, template arguments and parameters."""
        name = (self.symbol or "?").replace("(anonymous namespace)::", "")
        while (shorter := _INNERMOST_BRACKETS.sub("", name)) != name:
            name = shorter
        names = [word for word in name.split() if "::" in word]
        return names[-1] if names else name

    @property
    def is_pythons(self) -> bool:
        """Whether the frame is in the interpreter, its standard modules, or its way into C."""
        folder, name = os.path.split(self.library)
        return bool(_PYTHONS_FILE.fullmatch(name)) or folder.endswith("lib-dynload")

    @property
    def is_runtime(self) -> bool:
        """Whether the frame is in the C or C++ runtime, the loader or the kernel."""
        binary = headers.try_read(self.library)
        return loader.is_runtime(binary.name) if binary else not os.path.isabs(self.library)


class PythonFrame(Record):
    """A call in Python code."""

    file: str
    line: int
    function: str


class Stack(Record):
    """The frames of one thread, innermost first."""

    frames: tuple[NativeFrame | PythonFrame, ...] = ()

    @property
    def native(self) -> list[NativeFrame]:
        """The native frames."""
        return [frame for frame in self.frames if isinstance(frame, NativeFrame)]

    @property
    def python(self) -> list[PythonFrame]:
        """The Python frames."""
        return [frame for frame in self.frames if isinstance(frame, PythonFrame)]

    @property
    def in_libraries(self) -> list[NativeFrame]:
        """The frames that are neither Python's nor a runtime's. The first is the one at fault."""
        return [frame for frame in self.native if not (frame.is_pythons or frame.is_runtime)]


def is_available() -> bool:
    """Say whether native stacks can be read here."""
    return sys.platform != "win32" and find_spec("pystack") is not None


def read(
    pid: int, frozen: int | None, is_cancelled: Callable[[], bool] = never
) -> dict[int, Stack]:
    """Return each thread's stack by the thread's id. Raises ProbeUnavailableError.

    The stack of the thread `frozen` starts at its crash, without the signal's handlers.
    """
    spec = find_spec("pystack")
    if sys.platform == "win32" or spec is None or spec.origin is None:
        raise ProbeUnavailableError("pystack is not installed")
    step = ReadStacks(pid, os.path.dirname(os.path.dirname(spec.origin)))
    child = Child.spawn({}, limit=MAX_RESULT)  # with no DEBUGINFOD_URLS, so nothing is fetched
    child.is_cancelled = is_cancelled
    try:
        outcome = child.run([step], _READ_SECONDS)
    finally:
        child.close()
    for _, reply in outcome.replies:
        assert isinstance(reply, Stacks)
        threads = {int(thread): rows for thread, rows in json.loads(reply.text).items()}
        if frozen in threads:
            del threads[frozen][: _handler_frame_count(threads[frozen])]
        return {thread: _parse(rows) for thread, rows in threads.items()}
    reason = getattr(outcome.failure, "text", None) or getattr(outcome.failure, "ending", "")
    if "not permitted" in reason or "Permission" in reason:
        raise ProbeUnavailableError("this system forbids ptrace")
    raise ProbeUnavailableError(f"pystack failed: {reason}")


def _parse(rows: list[tuple[str, str | int, str | int]]) -> Stack:
    frames: list[NativeFrame | PythonFrame] = []
    for place, detail, last in rows:
        if isinstance(detail, int):
            frames.append(PythonFrame(place, detail, str(last)))
        else:
            symbol = detail.partition("@")[0].removesuffix(" (inlined)")
            frames.append(NativeFrame(place, None if symbol == "???" else symbol))
    return Stack(tuple(frames))


def _handler_frame_count(rows: list[tuple[str, str | int, str | int]]) -> int:
    """Count the frames of the handler that has frozen a thread; see `system/linux/freeze.py`.

    Handlers are called by a trampoline, in libc or the kernel, which may have no name. It is the
    first such frame after `sleep`, since a JVM's handler may come between. It is on the stack a
    second time if another handler, such as faulthandler's, has raised the signal again.
    """
    inner = rows[:_HANDLER_DEPTH]
    for index, (libc, symbol, _) in enumerate(inner):
        if symbol in ("sleep", "__sleep"):
            for library, _, trampoline in inner[index + 1 :]:
                if library == libc or not os.path.isabs(library):
                    return max(count for count, row in enumerate(inner, 1) if row[2] == trampoline)
    return 0
