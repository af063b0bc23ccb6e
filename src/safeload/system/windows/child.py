"""What a Windows child does to its own process: it starts, checks libraries' effects, and exits."""

from __future__ import annotations

import _winapi
import atexit
import ctypes
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

assert sys.platform == "win32"

import msvcrt

from .native import THIS_PROCESS, c_runtime, kernel32, last_error, pin

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_NO_DIALOGS = 0x8003
_PROCESS_DUP_HANDLE, _SAME_ACCESS = 0x40, 2
_PROCESS_DETACH, _PROCESS_IS_ENDING = 0, 1  # the last two arguments of DllMain
_SIGINT, _SIGTERM = 2, 15
_SIG_IGN = 1
_STANDARD_HANDLES = {0: -10, 1: -11, 2: -12}
_DllMain = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_void_p)

_directory_cookies: list[int] = []


# Starting, and following the host's settings


def become_child(arguments: list[str]) -> tuple[int, int]:
    """Prepare this process to be a child, and return the descriptors for requests and replies."""
    host_id, requests, replies = map(int, arguments)
    kernel32.SetErrorMode(_NO_DIALOGS)
    # The handles are copied from the host. Inherited ones would not get past a venv's launcher.
    host = kernel32.OpenProcess(_PROCESS_DUP_HANDLE, False, host_id)
    descriptors = _copy_handle(host, requests), _copy_handle(host, replies)
    kernel32.CloseHandle(host)
    return descriptors


def _copy_handle(process: int, handle: int) -> int:
    """Open another process's handle as a descriptor of this process."""
    copy = ctypes.c_void_p()
    if not kernel32.DuplicateHandle(
        process, handle, THIS_PROCESS, ctypes.byref(copy), 0, False, _SAME_ACCESS
    ):
        raise last_error()
    return msvcrt.open_osfhandle(copy.value or 0, os.O_NOINHERIT)


def read_limits() -> tuple[()]:
    """Return nothing, since a Windows process has no limits that it can lower."""
    return ()


def set_limits(limits: tuple[()]) -> None:
    """Do nothing, since `read_limits` gives nothing."""


def variables() -> dict[str, str]:
    """Return `os.environ`. The host reads the same, so neither sees what native code has set."""
    return dict(os.environ)


def set_dll_directories(folders: list[str]) -> None:
    """Replace the folders of the previous call with these."""
    while _directory_cookies:
        kernel32.RemoveDllDirectory(ctypes.c_void_p(_directory_cookies.pop()))
    _directory_cookies.extend(filter(None, map(kernel32.AddDllDirectory, folders)))


def await_request(descriptor: int, seconds: float) -> bool:
    """Wait until the host has sent something. Return False if the time ran out."""
    started = time.monotonic()
    while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[-2]:
        silence = time.monotonic() - started
        if silence > seconds:
            return False
        time.sleep(min(silence / 50, 0.05))  # a pipe cannot be waited for
    return True


# Detecting and undoing a library's effects on the process


def observe() -> dict[str, object]:
    """Return the state that each hazard would change. Console handlers cannot be listed."""
    return {
        "signals": [_handler(_SIGINT), _handler(_SIGTERM)],
        "working-directory": os.getcwd(),
        "descriptors": [_open_file(descriptor) for descriptor in _STANDARD_HANDLES],
    }


class SavedState:
    """Saves process state before the host's libraries are replayed, and restores it afterwards."""

    def __init__(self) -> None:
        self._directory = os.getcwd()

    def undo(self) -> None:
        """Go back to the working directory."""
        os.chdir(self._directory)


def reset_crash_handlers() -> None:
    """Do nothing, since the loader catches an exception in DllMain before any filter."""


def descriptor_count() -> int:
    """Count this process's handles."""
    count = ctypes.c_uint32()
    kernel32.GetProcessHandleCount(THIS_PROCESS, ctypes.byref(count))
    return count.value


def file_activity() -> object:
    """Return when the working directory last changed."""
    return os.stat(os.curdir).st_mtime_ns


def files_in_lock_folders() -> set[str]:
    """Return the file names in the working directory."""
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


# Exiting


def skip_loaded_destructors() -> None:
    """Do nothing, since ExitProcess cannot be made to skip a DLL."""


def exit_normally(
    libraries: Sequence[tuple[bytes, Sequence[int]]] | None, descriptor: int, data: bytes
) -> NoReturn:
    """Run Python's exit handlers, call the DllMain of each of `libraries`, and exit.

    If `libraries` is None, this is an ordinary exit, which notifies every DLL. `data` is not
    written, since Windows never loses an exit status.

    Calling FreeLibrary instead would not work. It skips a pinned DLL, and it unmaps code that a
    thread may be running.
    """
    if libraries is None:
        sys.exit()
    atexit._run_exitfuncs()
    for path, (entry_point,) in libraries:
        base = pin(os.fsdecode(path), is_global=False)
        if base and entry_point:
            with suppress(OSError):  # the loader would catch an exception too
                _DllMain(base + entry_point)(base, _PROCESS_DETACH, _PROCESS_IS_ENDING)
    exit_immediately()


def exit_immediately() -> NoReturn:
    """End this process without running destructors."""
    kernel32.TerminateProcess(THIS_PROCESS, 0)  # os._exit would wait for every DllMain
    raise last_error()
