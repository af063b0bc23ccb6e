"""Holds a process still when it crashes, so that another process can read its stacks.

A signal handler has to be native code, and safeload has none. So the handler is libc's `sleep`,
which takes the signal's number for its seconds. While the handler runs, the thread blocks nearly
every signal but that one. No program does so by itself, and the mask shows in /proc.

`safeload explain` loads this file by its path into each Python of a program. So it imports nothing
of safeload's, and of the standard library only what Python has at its start, and `_ctypes`.
"""

from __future__ import annotations

import _ctypes
import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import os
import sys

assert sys.platform != "win32"

CRASH_SIGNALS = (_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGILL, _signal.SIGFPE, _signal.SIGABRT)
DUMP_SIGNAL = _signal.SIGRTMAX - 4  # stays unblocked, for `faulthandler.register`
_FATAL_SIGNAL = _signal.SIGRTMAX - 5  # makes the process die of SIGSEGV; see `release`
ABORT_ALIAS = _signal.SIGRTMAX - 6  # runs the program's own handler; see `follow_handlers`

_SA_ONSTACK, _SA_NODEFER, _SA_RESETHAND = 0x08000000, 0x40000000, 0x80000000
_PR_SET_PTRACER = 0x59616D61
_POINTER_SIZE = 8 if sys.maxsize > 2**32 else 4
_MASK_SIZE = 128  # bytes of a `sigset_t`
_UNMAPPED_ADDRESS = 8
_EVERY_SIGNAL = (1 << 64) - 1


def _bits(*signals: int) -> int:
    return sum(1 << (number - 1) for number in signals)


_NEVER_BLOCKED = _bits(_signal.SIGKILL, _signal.SIGSTOP, DUMP_SIGNAL, _FATAL_SIGNAL, ABORT_ALIAS)
_RESERVED_BY_LIBC = _bits(32, 33)  # `sigprocmask` cannot block these, and a handler's mask can


# In the process that may crash


def arm(reader: int) -> None:
    """Have this process freeze when it crashes, and let the process `reader` trace it.

    The default action comes back as a handler starts, so that the process dies when `sleep` ends.
    SIGSEGV is the exception. The threads of a parallel loop often fault together, and the second
    fault would end the process at once. After SIGSEGV, only `release` ends the process.
    """
    _set_handler(_FATAL_SIGNAL, _UNMAPPED_ADDRESS, _EVERY_SIGNAL, 0)
    for number in CRASH_SIGNALS:
        if _signal.getsignal(number) == _signal.SIG_DFL:
            _freeze_on(number, is_once=number != _signal.SIGSEGV)
    allow_tracing(reader)


def follow_handlers() -> None:
    """Stay armed when the program's Python code sets the handler of a crash signal.

    A Python handler for SIGABRT, such as gunicorn's, never runs after a real `abort`. It would
    only hide the crash. So the thread freezes first, and `ABORT_ALIAS` then passes the signal on.
    """
    set_handler = _signal.signal

    def signal(number: int, handler: object) -> object:
        previous = set_handler(number, handler)
        if number == _signal.SIGABRT and callable(handler):
            set_handler(ABORT_ALIAS, lambda _, frame: handler(_signal.SIGABRT, frame))
            _freeze_on(number, is_once=False)
        elif number in CRASH_SIGNALS and handler == _signal.SIG_DFL:
            if number == _signal.SIGABRT:
                set_handler(ABORT_ALIAS, _signal.SIG_DFL)
            _freeze_on(number, is_once=number != _signal.SIGSEGV)
        return previous

    _signal.signal = signal


def _freeze_on(number: int, is_once: bool) -> None:
    flags = _SA_ONSTACK | _SA_NODEFER | (_SA_RESETHAND if is_once else 0)
    _set_handler(
        number, _function("sleep"), _EVERY_SIGNAL & ~_NEVER_BLOCKED & ~_bits(number), flags
    )


def allow_tracing(reader: int) -> None:
    """Let a process and its descendants trace this one, despite Yama. A fork must ask again."""
    _call("prctl", _PR_SET_PTRACER, reader, 0, 0, 0)


def _set_handler(number: int, address: int, mask: int, flags: int) -> None:
    fields = (address, _POINTER_SIZE), (mask, _MASK_SIZE), (flags, 4), (0, 12)  # struct sigaction
    action = b"".join([value.to_bytes(size, sys.byteorder) for value, size in fields])
    _call("sigaction", number, action, None)


def _function(name: str) -> int:
    return _ctypes.dlsym(_ctypes.dlopen(None), name)  # type: ignore[arg-type]


def _call(name: str, *arguments: object) -> None:
    _ctypes.call_function(_function(name), arguments)


# In any process


def is_armed(pid: int) -> bool:
    """Say whether a process has called `arm`, or is a fork of one that has."""
    return catches(pid, _FATAL_SIGNAL)


def catches(pid: int, number: int) -> bool:
    """Say whether a process has a handler for a signal."""
    return bool(_status_mask(f"/proc/{pid}/status", b"SigCgt") & _bits(number))


def frozen_thread(pid: int) -> tuple[int, int] | None:
    """Return the id of a thread that has crashed, and its signal.

    A program may well block every signal but SIGSEGV. Only the handler's mask also blocks libc's
    own signals, or else spares `DUMP_SIGNAL`. The second is for a JVM, which calls the handler.
    """
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return None
    for thread in threads:
        blocked = _status_mask(f"/proc/{pid}/task/{thread}/status", b"SigBlk")
        is_handlers = blocked & _RESERVED_BY_LIBC or not blocked & _bits(DUMP_SIGNAL)
        unblocked = _EVERY_SIGNAL & ~(blocked | _NEVER_BLOCKED | _RESERVED_BY_LIBC)
        for number in CRASH_SIGNALS:
            if is_handlers and unblocked == _bits(number):
                return int(thread), number
    return None


def release(pid: int, number: int) -> None:
    """Have a frozen process die of the signal that froze it.

    No process can reset another's handler for SIGSEGV. But a fault is fatal whenever SIGSEGV is
    blocked, and the handler of `_FATAL_SIGNAL` is an unmapped address that runs with it blocked.
    """
    os.kill(pid, _FATAL_SIGNAL if number == _signal.SIGSEGV else number)


def _status_mask(path: str, field: bytes) -> int:
    try:
        with open(path, "rb") as file:
            words = file.read().partition(b"\n%s:" % field)[2].split(None, 1)
    except OSError:
        return 0
    return int(words[0], 16) if words else 0
