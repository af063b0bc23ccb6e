"""Stacks as people read them, and the stack of a probe that crashes or hangs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress

from ...base.modules import folder_above
from ...base.record import Record
from ...parent import MAX_RESULT, MIN_START_SECONDS, Cancelled, Child, Waiting
from ...steps import Reply, Step
from ...steps.tracing import AllowTracing, Stacks, TraceProbe
from ...system import CONFINED, headers, loader
from ...tracing import NativeCall, PythonFrame, ThreadStack
from ..children.mirror import Mirror
from ..host import Host

_NO_LIMIT = 1e9  # the diagnosis has a deadline of its own
_SECONDS_TO_ANSWER = 0.5  # for a tracer whose process has gone on
_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)")
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}$")
_PYTHONS_FILE = re.compile(r"python[\d.]*[dtmu]*|libpython3.*|libffi[.-].*|_cffi_backend\..*")


class NativeFrame(NativeCall):
    """A call in native code, and what kind of code that is."""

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

    @classmethod
    def of(cls, stack: ThreadStack) -> Stack:
        """Take over what the tracer has read."""
        frames = [
            each if isinstance(each, PythonFrame) else NativeFrame(each.library, each.symbol)
            for each in stack.frames
        ]
        return cls(tuple(frames))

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


def of_probe(steps: Sequence[Step], host: Host, mirror: Mirror, seconds: float) -> list[Stack]:
    """Run steps in a confined child that a second child traces, for at most some `seconds`.

    Return the stack of the thread that crashes, or else of every thread. The list is empty where
    stacks cannot be read. The mirror's child is left to be ended.
    """
    pystack = folder_above("pystack")
    if sys.platform == "win32" or pystack is None:
        return []
    mirror.start(host, runs_python=bool(host.imports) or any(step.runs_python for step in steps))
    mirror.run(host, [AllowTracing()], _NO_LIMIT, CONFINED)
    if mirror.child_pid is None:
        return []
    tracer, waiting = Child.spawn({}, limit=MAX_RESULT), mirror.waiting
    found: list[Stacks] = []

    def has_found(seconds_to_wait: float = 0) -> bool:
        answer = None if found else tracer.receive(Stacks, tracer.deadline(seconds_to_wait))
        if isinstance(answer, Stacks):
            found.append(answer)
        return bool(found)

    try:
        tracer.waiting = waiting
        tracer.send([TraceProbe(mirror.child_pid, seconds, pystack)], MIN_START_SECONDS)
        if isinstance(tracer.receive(Reply, tracer.deadline(MIN_START_SECONDS)), Reply):
            mirror.waiting = Waiting(lambda: waiting.is_cancelled() or has_found())
            with suppress(Cancelled):
                mirror.run(host, steps, _NO_LIMIT, CONFINED)
            has_found(_SECONDS_TO_ANSWER)
    finally:
        mirror.waiting = waiting
        tracer.close()
    return [Stack.of(thread) for each in found for thread in each.threads]
