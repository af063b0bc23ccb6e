"""The host's handle on a child, which runs in a process group of its own.

gevent and eventlet replace functions of `os`, `select` and `time` with ones that run their event
loop. gevent's loop reaps every child, which would lose the signal that a child died of. This file
therefore calls `posix` and libc, which neither of them patches.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import FileIO
from typing import Any, NoReturn

assert sys.platform != "win32"

import fcntl
import posix
import resource

from ...base import c_calls, forks
from ...base.c_calls import call
from ...base.record import Record
from .child import POLLIN, POLLOUT, STDIN_MARK

Ending = tuple[int | None, int | None]

_REAP_SECONDS = 5  # a process that is stuck in the kernel must not hold up the host for ever
_FIRST_PAUSE, _LONGEST_PAUSE = 0.0001, 0.05
_FIRST_PIPE_DESCRIPTOR = 512
_USUAL_PIPE, _LARGE_PIPE = 1 << 16, 1 << 20  # the kernel's default size, and its usual maximum

_live: set[Process] = set()
# Unlike `select`, this takes descriptors past 1023. macOS lacks it, and must import this file.
_ppoll: Any = getattr(ctypes.CDLL(None), "ppoll", None)
_add_reference = ctypes.pythonapi.Py_IncRef


class _PollEntry(ctypes.Structure):
    _fields_ = (("fd", ctypes.c_int), ("events", ctypes.c_short), ("revents", ctypes.c_short))


class Pipes(Record):
    """The pipes between the host and a child. Each is its reading end and its writing end."""

    requests: list[FileIO]
    replies: list[FileIO]
    lifeline: list[FileIO]  # the child dies when the host's writing end closes
    stdout: list[FileIO]
    stderr: list[FileIO]

    def all_ends(self) -> list[FileIO]:
        """List both ends of every pipe."""
        return [*self.requests, *self.replies, *self.lifeline, *self.stdout, *self.stderr]


class Process:
    """A child, and the host's ends of its pipes.

    Ctrl-C may interrupt any method. So each descriptor and the child's id are stored in the same
    bytecode that creates them (see `c_calls`), and `close` can always find them.
    """

    def __init__(self) -> None:
        self._pids: list[int] = []  # holds the child's id from its start until it is reaped
        self._files: list[FileIO] = []
        self._inodes: dict[FileIO, int] = {}  # to notice when other code closes a pipe
        self._readable: list[FileIO] = []
        self._unsent = memoryview(b"")
        self._pause = _FIRST_PAUSE
        self._read_size = _USUAL_PIPE

    def start(self, command: list[str], environment: dict[str, str]) -> None:
        """Spawn the child."""
        self.start_with(partial(_spawn, command, environment))

    def start_with(self, create: Callable[[Pipes, list[int]], None]) -> None:
        """Make the pipes, and have `create` start a process and append its id to the list."""
        with forks.lock:  # so that a fork never inherits a pipe that it cannot find
            _live.add(self)
            pipes = Pipes(*[self._pipe() for _ in range(5)])
            create(pipes, self._pids)
            # The host keeps the reading end of the requests, so sending never raises SIGPIPE.
            for file in (pipes.lifeline[0], pipes.replies[1], pipes.stdout[1], pipes.stderr[1]):
                file.close()
            self._inodes = {file: _inode(file) for file in self._files if not file.closed}
        self.pid = self._pids[0]
        self._requests = pipes.requests[1]
        self._streams = pipes.replies[0], pipes.stdout[0], pipes.stderr[0]
        self._readable = list(self._streams)
        os.set_blocking(self._requests.fileno(), False)

    def _pipe(self) -> list[FileIO]:
        """Make a pipe on high descriptors, since programs and libraries may assume low numbers."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        lowest = max(min(_FIRST_PIPE_DESCRIPTOR, limit // 2), 3)
        ends = c_calls.pipe()
        self._files += ends
        for index, end in enumerate(ends):
            if end.fileno() < lowest:
                copy = partial(fcntl.fcntl, end, fcntl.F_DUPFD_CLOEXEC, lowest)
                ends[index] = c_calls.open_file(copy, end.mode)
                self._files.append(ends[index])
                end.close()
        return ends

    def is_reachable(self) -> bool:
        """Say whether the host's descriptors still refer to the child's pipes."""
        forks.reset_if_forked()
        return bool(self._files) and not self._lost_files()

    def _lost_files(self) -> list[FileIO]:
        """List the pipes that other code has closed, as a daemon does with every descriptor."""
        pipes = self._inodes.items()
        return [file for file, inode in pipes if not file.closed and _inode(file) != inode]

    def send(self, data: bytes) -> None:
        """Send bytes to the child. `receive` writes the rest as the pipe has room."""
        if self._files:
            self._unsent = memoryview(bytes(self._unsent) + data)
            if len(data) > _LARGE_PIPE:
                _enlarge(self._requests)
            self._write()

    def _write(self) -> None:
        self._unsent = self._unsent[self._requests.write(self._unsent) or 0 :]

    def receive(self, seconds: float) -> list[bytes]:
        """Wait up to `seconds`, and return the new bytes of the replies, stdout and stderr.

        The same poll writes queued requests, so a full pipe in either direction cannot deadlock.
        Once the reply pipe has closed, the child is about to end, and no pipe will signal that
        moment. The wait is then kept short, so that the caller soon checks `ending` again.
        """
        waiting = dict.fromkeys(self._readable, POLLIN)
        if self._unsent:
            waiting[self._requests] = POLLOUT
        if self._streams[0] not in self._readable:
            seconds = min(seconds, self._next_pause())
        arrived = dict.fromkeys(self._streams, b"")
        for file in _wait_for(waiting, seconds):
            if file is self._requests:
                self._write()
                continue
            arrived[file] = file.read(self._read_size)
            if len(arrived[file]) == self._read_size < _LARGE_PIPE and file is self._streams[0]:
                _enlarge(file)
                self._read_size = _LARGE_PIPE
            if not arrived[file]:
                self._readable.remove(file)
        return list(arrived.values())

    def _next_pause(self) -> float:
        self._pause = min(self._pause * 1.2, _LONGEST_PAUSE)
        return self._pause

    def ending(self) -> Ending | None:
        """Return (signal, exit code), or None while the child runs. Both are None if unknown."""
        if not self._pids:
            return None, None
        try:
            # WNOWAIT leaves a zombie, so that the id cannot be reused before the group is killed.
            result = posix.waitid(os.P_PID, self._pids[0], os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # SIGCHLD is ignored, or the host reaps every child itself
            return None, None
        if result is None:
            return None
        if result.si_code == os.CLD_EXITED:
            return None, result.si_status
        return result.si_status, None

    def close(self) -> None:
        """Kill the child's process group, and wait for the group to be gone."""
        # Once other code has reaped the child, its id may belong to another process.
        group = self._pids[0] if self.ending() != (None, None) else 0
        if group:
            with suppress(ProcessLookupError, PermissionError):  # the host may have changed user
                os.killpg(group, signal.SIGKILL)
        with forks.lock:
            self._close_pipes()  # this cuts the lifeline, which kills what `killpg` could not
        if group:
            self._reap(group)
        self._pids = []
        _live.discard(self)

    def _close_pipes(self) -> None:
        self._readable = []
        self._unsent = memoryview(b"")
        lost = self._lost_files()
        for file in self._files:
            if file in lost:
                # The number may belong to another file by now. Leak the object, because freeing it
                # would close that file.
                _add_reference(ctypes.py_object(file))
            else:
                file.close()
        self._files, self._inodes = [], {}

    def _reap(self, group: int) -> None:
        """Wait for a whole group. When the host is process 1, orphans become its children."""
        deadline = time.monotonic() + _REAP_SECONDS
        self._pause = _FIRST_PAUSE
        with suppress(ChildProcessError):  # no member of the group is left
            while time.monotonic() < deadline:
                reaped, _ = posix.waitpid(-group, os.WNOHANG)
                if not reaped:
                    _wait_for({}, self._next_pause())


def _spawn(command: list[str], environment: dict[str, str], pipes: Pipes, pids: list[int]) -> None:
    """Spawn a program, and pass the numbers of its requests, replies and lifeline as arguments.

    In the child, each of those ends gets the number that the opposite end has in the host. The
    host's program has no file of its own under that number. So no setting that the child inherits
    can tell a library to write there.
    """
    channel = {
        pipes.requests[1].fileno(): pipes.requests[0],
        pipes.replies[0].fileno(): pipes.replies[1],
        pipes.lifeline[1].fileno(): pipes.lifeline[0],
    }
    inherited = channel | {1: pipes.stdout[1], 2: pipes.stderr[1]}
    actions: list[tuple[int | str, ...]] = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY | STDIN_MARK, 0),
        *[(os.POSIX_SPAWN_DUP2, file.fileno(), number) for number, file in inherited.items()],
    ]
    words = [*command, *map(str, channel)]
    # Not `subprocess`: importing it takes a third as long as the child's whole start.
    spawn = partial(posix.posix_spawn, command[0], words, environment, file_actions=actions)
    try:
        pids.extend(call(partial(spawn, setsid=True)))  # so that Ctrl-C cannot lose the id
    except NotImplementedError:  # in a Python that was built for glibc before 2.26, as conda's
        pids.extend(call(partial(spawn, setpgroup=0)))


