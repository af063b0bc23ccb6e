"""The host's handle on a child, which runs in a job object of its own.

Windows kills a job's processes when the last handle to the job closes. Only the host has a handle,
so the child and its descendants die with the host.
"""

from __future__ import annotations

import _winapi
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

assert sys.platform == "win32"

import msvcrt

from ...base.shadows import StandardLibraryFirst
from .native import kernel32, last_error

Ending = tuple[int | None, int | None]

_CREATE_SUSPENDED = 4
_ACCOUNTING, _EXTENDED_LIMITS = 1, 9  # JOBOBJECTINFOCLASS
_KILL_ON_JOB_CLOSE, _DIE_ON_UNHANDLED_EXCEPTION, _SILENT_BREAKAWAY_OK = 0x2000, 0x400, 0x1000
_PIPE_SIZE = 1 << 20
_REAP_SECONDS = 5
_ILLEGAL_INSTRUCTION = 0xC000001D
_EXCEPTIONS = {
    0x80000003: "a breakpoint",
    0xC0000005: "an access violation",
    _ILLEGAL_INSTRUCTION: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "a fail-fast request",
    0xE06D7363: "an uncaught C++ exception",
}


class _ExtendedLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which only `flags` is set."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", ctypes.c_uint32),
        ("affinity", ctypes.c_size_t),
        ("classes", ctypes.c_uint32 * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class Process:
    """A running child, and the host's ends of its pipes."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        self._job: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._sender: threading.Thread | None = None
        self._lock = threading.Lock()  # `close` must not run during `start`
        self._is_closed = False

    def start(self, command: list[str], environment: dict[str, str]) -> None:
        """Spawn the child."""

        def spawn() -> None:
            with self._lock:
                if not self._is_closed:
                    self._spawn(command, environment)

        _call_uninterrupted(spawn)

    def _spawn(self, command: list[str], environment: dict[str, str]) -> None:
        """Create the job, the pipes and the child.

        The child gets the host's id and three handle values as arguments, and duplicates the
        handles itself. The host keeps both ends of every pipe, so only `ending` shows that the
        child is gone.
        """
        self._job = _new_job(_KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION)
        requests, replies, out, err = (self._pipe() for _ in range(4))
        self._requests, self._streams = requests[1], (replies[0], out[0], err[0])
        handles = [msvcrt.get_osfhandle(end) for end in (requests[0], replies[1])]
        # Suspended until it is in the job, or a launcher's own child could escape.
        self._process = subprocess.Popen(
            [*command, *map(str, (os.getpid(), self._job, *handles))],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=out[1],
            stderr=err[1],
            creationflags=subprocess.CREATE_NO_WINDOW | _CREATE_SUSPENDED,
        )
        self.pid = self._process.pid
        self._handle = int(self._process._handle)  # type: ignore[attr-defined]
        # A packaged Python may refuse this. The child then ends by itself when the host does.
        kernel32.AssignProcessToJobObject(self._job, self._handle)
        ctypes.WinDLL("ntdll").NtResumeProcess(ctypes.c_void_p(self._handle))

    def _pipe(self) -> list[int]:
        ends = _winapi.CreatePipe(None, _PIPE_SIZE)
        self._descriptors += [msvcrt.open_osfhandle(end, os.O_NOINHERIT) for end in ends]
        return self._descriptors[-2:]

    def is_reachable(self) -> bool:
        """Say whether the pipes are open. Windows programs do not close others' descriptors."""
        return bool(self._descriptors)

    def send(self, data: bytes) -> None:
        """Queue bytes for the child. A pipe has no write with a deadline, so a thread writes."""
        if self._sender:
            self._sender.join()  # returns at once, since the child has replied to that message
        self._last_heard = time.monotonic()
        self._sender = threading.Thread(target=self._write, args=(data,), daemon=True)
        try:
            self._sender.start()
        except RuntimeError as error:
            self._sender = None
            raise OSError(str(error)) from None

    def _write(self, data: bytes) -> None:
        # An error means that the child is gone, which `ending` reports.
        with suppress(OSError), open(self._requests, "wb", closefd=False) as pipe:
            pipe.write(data)

    def receive(self, seconds: float) -> list[bytes]:
        """Wait up to `seconds`, and return the new bytes of the channel, stdout and stderr."""
        deadline = time.monotonic() + seconds
        while True:
            sizes = [_winapi.PeekNamedPipe(msvcrt.get_osfhandle(end))[-2] for end in self._streams]
            if any(sizes):
                self._last_heard = time.monotonic()
            if any(sizes) or time.monotonic() >= deadline or self.ending():
                pairs = zip(self._streams, sizes, strict=True)
                return [os.read(end, int(size)) if size else b"" for end, size in pairs]
            # Anonymous pipes cannot be waited for, so poll. The longer the silence, the less often.
            silence = time.monotonic() - self._last_heard
            _winapi.WaitForSingleObject(self._handle, min(1 + int(silence * 50), 50))

    def ending(self) -> Ending | None:
        """Return (signal, exit code), or None while the child runs."""
        if self._process is None:
            return None, None
        code = self._process.poll()
        return None if code is None else (None, code)

    def close(self) -> None:
        """Terminate the job, and wait for it to be empty."""
        self._is_closed = True
        _call_uninterrupted(self._close)

    def _close(self) -> None:
        with self._lock:
            self._terminate()

    def _terminate(self) -> None:
        if self._job:
            kernel32.TerminateJobObject(self._job, 1)
            self._await_empty_job()
            kernel32.CloseHandle(self._job)
            self._job = None
        if self._process:
            self._process.kill()  # in case it never joined the job
            _winapi.WaitForSingleObject(self._handle, _REAP_SECONDS * 1000)
            self._process.poll()
            self._process = None
        if self._sender:
            os.close(self._descriptors.pop(0))  # with no reader left, a blocked write fails
            if self._sender.is_alive():
                self._sender.join(_REAP_SECONDS)
            self._sender = None
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _await_empty_job(self) -> None:
        """Termination is asynchronous, and the host must not load while a child holds a lock."""
        counts = (ctypes.c_uint32 * 12)()  # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION
        deadline = time.monotonic() + _REAP_SECONDS
        while time.monotonic() < deadline:
            size = ctypes.sizeof(counts)
            known = kernel32.QueryInformationJobObject(self._job, _ACCOUNTING, counts, size, None)
            if not known or not counts[10]:  # ActiveProcesses
                return
            time.sleep(0.001)


def _new_job(flags: int) -> int:
    job: int | None = kernel32.CreateJobObjectW(None, None)
    if not job:
        raise last_error()
    limits = _ExtendedLimits(flags=flags)
    size = ctypes.sizeof(limits)
    if not kernel32.SetInformationJobObject(job, _EXTENDED_LIMITS, ctypes.byref(limits), size):
        error = last_error()
        kernel32.CloseHandle(job)
        raise error
    return job


def _call_uninterrupted(function: Callable[[], None]) -> None:
    """Call a function off the main thread, where Ctrl-C cannot interrupt it half way."""
    errors = []

    def call() -> None:
        try:
            function()
        except Exception as error:
            errors.append(error)

    if threading.current_thread() is threading.main_thread() and not sys.is_finalizing():
        thread = threading.Thread(target=call)
        try:
            thread.start()
        except RuntimeError:  # out of threads
            call()
        else:
            thread.join()
    else:
        call()
    if errors:
        raise errors[0]


# How a child ended


def is_crash(ending: Ending) -> bool:
    """Say whether an exception ended the child."""
    # An unhandled exception's code becomes the exit code. `exit(-1)` is no such code.
    return 0x80000000 <= (ending[1] or 0) < 0xF0000000


def is_illegal_instruction(ending: Ending) -> bool:
    """Say whether the exception was for an illegal instruction."""
    return ending[1] == _ILLEGAL_INSTRUCTION


def was_killed(ending: Ending) -> bool:
    """Return False, since TerminateProcess looks like an ordinary exit."""
    return False


def was_stopped(ending: Ending) -> bool:
    """Return False, since no child is watched."""
    return False


def describe(ending: Ending) -> str:
    """Describe an ending, in words that follow "the child"."""
    code = ending[1] or 0
    if is_crash(ending):
        return f"died of {_EXCEPTIONS.get(code, 'an exception')} ({code:#010x})"
    return f"exited with status {code}"


# Running other programs


def direct_interpreter(environment: dict[str, str]) -> str:
    """Return the interpreter behind a venv's launcher, and set what the launcher would set."""
    real: str = getattr(sys, "_base_executable", sys.executable)
    if real != sys.executable:
        environment["__PYVENV_LAUNCHER__"] = sys.executable
    return real


def exec_program(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Run a program and exit with its status, since Windows cannot replace a process."""
    with StandardLibraryFirst():  # this loads zlib, bz2 and lzma, which a healthy load must not do
        import shutil

    # CreateProcess alone would look beside this Python before it looks on PATH.
    program = subprocess.Popen(
        [shutil.which(command[0]) or command[0], *command[1:]], env=environment
    )
    for number in (signal.SIGINT, signal.SIGBREAK):  # the console sends these to the program too
        signal.signal(number, signal.SIG_IGN)
    # Ending this process ends the program, but not what the program has started.
    job = _new_job(_KILL_ON_JOB_CLOSE | _SILENT_BREAKAWAY_OK)
    kernel32.AssignProcessToJobObject(job, int(program._handle))  # type: ignore[attr-defined]
    sys.exit(ctypes.c_int32(program.wait()).value)
