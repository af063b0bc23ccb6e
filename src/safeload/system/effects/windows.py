"""Effects on a Windows process. The package's docstring has the contract."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform == "win32"

from ..native.windows import c_runtime, kernel32

_SIGINT, _SIGTERM = 2, 15
_SIG_IGN = 1
_STANDARD_HANDLES = {0: -10, 1: -11, 2: -12}


def observe() -> dict[str, object]:
    """Return the state that each hazard would change. Console handlers cannot be listed."""
    return {
        "signals": [_handler(_SIGINT), _handler(_SIGTERM)],
        "working-directory": os.getcwd(),
        "descriptors": [_open_file(descriptor) for descriptor in _STANDARD_HANDLES],
    }


class Replay:
    """What is to be put back after a replay."""

    def __init__(self) -> None:
        self._directory = os.getcwd()

    def undo(self) -> None:
        """Go back to the working directory."""
        os.chdir(self._directory)


def reset_crash_handlers() -> None:
    """Do nothing, since the loader catches an exception in DllMain before any filter."""


def file_activity() -> object:
    """Return when the working directory last changed."""
    return os.stat(os.curdir).st_mtime_ns


def lock_files() -> set[str]:
    """Name what is in the working directory."""
    return set(os.listdir())


def _handler(number: int) -> object:
    """Read a handler by replacing it for a moment. Wine would take SIG_GET for a new handler."""
    handler = c_runtime.signal(number, ctypes.c_void_p(_SIG_IGN))
    c_runtime.signal(number, ctypes.c_void_p(handler))
    return handler


def _open_file(descriptor: int) -> object:
    try:
        kind = os.fstat(descriptor).st_mode
    except OSError:
        return None
    return kind, kernel32.GetStdHandle(_STANDARD_HANDLES[descriptor])
