"""What a Windows child does to its own process: it starts, checks libraries' effects, and exits."""

from __future__ import annotations

import _winapi
import atexit
import ctypes
import itertools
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
    from typing import Any, NoReturn

_NO_DIALOGS = 0x8003
_PROCESS_DUP_HANDLE, _SYNCHRONIZE, _SAME_ACCESS = 0x40, 0x100000, 2
_FOR_EVER, _ONCE_IN_THE_WAITING_THREAD = 0xFFFFFFFF, 0x8 | 0x4
_BASIC_INFORMATION, _NAME_INFORMATION, _TYPE_INFORMATION = 0, 1, 2  # for NtQueryObject
_FILE_WRITE_OR_APPEND = 0x2 | 0x4
_MAX_HANDLE, _FEW_HANDLES = 1 << 16, 1 << 9
_PROCESS_DETACH, _PROCESS_IS_ENDING = 0, 1  # the last two arguments of DllMain
_SIGINT, _SIGTERM = 2, 15
_SIG_IGN = 1
_STANDARD_HANDLES = {0: -10, 1: -11, 2: -12}
_DllMain = ctypes.WINFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_uint32, ctypes.c_void_p)

_ntdll = ctypes.WinDLL("ntdll")
_directory_cookies: list[int] = []


# Starting, and following the host's settings


def become_child(arguments: list[str]) -> tuple[int, int]:
    """Prepare this process to be a child, and return the descriptors for requests and replies."""
    host_id, job, requests, replies = map(int, arguments)
    kernel32.SetErrorMode(_NO_DIALOGS)
    # The handles are copied from the host. Inherited ones would not get past a venv's launcher.
    host = kernel32.OpenProcess(_PROCESS_DUP_HANDLE | _SYNCHRONIZE, False, host_id)
    if not _is_in_job(_copy_handle(host, job)):
        _die_with_host(host)
    ends = _copy_handle(host, requests), _copy_handle(host, replies)
    return msvcrt.open_osfhandle(ends[0], os.O_NOINHERIT), msvcrt.open_osfhandle(
        ends[1], os.O_NOINHERIT
    )


def _is_in_job(job: int) -> bool:
    """Ask about a job, and close its handle. The host's must stay the only one."""
    answer = ctypes.c_int()
    kernel32.IsProcessInJob(
        ctypes.c_void_p(THIS_PROCESS), ctypes.c_void_p(job), ctypes.byref(answer)
    )
    kernel32.CloseHandle(job)
    return bool(answer.value)


def _die_with_host(host: int) -> None:
    """Cover a child that could not join its job. The callback needs neither Python nor the GIL."""
    pointer, wait = ctypes.c_void_p, ctypes.c_void_p()
    kernel32.RegisterWaitForSingleObject(
        ctypes.byref(wait),
        pointer(host),
        kernel32.TerminateProcess,
        pointer(THIS_PROCESS),
        ctypes.c_uint32(_FOR_EVER),
        _ONCE_IN_THE_WAITING_THREAD,
    )


def _copy_handle(process: int, handle: int) -> int:
    """Copy another process's handle into this process."""
    copy = ctypes.c_void_p()
    if not kernel32.DuplicateHandle(
        process, handle, THIS_PROCESS, ctypes.byref(copy), 0, False, _SAME_ACCESS
    ):
        raise last_error()
    return copy.value or 0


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
    """Count the handles that may keep another process out: files and sockets to write, and locks.

    A DLL opens events, registry keys and read-only files as a matter of course.
    """
    total = ctypes.c_uint32()
    kernel32.GetProcessHandleCount(THIS_PROCESS, ctypes.byref(total))
    handles = range(4, _MAX_HANDLE if total.value else _FEW_HANDLES, 4)  # Wine has no total
    kinds = ((handle, _object_text(handle, _TYPE_INFORMATION)) for handle in handles)
    in_use = itertools.islice(
        ((handle, kind) for handle, kind in kinds if kind), total.value or None
    )
    return sum(itertools.starmap(_may_exclude_others, in_use))


def _may_exclude_others(handle: int, kind: str) -> bool:
    if kind in ("Mutant", "Semaphore"):
        return bool(_object_text(handle, _NAME_INFORMATION))
    basic = (ctypes.c_uint32 * 14)()  # PUBLIC_OBJECT_BASIC_INFORMATION
    return (
        kind == "File"
        and _query(handle, _BASIC_INFORMATION, basic)
        and bool(basic[1] & _FILE_WRITE_OR_APPEND)
    )


def _object_text(handle: int, information: int) -> str:
    """Return a kernel object's name, or its type's. Empty if it has none, or is not open."""
    buffer = (ctypes.c_size_t * 256)()  # starts with a UNICODE_STRING: a size, and an address
    if not (_query(handle, information, buffer) and buffer[1]):
        return ""
    return ctypes.wstring_at(buffer[1], (buffer[0] & 0xFFFF) // 2)


def _query(handle: int, information: int, buffer: ctypes.Array[Any]) -> bool:
    size = ctypes.sizeof(buffer)
    return not _ntdll.NtQueryObject(ctypes.c_void_p(handle), information, buffer, size, None)


def thread_count() -> int:
    """Return 0, since Windows has neither a limit on threads nor a fork that would lack them."""
    return 0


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
