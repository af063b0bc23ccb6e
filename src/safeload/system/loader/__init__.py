"""A model of the system loader, which tells what the loader would do without loading anything.

Files: `read(path)` and `try_read(path)` give a library file's header.

Names:

- `parse_name(file_name)` gives a `Name`, or None if no library would have that file name.
- `is_file_name(text)` tells "libfoo.so.1" from "foo".
- `pattern(stem)` shows people which files "foo" stands for.
- `name_key(name)` is equal for two names that the loader treats as one.
- `is_virtual(name)` says that a dependency is not a file at all.
- `is_runtime(name)` recognises the C and C++ runtimes.
- `expand_tokens(path, origin)` replaces the variables that the loader would replace in a path.

Folders:

- `library_path()` lists the user's folders, and `system_folders(is_wanted)` the system's.
- `own_folders(binary)` lists the folders that a library names for itself.
- `is_system(folder)` recognises one of the system's folders.
- `may_be_overlooked(folder)` says that this process's loader might skip a folder.
- `with_variants(folders)` adds the subfolders that the loader prefers on this processor.
- `resolve_all(name, dependents, is_late)` yields the files that the loader would open for
  `dependents[0]`, best first. The other dependents brought that one in. A late dependency is one
  that a library opens while it runs.
- `resolve_bare_name(name)` gives the file that ctypes would open for a name with no folder.

`child_settings(preloaded)` returns the environment and the DLL directories
that give a child's loader the same rules as the host's.
`variables_at_start()` gives the environment as it was before Python changed it.

`HAS_SCOPES` is false if libraries never see each other's symbols without asking.
`HOW_TO_ADD_A_FOLDER` advises a user whose library lies where the loader does not look, and
`how_to_add(folder)` does so for a known folder. `glibc_version()` is None without glibc.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from ...binary import Binary
from ...errors import ProbeUnavailableError
from .binaries import read as read
from .binaries import try_read as try_read

if sys.platform == "win32":
    from . import windows as _system
else:
    from . import linux as _system

HAS_SCOPES = _system.HAS_SCOPES
HOW_TO_ADD_A_FOLDER = _system.HOW_TO_ADD_A_FOLDER
how_to_add = _system.how_to_add
glibc_version = _system.glibc_version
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
is_runtime = _system.is_runtime
expand_tokens = _system.expand_tokens
with_variants = _system.with_variants
resolve_all = _system.resolve_all
resolve_bare_name = _system.resolve_bare_name
child_settings = _system.child_settings
variables_at_start = _system.variables_at_start


def resolve(name: str, dependents: Sequence[Binary] = (), is_late: bool = False) -> str | None:
    """Return the file that the loader would open for a name."""
    return next(resolve_all(name, dependents, is_late), None)


def is_private(path: str) -> bool:
    """Say whether a wheel has renamed a library for its own use."""
    name = parse_name(os.path.basename(path))
    return name is not None and name.is_private


def require_supported() -> None:
    """Raise ProbeUnavailableError on a system that safeload does not know."""
    if sys.platform not in ("linux", "win32"):
        raise ProbeUnavailableError(
            f"{sys.platform} is not supported: safeload works on Linux and Windows"
        )
