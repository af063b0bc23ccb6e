"""`safeload explain`: runs a program unguarded, and says what native code did to it.

A `watch` collects `evidence` while the program runs. On Linux that comes from `linux_supervisor`,
which traces each Python. The `narrator` prints each crash at once, in the words of `text`, and
keeps the `report` up to date. It has the `analysis` give the evidence to the common diagnosis, in
each Python's own environment; see `environments`. For `--try-fixes`, `changes` lists what the
evidence suggests, and `trials` runs the program with each.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ...guarding.launch import startup_environment

if TYPE_CHECKING:
    from .watch import Watch


def start(
    words: Sequence[str], timeout: float | None, changes: Mapping[str, str] | None = None
) -> Watch:
    """Start a command, and return the watch on it. Raises OSError.

    With `changes` to its variables, the run is a trial: it has no input, and its output is hidden.
    """
    variables, is_hidden = startup_environment(), changes is not None
    for name, value in (changes or {}).items():
        variables[name] = value
        if not value:
            del variables[name]
    if sys.platform == "win32":
        from .windows import WindowsWatch

        return WindowsWatch(words, variables, timeout, is_hidden)
    else:  # noqa: RET505  # so that a type checker for Windows skips it
        from .linux_start import start_command

        started = start_command(words, variables, timeout, is_hidden)
        from .linux import LinuxWatch  # while the program starts, since this import is slow

        return LinuxWatch(*started)
