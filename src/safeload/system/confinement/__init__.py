"""Keeps one thread of a child from affecting anything outside the child.

- `confine_thread()` makes such calls fail on the calling thread. It returns True if the system can
  also watch a thread. On False, the thread may be confined in part or not at all.
- `release_thread()` undoes that. It is None on a system that confines a thread for good.
- `watch_thread(may_exec=False)` makes the first such call end the child, before the call takes
  effect. `process.was_stopped` recognises that ending. It raises OSError if it cannot.

This guards against accidents. It is no defence against code that tries to escape.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

if sys.platform == "win32":
    from . import windows as _system
else:
    from . import linux as _system

confine_thread = _system.confine_thread
release_thread: Callable[[], None] | None = _system.release_thread
watch_thread = _system.watch_thread
