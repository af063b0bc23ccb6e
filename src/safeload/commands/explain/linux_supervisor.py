"""The process that starts the command, and traces each Python that asks. It exists on Linux only.

It is a fork of `explain`, and leaves for a session of its own once the command runs. So it outlives
an `explain` that is killed, and can still take its breakpoints out. It is the ancestor of the whole
program, orphans included, so Yama lets it trace each process. It passes what it sees on to
`explain`, and never waits for that.
"""

from __future__ import annotations

import marshal
import math
import os
import pickle
import selectors
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

assert sys.platform != "win32"

from ...base import files
from ...base.modules import folder_above
from ...system import EXPLAIN_VARIABLE
from ...system.linux import child
from ...system.linux.native import libc
from ...tracing import NO_PYSTACK, NO_PYTHON, Ended, Event, Forked, LoadEnded, Reaped, Snapshot
from ...tracing.linux_tracer import Tracer, status_of
from ...tracing.stacks import Stack, read_dump

_PR_SET_CHILD_SUBREAPER = 36
_CREDENTIALS = struct.Struct("3i")  # a process's id, user and group
_MAX_REPORT = 1 << 20
_MAX_DUMP = 1 << 16  # of faulthandler's, for one process
_MAX_UNSENT = 64 << 20  # while `explain` is stopped. Loads past this are dropped
_BUSY_PAUSE = 0.01
_DUMP_SECONDS = 0.3  # of silence, after which faulthandler has finished
_SECONDS_TO_LEAVE = 3  # after which `explain` need not wait for the last process to be let go
_SIGNALS = {  # by the start of faulthandler's words for each
    "Segmentation": signal.SIGSEGV,
    "Bus": signal.SIGBUS,
    "Illegal": signal.SIGILL,
    "Floating": signal.SIGFPE,
    "Aborted": signal.SIGABRT,
}


class Spawned(Event):
    """The command runs, or with `error` it does not."""

    supervisor: int
    error: OSError | None = None


class Reported(Event):
    """A Python has reported its start, or an uncaught exception; see `_safeload_explain`."""

    kind: str
    value: Any
    is_own_user: bool