def _enlarge(pipe: FileIO) -> None:
    """Let a pipe carry a large message in fewer steps."""
    with suppress(OSError):  # this user's pipes may have used up their share
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _LARGE_PIPE)


def _inode(file: FileIO) -> int:
    try:
        return os.fstat(file.fileno()).st_ino
    except OSError:
        return 0


def _wait_for(events: dict[FileIO, int], seconds: float) -> list[FileIO]:
    """Return the files that are ready, once one is, or the time is up, or a signal arrives."""
    wanted = [_PollEntry(file.fileno(), mask) for file, mask in events.items()]
    entries = (_PollEntry * len(wanted))(*wanted)
    timeout = (ctypes.c_long * 2)(*divmod(int(seconds * 1e9), 10**9))
    _ppoll(entries, ctypes.c_ulong(len(entries)), timeout, None)
    return [file for file, entry in zip(events, entries, strict=True) if entry.revents]


def _after_fork() -> None:
    """In a fork of the host, close the pipes to the parent's children, and forget their ids.

    An inherited lifeline would keep a child alive after the host has died.
    """
    while _live:
        process = _live.pop()
        process._pids = []
        process._close_pipes()


forks.on_fork(_after_fork)


# How a child ended


def is_crash(ending: Ending) -> bool:
    """Say whether a signal ended the child."""
    return ending[0] is not None


def is_illegal_instruction(ending: Ending) -> bool:
    """Say whether SIGILL ended the child."""
    return ending[0] == signal.SIGILL


def was_killed(ending: Ending) -> bool:
    """Say whether SIGKILL ended the child."""
    return ending[0] == signal.SIGKILL


def was_stopped(ending: Ending) -> bool:
    """Say whether the seccomp filter may have ended a watched child.

    The child exits with the number of SIGSYS, or dies of that signal if its thread has blocked it.
    """
    return signal.SIGSYS in ending or ending == (None, None)


def describe(ending: Ending) -> str:
    """Describe an ending, in words that follow "the child"."""
    number, code = ending
    if number is not None:
        names = {known.value: known.name for known in signal.Signals}
        return f"died of {names.get(number, f'signal {number}')}"
    if code is not None:
        return f"exited with status {code}"
    return "ended (how is unknown: this process ignores SIGCHLD or reaps every child)"


# Running other programs


def direct_interpreter(environment: dict[str, str]) -> str:
    """Return `sys.executable`, which on Linux is no launcher."""
    return sys.executable


def exec_program(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Replace this process with a program, which so inherits its streams and signals."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)
