"""What a library's start-up code can change in the process. Only a child imports this package.

`observe()` returns a value for each of "signals", "working-directory", "descriptors", "files" and
perhaps "writes". If a value differs after a library has loaded, the library has had that effect.
The first three are hazards. "files" changes when a file is made in a folder that often holds lock
files, and "writes" when anything is written anywhere.

`lock_files()` names what those folders hold. It is slower, and ignores a file that came and went.

`undo_replay()` takes back the effects of the host's own libraries. The host has outlived those,
so they must neither end the child later nor hide the same effect of a candidate.
"""

import sys

if sys.platform == "win32":
    from . import windows as _system
else:
    from . import linux as _system

observe = _system.observe
lock_files = _system.lock_files
undo_replay = _system.undo_replay
