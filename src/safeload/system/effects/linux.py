"""Effects on a Linux process. The package's docstring has the contract."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import ctypes
import os
import sys

assert sys.platform != "win32"

import fcntl

from ..native.linux import libc
from ..native.linux_child import STDIN_MARK

_INTERVAL_TIMERS = (_signal.ITIMER_REAL, _signal.ITIMER_VIRTUAL, _signal.ITIMER_PROF)
_SIGACTION_WORDS = 32  # more than any `struct sigaction` has. The handler is the first.
_LOCK_FOLDERS = list(filter(os.path.isdir, ["/run", "/run/lock", "/dev/shm"]))

_first_directory = os.readlink("/proc/self/cwd")
_first_status = os.stat("/proc/self/cwd")


def observe() -> dict[str, object]:
    """Return the state that each effect would change."""
    directory = os.stat("/proc/self/cwd")
    return {
        "signals": (
            _handler(_signal.SIGINT),
            _handler(_signal.SIGTERM),
            _handler(_signal.SIGPIPE) == _signal.SIG_DFL,  # Python ignores it; a handler is as good
            [_signal.getitimer(timer)[0] > 0 for timer in _INTERVAL_TIMERS],
            _armed_posix_timers(),
        ),
        "working-directory": (directory.st_dev, directory.st_ino),
        "descriptors": [_open_file(descriptor) for descriptor in (0, 1, 2)],
        "files": [directory.st_mtime_ns, *[os.stat(each).st_mtime_ns for each in _LOCK_FOLDERS]],
        "writes": _proc_values("io", b"syscw:"),
    }


def lock_files() -> set[str]:
    """Name what is in the working directory, and in the folders for locks."""
    readable = [folder for folder in (os.curdir, *_LOCK_FOLDERS) if os.access(folder, os.R_OK)]
    return {name for folder in readable for name in os.listdir(folder)}


def undo_replay() -> None:
    """Disarm the timers, ignore SIGPIPE again, and go back to the host's working directory."""
    for timer in _INTERVAL_TIMERS:
        _signal.setitimer(timer, 0)
    for timer in _armed_posix_timers():
        libc().timer_delete(ctypes.c_void_p(timer))
    if _handler(_signal.SIGPIPE) == _signal.SIG_DFL:
        _signal.signal(_signal.SIGPIPE, _signal.SIG_IGN)
    has_moved = not os.path.samestat(os.stat("/proc/self/cwd"), _first_status)
    if has_moved and os.access(_first_directory, os.X_OK):  # it may be closed to this user
        os.chdir(_first_directory)


def _handler(number: int) -> int:
    """Ask the kernel for a signal's handler. `signal.getsignal` knows only Python's own."""
    action = (ctypes.c_size_t * _SIGACTION_WORDS)()
    libc().sigaction(number, None, action)
    return int(action[0])


def _armed_posix_timers() -> list[int]:
    """List the running timers of timer_create(2) that will signal the whole process."""
    if not hasattr(libc(), "timer_gettime"):  # before glibc 2.34, it is in librt
        return []
    armed = []
    ids, targets = _proc_values("timers", b"ID:"), _proc_values("timers", b"notify:")
    for timer, target in zip(map(int, ids), targets, strict=False):
        if target.startswith(b"signal/pid"):  # and not a timer that starts a thread
            interval_and_value = (ctypes.c_long * 4)()
            libc().timer_gettime(ctypes.c_void_p(timer), interval_and_value)
            if any(interval_and_value[2:]):
                armed.append(timer)
    return armed


def _open_file(descriptor: int) -> object:
    try:
        status = os.fstat(descriptor)
        has_mark = fcntl.fcntl(descriptor, fcntl.F_GETFL) & STDIN_MARK if descriptor == 0 else 0
    except OSError:
        return None
    return status.st_dev, status.st_ino, has_mark


def _proc_values(name: str, label: bytes) -> list[bytes]:
    """Return what follows each `label` in a file of /proc/self. Some kernels lack the file."""
    try:
        with open(f"/proc/self/{name}", "rb") as file:
            return [line[len(label) :].strip() for line in file if line.startswith(label)]
    except OSError:
        return []
