"""This process's variables: as they are now, and as the loader read them at the start."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable

assert sys.platform != "win32"

from ..._util import files
from ..native.linux import environ, parse_variables

_TUNABLES = "GLIBC_TUNABLES"
# The variables that glibc reads once. Those for malloc are other names for tunables.
_READ_AT_START = (
    *("LD_", _TUNABLES, "MALLOC_ARENA_", "MALLOC_CHECK_", "MALLOC_MMAP_"),
    *("MALLOC_PERTURB_", "MALLOC_TOP_PAD_", "MALLOC_TRIM_"),
)


@functools.cache
def variables_at_start() -> dict[str, str]:
    """Return the variables that the process was started with."""
    entries = _rejoin_tunables(files.contents("/proc/self/environ").split(b"\0"))
    # setproctitle wipes that file, and setuid hides it. The present values are then the best guess.
    return parse_variables(entries) or parse_variables(environ())


@functools.cache
def loader_variables() -> dict[str, str]:
    """Return the variables that glibc read when the process started."""
    variables = variables_at_start()
    return {name: value for name, value in variables.items() if name.startswith(_READ_AT_START)}


def other_variables() -> dict[str, str]:
    """Return all other variables, as a constructor would see them now."""
    return _other_variables_in(environ())


@functools.lru_cache(maxsize=1)  # the guard asks at every load
def _other_variables_in(entries: tuple[bytes, ...]) -> dict[str, str]:
    variables = parse_variables(entries)
    return {name: value for name, value in variables.items() if not name.startswith(_READ_AT_START)}


def _rejoin_tunables(entries: Iterable[bytes]) -> list[bytes]:
    """Undo the work of glibc before 2.39, which overwrites the colons in GLIBC_TUNABLES."""
    joined = [b""]
    for entry in entries:
        if joined[-1].startswith(f"{_TUNABLES}=".encode()) and entry.startswith(b"glibc."):
            joined[-1] += b":" + entry
        else:
            joined.append(entry)
    return joined
