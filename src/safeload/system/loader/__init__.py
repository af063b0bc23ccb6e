"""The system loader's rules, so that we can tell what it would do without asking it to.

Names: `parse_name(file name)` gives a `Name`, or None if that is no library's name.
`is_file_name(text)` tells "libfoo.so.1" from "foo", and `pattern(stem)` spells the second for
people. Two names are the same to the loader if their `name_key` is. `is_virtual(name)` says that
a dependency is no file at all. Without `HAS_SCOPES`, no library sees another's symbols unasked.

Folders: `library_path()` is the user's list, `system_folders(wanted)` the system's, and
`own_folders(binary)` those that a library names for itself. `is_system(folder)` recognises the
second kind. `resolve(name, users, late)` is the file that the loader would open for `users[0]`,
which the other users brought in; `late` means that the library asks for it while running.
`may_be_overlooked(folder)` says that this process's loader might skip it all the same.

`child_setting(preloaded)` is the environment, and the arguments for `native.become_child`, that
give a child's loader the same rules as ours.
"""

from __future__ import annotations

import sys

from ...errors import ProbeUnavailableError
from .files import read as read
from .files import try_read as try_read

if sys.platform == "win32":
    from . import windows as _system
else:
    from . import linux as _system

HAS_SCOPES = _system.HAS_SCOPES
parse_name = _system.parse_name
is_file_name = _system.is_file_name
pattern = _system.pattern
name_key = _system.name_key
is_virtual = _system.is_virtual
library_path = _system.library_path
system_folders = _system.system_folders
own_folders = _system.own_folders
is_system = _system.is_system
may_be_overlooked = _system.may_be_overlooked
resolve = _system.resolve
child_setting = _system.child_setting


def require_supported() -> None:
    if sys.platform not in ("linux", "win32"):
        raise ProbeUnavailableError(
            f"{sys.platform} is not supported: safeload works on Linux and Windows"
        )
