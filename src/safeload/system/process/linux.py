"""A child in a process group of its own. The package's docstring has the contract."""

from __future__ import annotations

import os
import select
import sys
import time
from contextlib import suppress

assert sys.platform != "win32"

import fcntl

from ..._util import files
from ..._util.locks import ForkLock
from ..native.linux import LIFELINE, REPLIES, REQUESTS, SIGKILL

Ending = tuple[int | None, int | None]

_REAP_SECONDS = 5  # a process that is stuck in the kernel must not hold up the host for ever

# Held while pipes are made or closed, so that a fork sees each Process whole.
_pipes_lock = ForkLock()
_live: set[Process] = set()


class Process:
    """A running child, and the host's ends of its pipes."""

    def __init__(self, command: list[str], environment: dict[str, str], arguments: list[str]):
        self.pid = 0
        self._descriptors: list[int] = []
        self._readable: list[int] = []
        self._unsent = memoryview(b"")
        with _pipes_lock:
            _live.add(self)
            try:
                self._spawn(command + arguments, environment)
            except BaseException:
                self.close()
                raise

    def _spawn(self, command: list[str], environment: dict[str, str]) -> None:
        requests, lifeline, replies, out, err = (self._pipe() for _ in range(5))
        childs_ends = {1: out[1], 2: err[1], REPLIES: replies[1], LIFELINE: lifeline[0]}
        # The host keeps the reading end of the requests too, so that sending never raises SIGPIPE.
        copies = childs_ends | {REQUESTS: requests[0]}
        actions: list[tuple[int | str, ...]] = [
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
        ]
        actions += [(os.POSIX_SPAWN_DUP2, old, new) for new, old in copies.items()]
        # Not `subprocess`: importing it takes a third as long as the child's whole start.
        program = command[0]
        try:
            self.pid = os.posix_spawn(
                program, command, environment, file_actions=actions, setsid=True
            )
        except NotImplementedError:  # in a Python that was built for glibc before 2.26, as conda's
            self.pid = os.posix_spawn(
                program, command, environment, file_actions=actions, setpgroup=0
            )
        for descriptor in childs_ends.values():
            self._descriptors.remove(descriptor)
            os.close(descriptor)
        self._requests = requests[1]
        self._streams = replies[0], out[0], err[0]
        self._readable = list(self._streams)
        os.set_blocking(self._requests, False)

    def _pipe(self) -> list[int]:
        """Make a pipe whose descriptors are above those that the child's ends are moved to."""
        ends = os.pipe()
        try:
            for end in ends:
                self._descriptors.append(fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, LIFELINE + 1))
        finally:
            for end in ends:
                os.close(end)
        return self._descriptors[-2:]

    def send(self, data: bytes) -> None:
        """Queue bytes for the child. `receive` writes them as the pipe has room."""
        if self.pid:  # else the descriptors are closed, and their numbers may be in use again
            self._unsent = memoryview(bytes(self._unsent) + data)

    def receive(self, seconds: float) -> list[bytes]:
        """Wait up to `seconds`, and return the new bytes of the channel, stdout and stderr."""
        poller = select.poll()  # select.select fails past descriptor 1023
        for descriptor in self._readable:
            poller.register(descriptor, select.POLLIN)
        if self._unsent:
            poller.register(self._requests, select.POLLOUT)
        if self._streams[0] not in self._readable:
            seconds = min(seconds, 0.002)  # the child closed its channel, so is probably dying
        arrived = dict.fromkeys(self._streams, b"")
        for descriptor, _ in poller.poll(seconds * 1000):
            if descriptor == self._requests:
                self._unsent = self._unsent[os.write(descriptor, self._unsent) :]
            elif data := os.read(descriptor, 65536):
                arrived[descriptor] = data
            else:
                self._readable.remove(descriptor)
        return list(arrived.values())

    def ending(self) -> Ending | None:
        """Return (signal, exit code), or None while the child runs."""
        if not self.pid:
            return None, None
        try:
            # WNOWAIT leaves a zombie, so that the id cannot be reused before the group is killed.
            result = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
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
        group = self.pid if self.ending() != (None, None) else 0
        if group:
            with suppress(ProcessLookupError, PermissionError):  # the host may have changed user
                os.killpg(group, SIGKILL)
        with _pipes_lock:
            self._disown()  # this cuts the lifeline, which kills a child that `killpg` could not
        if group:
            _reap(group)

    def _disown(self) -> None:
        _live.discard(self)
        self.pid = 0
        self._readable = []
        self._unsent = memoryview(b"")
        while self._descriptors:
            os.close(self._descriptors.pop())


def _reap(group: int) -> None:
    """Wait for a whole group. When the host is process 1, orphans become its children."""
    deadline = time.monotonic() + _REAP_SECONDS
    pause = 0.0001
    with suppress(ChildProcessError):  # no member of the group is left
        while time.monotonic() < deadline:
            reaped, _ = os.waitpid(-group, os.WNOHANG)
            if not reaped:
                time.sleep(pause)
                pause = min(pause * 1.2, 0.05)


def _after_fork() -> None:
    """A fork must not keep a lifeline open, nor talk to its parent's children."""
    for process in list(_live):
        process._disown()


os.register_at_fork(after_in_child=_after_fork)


def is_crash(ending: Ending) -> bool:
    """Say whether a signal ended the child."""
    return ending[0] is not None


def was_killed(ending: Ending) -> bool:
    """Say whether SIGKILL ended the child."""
    return ending[0] == SIGKILL


def describe(ending: Ending) -> str:
    """Describe an ending, in words that follow "the child"."""
    import signal

    number, code = ending
    if number is not None:
        names = {member.value: member.name for member in signal.Signals}
        return f"died of {names.get(number, f'signal {number}')}"
    if code is not None:
        return f"exited with status {code}"
    return "ended (how is unknown: this process ignores SIGCHLD or reaps every child)"


def memory_kills() -> int:
    """Count the kills of the kernel's out-of-memory killer since boot."""
    words = files.contents("/proc/vmstat").partition(b"\noom_kill ")[2].split()
    return int(words[0]) if words else 0


def direct_interpreter(environment: dict[str, str]) -> str:
    """Return `sys.executable`, which on Linux is no launcher."""
    return sys.executable