class Finished(Event):
    """The command has ended with a wait status. With none, it was ended at the deadline."""

    status: int | None
    has_seen_loads: bool
    gap: str  # why the command has no stack, if it has crashed without a snapshot


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends."""
    libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, None, None, None)


def start(
    words: Sequence[str], variables: dict[str, str], timeout: float | None, is_hidden: bool
) -> socket.socket:
    """Fork the supervisor. Return the socket on which its events arrive, as pickles."""
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        try:
            ours.close()
            for stream in (0, 1, 2) if is_hidden else ():
                os.dup2(os.open(os.devnull, os.O_RDWR), stream)
            _Supervisor(theirs, timeout).run(words, variables)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)
    theirs.close()
    return ours


class _Supervisor:
    """The supervisor's loop."""

    def __init__(self, channel: socket.socket, timeout: float | None) -> None:
        self._channel: socket.socket | None = channel  # None once `explain` is gone
        self._unsent = bytearray()
        self._deadline = time.monotonic() + (timeout or math.inf)
        self._pystack = folder_above("pystack")
        self._tracer = Tracer(self._on_event, self._pystack)
        self._selector = selectors.DefaultSelector()

        self._address = f"safeload-explain-{os.urandom(8).hex()}"
        self._listener = self._listen(self._address, socket.SOCK_SEQPACKET)
        self._probe_listener = self._listen(self._address + child.PROBES_SUFFIX, socket.SOCK_STREAM)
        self._probes: set[int] = set()  # safeload's own, whose deaths are not the program's
        self._has_seen_loads = True

        # For the Pythons that use faulthandler
        self._gap = NO_PYTHON  # the latest reason for that
        self._programs: set[files.Identity | None] = set()  # their executables
        self._dumping: dict[socket.socket, int] = {}  # each with the latest process to write
        self._dumps: dict[int, tuple[float, bytes]] = {}  # when a process last wrote, and all of it

        self._command = 0
        self._status: int | None = None
        self._has_timed_out = False

    def _listen(self, name: str, kind: int) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
        self._selector.register(listener, selectors.EVENT_READ)
        return listener

    def run(self, words: Sequence[str], variables: dict[str, str]) -> None:
        """Start the command, and trace it until it ends, or until `explain` does."""
        if not self._spawn(words, variables | {EXPLAIN_VARIABLE: self._address}):
            return
        try:
            self._wait(lambda: self._status is not None or self._channel is None, self._deadline)
            self._has_timed_out = self._status is None and self._channel is not None
            if self._has_timed_out:
                self._ask_where_each_python_is()
        finally:
            self._leave()
        if self._has_timed_out:
            self._kill_program()
        self._read_dumps()
        self._flush_dumps(older_than=math.inf)
        status = None if self._has_timed_out else self._status
        has_seen_loads = self._has_seen_loads and self._tracer.can_watch_loads
        self._send(Finished(self._command, status, has_seen_loads, self._gap))
        self._wait(lambda: not self._tracer.pids and not (self._unsent and self._channel))

    def _spawn(self, words: Sequence[str], variables: dict[str, str]) -> bool:
        assert self._channel is not None
        adopt_orphans()
        try:
            # With no `preexec_fn` this would use posix_spawn, which leaves two signals ignored.
            self._popen = subprocess.Popen(words, env=variables, close_fds=False, preexec_fn=int)
        except OSError as error:
            self._channel.sendall(pickle.dumps(Spawned(0, os.getpid(), error)))
            return False
        self._command = self._popen.pid
        os.setsid()
        _drop_inherited_descriptors()
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD}:
            signal.signal(number, signal.SIG_IGN)

        self._alarm, self._alarms_input = socket.socketpair(
            type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        )
        self._alarms_input.setblocking(False)
        signal.set_wakeup_fd(self._alarms_input.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._channel.setblocking(False)
        self._selector.register(self._alarm, selectors.EVENT_READ)
        self._selector.register(self._channel, selectors.EVENT_READ)
        self._send(Spawned(self._command, os.getpid()))
        return True

    # The loop

    def _wait(self, is_done: Callable[[], bool], deadline: float = math.inf) -> None:
        """Serve the program until a condition holds, or until a deadline."""
        while True:
            self._tracer.poll()
            self._flush_dumps(older_than=time.time() - _DUMP_SECONDS)
            self._write()
            seconds = deadline - time.monotonic()
            if is_done() or seconds <= 0:
                return
            has_dumps = self._dumps.keys() - self._tracer.pids
            has_work = self._tracer.is_busy or has_dumps or (self._unsent and self._channel)
            for key, _ in self._selector.select(min(seconds, _BUSY_PAUSE if has_work else 3600)):
                assert isinstance(key.fileobj, socket.socket)
                with suppress(BlockingIOError):
                    self._read(key.fileobj)

    def _read(self, ready: socket.socket) -> None:
        if ready is self._alarm:
            ready.recv(4096)
        elif ready is self._channel:  # on which `explain` never writes
            self._close(ready)
            self._channel = None
        elif ready is self._probe_listener:
            self._note_probes()
        elif ready is self._listener:
            connection, _ = ready.accept()
            connection.setblocking(False)
            self._selector.register(connection, selectors.EVENT_READ)
            # From now on, the kernel names the sender of each message. So a Python waits for this.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            with suppress(OSError):
                connection.send(b"ready")
        else:
            self._read_connection(ready)

    def _close(self, connection: socket.socket) -> None:
        self._dumping.pop(connection, None)
        self._selector.unregister(connection)
        connection.close()

    def _send(self, event: Event) -> None:
        if self._channel and not (isinstance(event, LoadEnded) and len(self._unsent) > _MAX_UNSENT):
            self._unsent += pickle.dumps(event)

    def _write(self) -> None:
        with suppress(OSError):  # the socket is full, or its end of file is about to be read
            if self._channel and self._unsent:
                del self._unsent[: self._channel.send(self._unsent)]

    # What the tracer sees

    def _on_event(self, event: Event) -> None:
        if isinstance(event, Forked):
            self._probes.discard(event.pid)  # whose id has been used again
        self._note_probes()
        if isinstance(event, Reaped):
            if event.pid == self._command:
                self._status = event.status
        elif event.pid in self._probes:
            return
        elif isinstance(event, Snapshot):
            self._send_snapshot(event)
        else:
            if isinstance(event, Ended):  # it has survived any fault that faulthandler has seen
                self._dumps.pop(event.pid, None)
            self._send(event)

    def _send_snapshot(self, snapshot: Snapshot) -> None:
        """Send a snapshot, with whatever faulthandler has written in that process."""
        self._read_dumps()
        if snapshot.pid in self._dumps:
            fault, stack = read_dump(self._dumps.pop(snapshot.pid)[1].decode(errors="replace"))
            named = (_SIGNALS[word] for word in _SIGNALS if fault.startswith(word))
            number = snapshot.signal or next(named, None)
            stack = Stack((*snapshot.stack.frames, *stack.frames))
            snapshot = snapshot._replace(signal=number, stack=stack, gap=self._gap)
        if self._has_timed_out and snapshot.stack.frames:
            self._send(snapshot._replace(signal=None, is_stuck=True))
        elif snapshot.signal and not self._has_timed_out:
            self._send(snapshot)

    def _note_probes(self) -> None:
        """Hear of safeload's own children and forks. Each connects before it runs a library."""
        with suppress(BlockingIOError):
            while True:
                with self._probe_listener.accept()[0] as connection:
                    peer = connection.getsockopt(
                        socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size
                    )
                pid, _, _ = _CREDENTIALS.unpack(peer)
                self._probes.add(pid)
                self._tracer.detach(pid)

    # What the Pythons report

    def _read_connection(self, connection: socket.socket) -> None:
        """Read a connection's one report, or later a piece of what faulthandler writes."""
        try:
            data, extras, _, _ = connection.recvmsg(
                _MAX_REPORT, socket.CMSG_SPACE(_CREDENTIALS.size)
            )
        except ConnectionError:
            data = b""
        if not (data and extras):
            self._close(connection)
            return
        pid, user, _ = _CREDENTIALS.unpack(extras[0][2])
        if connection in self._dumping:
            # gVisor no longer names a sender that has ended.
            pid = self._dumping[connection] = pid or self._dumping[connection]
            _, earlier = self._dumps.get(pid, (0, b""))
            self._dumps[pid] = time.time(), (earlier + data)[:_MAX_DUMP]
            return
        gap = None
        # Any user may connect, and what a Python reports decides which programs `explain` runs.
        with suppress(ValueError, TypeError, EOFError):
            if _is_descendant(pid):
                gap = self._take_report(pid, user, *marshal.loads(data))
        if gap is None:
            self._close(connection)
            return
        self._gap, self._dumping[connection] = gap, pid
        self._programs.add(_program_of(pid))
        with suppress(OSError):
            connection.send(b"dump")

    def _take_report(self, pid: int, user: int, kind: str, value: object) -> str | None:
        """Trace a Python that has just started. Return the reason if it needs faulthandler."""
        if kind == "start" and pid in self._tracer.pids:  # a subinterpreter
            return None
        self._send(Reported(pid, kind, value, user == os.getuid()))
        return self._trace(pid) if kind == "start" else None

    def _trace(self, pid: int) -> str | None:
        """Trace a process if that can be done well. Return the reason if it needs faulthandler."""
        self._probes.discard(pid)  # whose id has been used again
        gap = "this system does not show the tracer which signals are handled"  # as gVisor
        try:
            if "SigCgt" in status_of(pid):
                self._tracer.attach(pid, watches_loads=True)
                return None if self._pystack else NO_PYSTACK
        except OSError as error:
            gap = f"this system refuses ptrace ({error.strerror})"
        self._has_seen_loads = False
        return gap

    def _read_dumps(self) -> None:
        for connection in list(self._dumping):
            with suppress(BlockingIOError):
                while connection in self._dumping:
                    self._read_connection(connection)

    def _flush_dumps(self, older_than: float) -> None:
        """Report the processes for which no snapshot will come from the tracer."""
        for pid in self._dumps.keys() - self._tracer.pids:
            written_at, _ = self._dumps[pid]
            if written_at < older_than:
                self._send_snapshot(Snapshot(pid, written_at))

    # The end

    def _ask_where_each_python_is(self) -> None:
        """Take a snapshot of each. Without pystack, faulthandler writes the frames at SIGABRT."""
        for pid in self._tracer.pids if self._pystack else ():
            self._tracer.ask(pid)
        if self._programs:
            for pid in _descendants():
                if _program_of(pid) in self._programs:
                    with suppress(OSError):
                        os.kill(pid, signal.SIGABRT)
            self._wait(lambda: False, time.monotonic() + _DUMP_SECONDS)
        self._wait(lambda: not self._tracer.is_busy)

    def _leave(self) -> None:
        """Let every process go, with no breakpoint left, and take in no more."""
        self._close(self._listener)
        for pid in self._tracer.pids:
            self._tracer.detach(pid)
        self._wait(lambda: not self._tracer.is_busy)
        self._wait(lambda: not self._tracer.pids, time.monotonic() + _SECONDS_TO_LEAVE)

    def _kill_program(self) -> None:
        """Kill every descendant. One may start another meanwhile, so this is repeated."""
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        while (descendants := _descendants()) and time.monotonic() < deadline:
            for pid in descendants:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            self._wait(lambda: False, time.monotonic() + _BUSY_PAUSE)


def _drop_inherited_descriptors() -> None:
    """Hold none of the program's pipes open, since the supervisor may outlive `explain`."""
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in child.open_descriptors():
        with suppress(OSError):
            if descriptor != 2 and os.get_inheritable(descriptor):
                os.dup2(null, descriptor)
    os.close(null)


def _is_descendant(pid: int) -> bool:
    while pid > 1 and pid != os.getpid():
        pid = int(status_of(pid).get("PPid", 0))
    return pid == os.getpid()


def _descendants() -> list[int]:
    pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()]
    return [pid for pid in pids if pid != os.getpid() and _is_descendant(pid)]


def _program_of(pid: int) -> files.Identity | None:
    return files.identity(f"/proc/{pid}/exe")
