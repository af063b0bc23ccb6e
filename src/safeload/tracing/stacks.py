"""The stack of a thread, from the tracer or from faulthandler's output."""

from __future__ import annotations

import os
import re

from ..base.record import Record
from ..system import headers, loader

_START_OF_DUMP = re.compile("Fatal Python error: |Windows fatal exception: ")
_FRAME_IN_DUMP = re.compile(r'^  File "(.*)", line (\d+) in (.*?)\r?$', re.MULTILINE)
_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)")
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}$")
_PYTHONS_FILE = re.compile(r"python[\d.]*[dtmu]*|libpython3.*|libffi[.-].*|_cffi_backend\..*")


class PythonFrame(Record):
    """A call in Python code."""

    file: str
    line: int
    function: str


class NativeFrame(Record):
    """A call in native code. A library that was stripped names only the functions it exports."""

    library: str
    symbol: str | None

    @property
    def function(self) -> str:
        """The symbol without a return type, template arguments, parameters or Rust's hash."""
        name = _RUST_HASH.sub("", self.symbol or "?").replace("(anonymous namespace)::", "")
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


class Stack(Record):
    """The frames of one thread, innermost first."""

    frames: tuple[NativeFrame | PythonFrame, ...] = ()
    thread: int = 0  # its id, if that is known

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


def read_dump(output: str) -> tuple[str, Stack]:
    """Return the last fault that faulthandler has named, such as "Aborted", and its stack.

    A timer's dump names no current thread, and ends with the main thread.
    """
    *earlier, dump = _START_OF_DUMP.split(output)
    fault = dump.partition("\n")[0].strip() if earlier else ""
    start = "Current thread 0x" if "Current thread 0x" in dump else "Thread 0x"
    rows = _FRAME_IN_DUMP.findall(dump.rpartition(start)[2].partition("Thread 0x")[0])
    frames = [PythonFrame(file, int(line), function) for file, line, function in rows]
    return fault, Stack(tuple(frames))
