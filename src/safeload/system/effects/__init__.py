"""What a library's start-up code can change in a child.

- `observe()` returns a value for each of the hazards "signals", "working-directory" and
  "descriptors". If a value differs after a library has loaded, the library has that hazard.
- `Replay()` is made before the host's libraries are replayed, and its `undo()` takes back their
  effects. The host has outlived those effects, so they must neither end the child later nor hide
  the same effect of a candidate.
- `reset_crash_handlers()` keeps a replayed library's handler from running on an unwatched thread.

For code that runs unwatched, these two give a guess at whether it has made a file:

- `file_activity()` changes when a folder that often holds lock files does, or at any write.
- `lock_files()` names what those folders hold. It is slower, and ignores a file that came and went.
"""

import sys

if sys.platform == "win32":
    from . import windows as _system
else:
    from . import linux as _system

observe = _system.observe
Replay = _system.Replay
reset_crash_handlers = _system.reset_crash_handlers
file_activity = _system.file_activity
lock_files = _system.lock_files
