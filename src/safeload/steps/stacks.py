"""The steps that show where a process has crashed or hangs. They are for Linux only."""

from __future__ import annotations

import json
import os
import sys

from . import Reply, Step

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .session import Session

_MAX_FRAMES = 300  # from each end of a stack, which may have overflowed


class FreezeOnCrash(Step):
    """Have the child freeze when it crashes, so that the host can read its stacks."""

    def perform(self, session: Session) -> Reply:
        if sys.platform != "win32":
            from ..system.linux import freeze

            freeze.arm(reader=os.getppid())
        return Reply()


class Stacks(Reply):
    """The frames of each thread, innermost first, by the thread's id, as JSON.

    A native frame is [library, symbol, address], and a Python frame is [file, line, function].
    """

    text: str = "{}"


class ReadStacks(Step):
    """Read another process's stacks with pystack, which is native code and so needs a child."""

    pid: int
    folder: str  # where the host has pystack

    reply_type = Stacks

    def perform(self, session: Session) -> Stacks:
        sys.path.append(self.folder)
        from pystack.engine import NativeReportingMode, get_process_threads

        threads = get_process_threads(self.pid, native_mode=NativeReportingMode.ALL)
        return Stacks(text=json.dumps({thread.tid: _merged_frames(thread) for thread in threads}))


def _merged_frames(thread: Any) -> list[tuple[object, ...]]:
    """Put each Python frame before the call of the interpreter's loop that runs it.

    One call of that loop runs an "entry" frame, and the Python functions which that frame calls.
    """
    from pystack.types import frame_type

    unplaced, frames = list(thread.frames), list[tuple[object, ...]]()

    def place_python_frames(until_entry: bool) -> None:
        while unplaced:
            frame = unplaced.pop()
            frames.append((frame.code.filename, frame.code.location.lineno, frame.code.scope))
            if until_entry and frame.is_entry:
                break

    for native in reversed(thread.native_frames):
        if frame_type(native, thread.python_version) == native.FrameType.EVAL:
            place_python_frames(until_entry=True)
        frames.append((native.library, native.symbol, native.address))
    place_python_frames(until_entry=False)  # the native stack may have ended early
    del frames[_MAX_FRAMES:-_MAX_FRAMES]
    return frames
