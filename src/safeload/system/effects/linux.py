"""Effects on a Linux process. The package's docstring has the contract."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import ctypes
import os
import sys

assert sys.platform != "win32"

import fcntl

from ..._util import c_calls
from ..._util.c_calls import call, store
from ..native.linux import libc
from ..native.linux_child import STDIN_MARK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..._util.c_calls import Call

_WATCHED_SIGNALS = (_signal.SIGINT, _signal.SIGTERM, _signal.SIGPIPE)
_CRASH_SIGNALS = (_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGILL, _signal.SIGFPE, _signal.SIGABRT)
_INTERVAL_TIMERS = (_signal.ITIMER_REAL, _signal.ITIMER_VIRTUAL, _signal.ITIMER_PROF)
_LINKS = (b"/proc/self/cwd", b"/proc/self/fd/0", b"/proc/self/fd/1", b"/proc/self/fd/2")
_LOCK_FOLDERS = list(filter(os.path.isdir, ["/run", "/run/lock", "/dev/shm"]))

_SignalAction = ctypes.c_size_t * 32  # larger than any `struct sigaction`. The handler is first.
_Timer = ctypes.c_long * 4  # an interval and the time left, each in two parts
_Path = ctypes.c_char * 4096


class ProcessState(ctypes.Structure):
    """What a hazard would change. Calls into libc fill it in, so that a fork can do that too."""

    _fields_ = (
        ("actions", _SignalAction * len(_WATCHED_SIGNALS)),
        ("timers", _Timer * len(_INTERVAL_TIMERS)),
        ("links", _Path * len(_LINKS)),
        ("stdin_flags", ctypes.c_int),
    )

    def reading_calls(self) -> list[Call]:
        """Return the calls that fill in the fields."""
        room = ctypes.c_size_t(ctypes.sizeof(_Path) - 1)
        return [
            map(libc().sigaction, _WATCHED_SIGNALS, [None] * len(self.actions), self.actions),
            map(libc().getitimer, _INTERVAL_TIMERS, self.timers),
            map(libc().readlink, _LINKS, self.links, [room] * len(self.links)),
            store(self, "stdin_flags", call(libc().fcntl, 0, fcntl.F_GETFL)),
        ]

    def by_hazard(self) -> dict[str, object]:
        """Return the state that each hazard would change."""
        on_interrupt, on_terminate, on_broken_pipe = [action[0] for action in self.actions]
        directory, *streams = [link.value for link in self.links]
        # Python ignores SIGPIPE, and a handler is as good.
        dies_of_broken_pipe = on_broken_pipe == _signal.SIG_DFL
        armed = [any(timer[2:]) for timer in self.timers]
        return {
            "signals": (on_interrupt, on_terminate, dies_of_broken_pipe, armed),
            "working-directory": directory,
            "descriptors": (streams, self.stdin_flags & STDIN_MARK),
        }


def observe() -> dict[str, object]:
    """Return the state that each hazard would change."""
    state = ProcessState()
    c_calls.run(state.reading_calls())
    values = state.by_hazard()
    return values | {"signals": (values["signals"], _armed_posix_timers())}


class Replay:
    """What is to be put back after a replay."""

    def __init__(self) -> None:
        self._directory = os.open("/proc/self/cwd", os.O_PATH) if os.access(".", os.X_OK) else None
        self._on_broken_pipe = _action(_signal.SIGPIPE)

    def undo(self) -> None:
        """Disarm the timers, ignore SIGPIPE again, and go back to the working directory."""
        for timer in _INTERVAL_TIMERS:
            _signal.setitimer(timer, 0)
        for timer in _armed_posix_timers():
            libc().timer_delete(ctypes.c_void_p(timer))
        libc().sigaction(_signal.SIGPIPE, self._on_broken_pipe, None)
        if self._directory is not None:  # else the directory is closed to this user
            libc().fchdir(self._directory)
            libc().close(self._directory)


def reset_crash_handlers() -> None:
    """Have a crash end the child at once."""
    for number in _CRASH_SIGNALS:
        libc().signal(number, None)


def file_activity() -> object:
    """Return when each folder for locks last changed, and how many writes this process has made."""
    times = [os.stat(folder).st_mtime_ns for folder in ("/proc/self/cwd", *_LOCK_FOLDERS)]
    return times, _proc_values("io", b"syscw:")


def lock_files() -> set[str]:
    """Name what is in the working directory, and in the folders for locks."""
    readable = [folder for folder in (os.curdir, *_LOCK_FOLDERS) if os.access(folder, os.R_OK)]
    return {name for folder in readable for name in os.listdir(folder)}


def handler_of(number: int) -> int:
    """Ask the kernel for a signal's handler. `signal.getsignal` knows only Python's own."""
    return int(_action(number)[0])


def _action(number: int) -> ctypes.Array[ctypes.c_size_t]:
    action = _SignalAction()
    libc().sigaction(number, None, action)
    return action


def _armed_posix_timers() -> list[int]:
    """List the running timers of timer_create(2) that will signal the whole process."""
    if not hasattr(libc(), "timer_gettime"):  # before glibc 2.34, it is in librt
        return []
    armed = []
    ids, targets = _proc_values("timers", b"ID:"), _proc_values("timers", b"notify:")
    for timer, target in zip(map(int, ids), targets, strict=False):
        if target.startswith(b"signal/pid"):  # and not a timer that starts a thread
            interval_and_value = _Timer()
            libc().timer_gettime(ctypes.c_void_p(timer), interval_and_value)
            if any(interval_and_value[2:]):
                armed.append(timer)
    return armed


def _proc_values(name: str, label: bytes) -> list[bytes]:
    """Return what follows each `label` in a file of /proc/self. Some kernels lack the file."""
    try:
        with open(f"/proc/self/{name}", "rb") as file:
            return [line[len(label) :].strip() for line in file if line.startswith(label)]
    except OSError:
        return []
