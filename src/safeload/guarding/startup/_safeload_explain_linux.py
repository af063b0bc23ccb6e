"""The Linux half of `_safeload_explain`: turns the loader's log on, and has a crash freeze.

`faulthandler.enable` would not do for crashes. At exit it puts back the handlers that it found, and
so takes SIGSEGV away from a JVM whose threads still need it.
"""

from __future__ import annotations

import atexit
import errno
import faulthandler
import os
import sys
import time
from importlib.machinery import SourceFileLoader

assert sys.platform != "win32"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_NAME_VARIABLE = "_SAFELOAD_PROCESS_NAME"
_SIGNAL_BITS = 0x7F  # of a status from `waitpid`
# explain's descriptors are high, but low enough for `select`. The loader needs a few more above.
_HIGHEST_LIMIT, _LOWEST_LIMIT, _SPARE_DESCRIPTORS = 1024, 100, 24


def prepare(folder: str, reader: int, may_restart: bool, write: Callable[..., None]) -> int:
    """Prepare this process, and return the descriptor on which faulthandler writes.

    Raises RuntimeError if that is done already, as in a subinterpreter.
    """
    freeze = _import_freeze()
    if freeze.is_armed(os.getpid()):
        raise RuntimeError("this process is prepared")
    stacks_path = os.path.join(folder, "stacks")
    os.stat(stacks_path)  # a process must not freeze if nothing watches it any longer

    limit = min(os.sysconf("SC_OPEN_MAX"), _HIGHEST_LIMIT)
    descriptor = limit - _SPARE_DESCRIPTORS
    if limit >= _LOWEST_LIMIT:
        if may_restart and "LD_DEBUG" not in os.environ and _is_plain_python_on_glibc():
            _restart_with_loader_log(stacks_path, descriptor)
        own_descriptors = _tidy_after_restart(stacks_path)
        if not os.path.lexists(f"/proc/self/fd/{descriptor}"):
            with open(stacks_path, "ab") as stacks:
                own_descriptors.append(os.dup2(stacks.fileno(), descriptor, inheritable=False))
            faulthandler.register(freeze.DUMP_SIGNAL, descriptor, all_threads=False)
        _keep_open(sorted(own_descriptors))
    freeze.arm(reader)
    freeze.follow_handlers()
    _note_crashed_children(freeze.CRASH_SIGNALS, write)

    def note_fork(first_pid: int = os.getpid()) -> None:
        freeze.allow_tracing(reader)
        write("fork", first_pid)

    def wait_if_crashed() -> None:
        """Keep the main thread from ending a process in which another thread has crashed."""
        while freeze.frozen_thread(os.getpid()):
            time.sleep(0.1)

    os.register_at_fork(after_in_child=note_fork)
    atexit.register(wait_if_crashed)
    return descriptor


def _import_freeze() -> Any:
    package = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    freeze = type(sys)("_safeload_freeze")
    path = os.path.join(package, "system", "linux", "freeze.py")
    SourceFileLoader(freeze.__name__, path).exec_module(freeze)
    return freeze


class _StandIn:
    """Takes the place of a function of `os`. Like a built-in, it pickles, and is never bound."""

    def __init__(self, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        self.__name__ = original.__name__
        self._original, self._replacement = original, replacement

    def install(self) -> None:
        setattr(os, self.__name__, self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._replacement(*arguments, **keywords)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple.__getitem__, ((self._original,), 0)


def _note_crashed_children(crash_signals: tuple[int, ...], write: Callable[..., None]) -> None:
    """A child that has its own handler may die without freezing. Only its parent sees that."""
    original = os.waitpid

    def waitpid(pid: int, options: int, /) -> tuple[int, int]:
        child, status = original(pid, options)
        if child and status & _SIGNAL_BITS in crash_signals:
            write("died", status & _SIGNAL_BITS, child)
        return child, status

    _StandIn(os.waitpid, waitpid).install()


# The loader's log


def _is_plain_python_on_glibc() -> bool:
    program = os.path.realpath("/proc/self/exe")
    is_python = os.path.basename(program).startswith("python")
    is_glibc = "CS_GNU_LIBC_VERSION" in os.confstr_names
    return is_python and is_glibc and program == os.path.realpath(sys.executable)


def _restart_with_loader_log(stacks_path: str, descriptor: int) -> None:
    """Replace this Python with one whose loader keeps a log. The loader decides that at exec.

    The loader opens its log on the lowest free descriptor, where a program may expect a file of its
    own. So every descriptor up to a high one is filled for the exec.
    """
    if not all(os.path.lexists(f"/proc/self/fd/{stream}") for stream in range(3)):
        return  # the new Python would take a filler for that stream
    variables = dict(os.environb)
    variables[b"LD_DEBUG"] = b"files,libs"
    variables[b"LD_DEBUG_OUTPUT"] = os.fsencode(os.path.join(os.path.dirname(stacks_path), "loads"))
    with open("/proc/self/comm", "rb") as name, open("/proc/self/environ", "rb") as initial:
        variables[os.fsencode(_NAME_VARIABLE)] = name.read().rstrip(b"\n")
        entries = [entry.partition(b"=") for entry in initial.read().split(b"\0")]
    # In the C locale, Python has set LC_CTYPE as it started (PEP 538).
    variables.pop(b"LC_CTYPE", None)
    variables.update({key: value for key, _, value in entries if key == b"LC_CTYPE"})

    fillers = [os.open(stacks_path, os.O_RDONLY)]
    try:
        while fillers[-1] < descriptor:
            fillers.append(os.dup(fillers[0]))
        for filler in fillers:
            os.set_inheritable(filler, True)
        os.execve(sys.executable, sys.orig_argv, variables)
    except OSError:
        for filler in fillers:
            os.close(filler)


def _tidy_after_restart(stacks_path: str) -> list[int]:
    """Undo what the restart has needed. Return the descriptor of the loader's log, if any."""
    if _NAME_VARIABLE not in os.environ:
        return []
    del os.environ["LD_DEBUG"], os.environ["LD_DEBUG_OUTPUT"]
    with open("/proc/self/comm", "wb") as process_name:
        process_name.write(os.fsencode(os.environ.pop(_NAME_VARIABLE)))
    logs = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            path = os.readlink(f"/proc/self/fd/{descriptor}")
        except OSError:  # the descriptor that listed the others
            continue
        if path == stacks_path:
            os.close(descriptor)
        elif os.path.dirname(path) == os.path.dirname(stacks_path):
            os.set_inheritable(descriptor, False)
            logs.append(descriptor)
    return logs


def _keep_open(descriptors: list[int]) -> None:
    """Hide some descriptors, given in order, from a daemon that closes all that it has.

    The loader would go on writing under that number, into whichever file had it next.
    """
    original_close, original_closerange = os.close, os.closerange

    def close(fd: int) -> None:
        if fd in descriptors:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        original_close(fd)

    def closerange(low: int, high: int, /) -> None:
        for kept in descriptors:
            if low <= kept < high:
                original_closerange(low, kept)
                low = kept + 1
        original_closerange(low, high)

    _StandIn(os.close, close).install()
    _StandIn(os.closerange, closerange).install()
