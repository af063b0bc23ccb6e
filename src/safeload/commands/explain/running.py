"""`safeload explain --pid`: says where a running process is. The process then goes on."""

from __future__ import annotations

import sys

from ...base.errors import SafeloadError
from ...base.modules import folder_above
from . import text
from .evidence import Crash, Python


def describe_process(pid: int) -> list[str]:
    """Return the lines on one process. It is held for as long as its stacks are read."""
    if sys.platform == "win32":
        raise SafeloadError("--pid needs ptrace, which Windows lacks")
    else:  # noqa: RET506  # so that a type checker for Windows skips it
        from ...tracing.linux_tracer import snapshot_of

        try:
            crash = Crash.of(snapshot_of(pid, folder_above("pystack")))
        except ProcessLookupError:
            raise SafeloadError(f"there is no running process with the id {pid}") from None
        except OSError as error:
            remedy = "run this as root, and in a container with the capability SYS_PTRACE"
            raise SafeloadError(
                f"cannot trace process {pid} ({error.strerror}): {remedy}"
            ) from None
        gap = text.describe_gap(crash.gap) if crash.gap else []
        return [*text.describe_crash(crash._replace(ending="is running"), Python(pid)), *gap]
