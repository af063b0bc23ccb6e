from __future__ import annotations

import _thread
import os
import select
import sys
import time

assert sys.platform != "win32"

import fcntl

from ... import paths
from ..native.linux import LIFELINE, REPLIES, REQUESTS, SIGKILL

TYPE_CHECKING = False
if TYPE_CHECKING:
    Ending = tuple[int | None, int | None]

_REAP_SECONDS = 5  # a process that is stuck in the kernel must not hold up the host for ever

# Held while pipes are made or closed, so that a fork sees each Process whole.
_pipes_lock = _thread.RLock()
_live: set[Process] = set()


class Process:
    def __init__(self, command: list[str], environment: dict[str, str], arguments: list[str]):
        self.pid = 0
        self._ours: list[int] = []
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
        theirs = {1: out[1], 2: err[1], REPLIES: replies[1], LIFELINE: lifeline[0]}
        # We keep the reading end of the requests too, so that sending never raises SIGPIPE.
        copies = theirs | {REQUESTS: requests[0]}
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
        for descriptor in theirs.values():
            self._ours.remove(descriptor)
            os.close(descriptor)
        self._requests = requests[1]
        self._streams = replies[0], out[0], err[0]
        self._readable = list(self._streams)
        os.set_blocking(self._requests, False)

    def _pipe(self) -> list[int]:
        """A pipe above the child's own numbers, and so above any standard stream we closed."""
        ends = os.pipe()
        try:
            for end in ends:
                self._ours.append(fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, LIFELINE + 1))
        finally:
            for end in ends:
                os.close(end)
        return self._ours[-2:]

    def send(self, data: bytes) -> None:
        if self.pid:  # else its descriptors are closed, and their numbers may be another's
            self._unsent = memoryview(bytes(self._unsent) + data)

    def receive(self, seconds: float) -> list[bytes]:
        poller = select.poll()  # select.select fails past descriptor 1023
        for descriptor in self._readable:
            poller.register(descriptor, select.POLLIN)
        if self._unsent:
            poller.register(self._requests, select.POLLOUT)
        if self._streams[0] not in self._readable:
            seconds = min(seconds, 0.002)  # it closed its channel, so it is probably dying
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
        if not self.pid:
            return None, None
        try:
            # WNOWAIT leaves a zombie, so its id cannot be reused before we kill its group.
            result = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # SIGCHLD is ignored, or the host reaps every child itself
            return None, None
        if result is None:
            return None
        exited = result.si_code == os.CLD_EXITED
        return (None, result.si_status) if exited else (result.si_status, None)

    def close(self) -> None:
        # Once another has reaped it, its id may be a stranger's.
        pid = self.pid if self.ending() != (None, None) else 0
        if pid:
            try:
                os.killpg(pid, SIGKILL)
            except (ProcessLookupError, PermissionError):  # the latter if we have changed user
                pass
        with _pipes_lock:
            self._disown()  # which cuts the lifeline, and so kills whatever we could not
        deadline, pause = time.monotonic() + _REAP_SECONDS, 0.0001
        try:
            # The whole group: when the host is process 1, orphans become its children.
            while pid and time.monotonic() < deadline:
                if not os.waitpid(-pid, os.WNOHANG)[0]:
                    time.sleep(pause)
                    pause = min(pause * 1.2, 0.05)
        except ChildProcessError:
            pass

    def _disown(self) -> None:
        _live.discard(self)
        self.pid, self._readable, self._unsent = 0, [], memoryview(b"")
        while self._ours:
            os.close(self._ours.pop())


def _after_fork() -> None:
    """A fork must not keep a lifeline open, nor talk to its parent's children."""
    global _pipes_lock
    _pipes_lock = _thread.RLock()
    for process in list(_live):
        process._disown()


os.register_at_fork(
    before=lambda: _pipes_lock.acquire(),
    after_in_parent=lambda: _pipes_lock.release(),
    after_in_child=_after_fork,
)


def is_crash(ending: Ending) -> bool:
    return ending[0] is not None


def was_killed(ending: Ending) -> bool:
    return ending[0] == SIGKILL


def describe(ending: Ending) -> str:
    import signal

    number, code = ending
    if number is not None:
        names = {member.value: member.name for member in signal.Signals}
        return f"died of {names.get(number, f'signal {number}')}"
    if code is not None:
        return f"exited with status {code}"
    return "ended (how is unknown: this process ignores SIGCHLD or reaps every child)"


def memory_kills() -> int:
    words = paths.contents("/proc/vmstat").partition(b"\noom_kill ")[2].split()
    return int(words[0]) if words else 0


def direct_interpreter(environment: dict[str, str]) -> str:
    return sys.executable
