"""The tracer. It passes every signal on, and holds a process for a snapshot before that dies.

It never blocks. Its owner calls `poll` at each SIGCHLD, and often while it `is_busy`.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

assert sys.platform != "win32"

from ..base import files
from ..system.linux import machine, ptrace
from . import NO_PYSTACK, NO_PYTHON, Ended, Event, Forked, Reaped, Snapshot
from .linux_loads import NO_BREAKPOINTS, CLibrary, ThreadLoads, file_at, loaded_paths
from .linux_unwinding import Result, StackReader
from .stacks import NativeFrame, Stack

FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}
_CRASHES = {*FAULTS, signal.SIGTRAP, signal.SIGSYS}
_REQUESTS_TO_END = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}
_SECONDS_TO_OBEY = 1  # such a request
_SECONDS_TO_STOP = 1  # a thread that waits for a disk cannot be stopped
_SECONDS_FOR_A_READER = 20  # when many processes crash at once, the last ones go without a stack
_MAX_READERS = 4
_POLL_SECONDS = 0.002


class _Process:
    """A traced process."""

    def __init__(self, pid: int, libc: CLibrary | None) -> None:
        self.pid = pid
        self.libc = libc  # None if its loads are not watched
        self.threads: set[int] = set()
        self.is_leaving = False  # each thread is let go at its next stop
        self.has_snapshot = False  # of its death, which is not reported twice
        self.asked_to_end_at: float | None = None

        # While the process is held
        self.snapshot: Snapshot | None = None  # still without its stacks
        self.thread_at_fault = pid
        self.held: dict[int, int] = {}  # the status of each thread's stop, to be dealt with later
        self.reader: StackReader | None = None


class _Thread:
    """A traced thread."""

    def __init__(self, thread: int, process: _Process, report: Callable[[Event], None]) -> None:
        self.id, self.process = thread, process
        self.loads = process.libc and ThreadLoads(thread, process.pid, process.libc, report)
        self.fault: int | None = None  # where it last had a fault that went to a handler
        self.fault_address = 0  # the memory that this fault was about


class Tracer:
    """Traces some processes and their forks. `pystack` is the folder that has that package."""

    def __init__(self, report: Callable[[Event], None], pystack: str | None) -> None:
        self._report, self._pystack = report, pystack
        self._processes: dict[int, _Process] = {}
        self._threads: dict[int, _Thread] = {}
        self._oom_kills = machine.oom_kill_count()
        self.can_watch_loads = True  # until the processor's breakpoints are refused

    @property
    def pids(self) -> list[int]:
        """The ids of the processes that are traced."""
        return list(self._processes)

    @property
    def is_busy(self) -> bool:
        """Whether a snapshot is being taken."""
        return any(process.snapshot for process in self._processes.values())

    def attach(self, pid: int, watches_loads: bool) -> None:
        """Start to trace a process. Raises OSError if the system refuses."""
        ptrace.seize(pid)
        process = self._add_process(pid, CLibrary(pid) if watches_loads else None)
        ptrace.interrupt(pid)  # its breakpoints are set at that stop
        # A thread that is not traced yet may start another meanwhile.
        tried = {pid}
        while new_threads := set(map(int, files.listing(f"/proc/{pid}/task"))) - tried:
            tried |= new_threads
            for thread in new_threads:
                with suppress(OSError):  # it has ended, or a traced thread has started it
                    ptrace.seize(thread)
                    self._add_thread(thread, process)
                    ptrace.interrupt(thread)

    def detach(self, pid: int) -> None:
        """Let a process go, once any snapshot is complete. It is in `pids` until then."""
        if process := self._processes.get(pid):
            process.is_leaving = True
            for thread in process.threads - process.held.keys():
                ptrace.interrupt(thread)

    def ask(self, pid: int) -> None:
        """Take a snapshot of a process that is running. It then goes on."""
        process = self._processes.get(pid)
        if process and not process.snapshot:
            self._hold(process, Snapshot(pid, time.time(), is_stuck=True))

    def poll(self) -> None:
        """Deal with every thread that has stopped, and every child that has ended."""
        statuses = []  # all are collected first, or a busy thread would starve the others
        with suppress(ChildProcessError):
            while (result := os.waitpid(-1, ptrace.ALL_CHILDREN | os.WNOHANG))[0]:
                statuses.append(result)
        for task, status in statuses:
            self._on_status(task, status)
        for process in list(self._processes.values()):
            if process.snapshot and not process.reader:
                self._read_if_ready(process, process.snapshot)

    def poll_until(self, is_done: Callable[[], bool]) -> None:
        """Poll until a condition holds. This suits an owner that has nothing else to wait for."""
        self.poll()
        while not is_done():
            time.sleep(_POLL_SECONDS)
            self.poll()

    # Threads that come and go

    def _add_process(self, pid: int, libc: CLibrary | None) -> _Process:
        process = self._processes[pid] = _Process(pid, libc)
        self._add_thread(pid, process)
        return process

    def _add_thread(self, thread: int, process: _Process) -> None:
        self._threads[thread] = _Thread(thread, process, self._report)
        process.threads.add(thread)

    def _adopt(self, thread: int) -> None:
        """Take on a new thread or fork. Its first stop may come before its maker's event."""
        fields = status_of(thread)
        if thread in self._threads or fields.get("TracerPid") != str(os.getpid()):
            return
        pid, parent = int(fields["Tgid"]), self._processes.get(int(fields["PPid"]))
        if pid in self._processes:
            self._add_thread(thread, self._processes[pid])
        elif pid == thread and parent:
            self._add_process(pid, parent.libc).is_leaving = parent.is_leaving
            self._report(Forked(pid, parent.pid))

    def _let_go(self, thread: _Thread, number: int = 0) -> None:
        if len(thread.process.threads) == 1 or thread.id == thread.process.pid:
            self._report(Ended(thread.process.pid, loaded_paths(thread.id)))
        ptrace.set_breakpoints(thread.id, NO_BREAKPOINTS)
        ptrace.detach(thread.id, number)
        self._forget(thread)

    def _forget(self, thread: _Thread) -> None:
        process = thread.process
        self._threads.pop(thread.id, None)
        process.threads.discard(thread.id)
        process.held.pop(thread.id, None)
        if not process.threads and not process.snapshot:
            self._processes.pop(process.pid, None)

    # One status from `waitpid`

    def _on_status(self, task: int, status: int) -> None:
        if not os.WIFSTOPPED(status):
            self._on_end(task, status)
            return
        if task not in self._threads:
            self._adopt(task)
        thread = self._threads.get(task)
        if thread is None:  # as when `exec` has given it the id of a main thread that has ended
            ptrace.set_breakpoints(task, NO_BREAKPOINTS)
            ptrace.detach(task, 0 if status >> 16 else os.WSTOPSIG(status))
        elif thread.process.snapshot:
            thread.process.held[task] = status
        else:
            self._on_stop(thread, status)

    def _on_end(self, task: int, status: int) -> None:
        for process in list(self._processes.values()):
            if process.reader and process.reader.pid == task:
                self._release(process, process.reader.result())
                return
        if task in self._threads:
            self._forget(self._threads[task])
        self._report(Reaped(task, status))

    def _on_stop(self, thread: _Thread, status: int) -> None:
        number, event = os.WSTOPSIG(status), status >> 16
        if event in (ptrace.FORK, ptrace.CLONE):
            self._adopt(ptrace.event_message(thread.id))
            self._go_on(thread)
        elif event == ptrace.EXIT and self._is_killed(thread):
            self._hold_for_death(thread, status, signal.SIGKILL, is_stuck=True)
        elif event in (ptrace.EXIT, ptrace.EXEC):
            self._let_go(thread)
        elif event:
            self._go_on(thread, is_job_control=number != signal.SIGTRAP)
        else:
            self._on_signal(thread, status, number)

    def _go_on(self, thread: _Thread, number: int = 0, is_job_control: bool = False) -> None:
        """Let a stopped thread go on as it would have, with the signal that it has stopped for."""
        if thread.process.is_leaving and not _has_trap_pending(thread.id):
            self._let_go(thread, number)
            return
        if thread.loads and not thread.loads.arm() and ptrace.registers(thread.id):
            self.can_watch_loads = False
        if is_job_control and not thread.process.is_leaving:
            ptrace.listen(thread.id)
        else:
            ptrace.resume(thread.id, number)

    def _on_signal(self, thread: _Thread, status: int, number: int) -> None:
        process, info = thread.process, ptrace.signal_info(thread.id)
        if number == signal.SIGTRAP and info.is_tracers_trap:
            self._on_breakpoint(thread)
            return
        if number == signal.SIGCHLD:
            if info.code in (os.CLD_KILLED, os.CLD_DUMPED) and info.status in FAULTS:
                self._report(Snapshot(info.pid, time.time(), info.status, gap=NO_PYTHON))
        elif number in _REQUESTS_TO_END:
            process.asked_to_end_at = process.asked_to_end_at or time.time()
        elif number in _CRASHES and not process.has_snapshot:
            fields = status_of(thread.id)
            is_from_parent = info.code <= 0 and fields.get("PPid") == str(info.pid)
            is_stuck = number == signal.SIGABRT and is_from_parent
            is_fatal = not _has(fields, "SigCgt", number) and not _has(fields, "SigIgn", number)
            if info.code > 0:
                thread.fault_address = info.address
            if is_stuck or is_fatal:
                self._hold_for_death(thread, status, number, is_stuck)
                return
            # A virtual machine goes on after a fault. Another handler raises the signal again.
            registers = ptrace.registers(thread.id)
            if registers and (info.code > 0 or thread.fault is None):
                thread.fault = registers.pc
        self._go_on(thread, number)

    def _on_breakpoint(self, thread: _Thread) -> None:
        registers = ptrace.registers(thread.id)
        # The kernel would take a setuid program's privileges away if it started under a tracer.
        if registers and thread.loads and thread.loads.is_about_to_exec(registers):
            self._let_go(thread)
        elif registers and thread.loads and not thread.process.is_leaving:
            thread.loads.pass_breakpoint(registers)
        else:
            self._go_on(thread)

    def _is_killed(self, thread: _Thread) -> bool:
        """At a thread's exit, say whether a process has sent SIGKILL, and not the OOM killer."""
        if ptrace.event_message(thread.id) != signal.SIGKILL or thread.process.has_snapshot:
            return False
        before, self._oom_kills = self._oom_kills, machine.oom_kill_count()
        thread.process.has_snapshot = self._oom_kills > before
        return not thread.process.has_snapshot and not thread.process.is_leaving

    # Snapshots

    def _hold_for_death(self, thread: _Thread, status: int, number: int, is_stuck: bool) -> None:
        process, now = thread.process, time.time()
        process.has_snapshot = True
        process.held[thread.id] = status
        has_ignored = now > (process.asked_to_end_at or now) + _SECONDS_TO_OBEY
        process.thread_at_fault = process.pid if is_stuck else thread.id
        snapshot = Snapshot(process.pid, now, number, is_stuck=is_stuck)
        self._hold(process, snapshot._replace(has_ignored_request=has_ignored))

    def _hold(self, process: _Process, snapshot: Snapshot) -> None:
        process.snapshot = snapshot
        for thread in process.threads - process.held.keys():
            ptrace.interrupt(thread)

    def _read_if_ready(self, process: _Process, snapshot: Snapshot) -> None:
        """Start the reader once every thread is held, and the machine has room for it."""
        waited = time.time() - snapshot.time
        if process.threads - process.held.keys() and waited < _SECONDS_TO_STOP:
            return
        if self._pystack is None:
            self._release(process, ((), NO_PYSTACK))
        elif sum(bool(each.reader) for each in self._processes.values()) < _MAX_READERS:
            threads = [self._threads[each] for each in process.held]
            faults = {
                each.id: each.fault for each in threads if each.fault and not snapshot.is_stuck
            }
            try:
                process.reader = StackReader(process.pid, process.held, faults, self._pystack)
            except OSError as error:
                self._release(process, ((), f"the process cannot be read: {error.strerror}"))
        elif waited > _SECONDS_FOR_A_READER:
            self._release(process, ((), "too many processes have died at once"))

    def _release(self, process: _Process, result: Result) -> None:
        """Report a snapshot, and deal with the stops that had to wait for it."""
        assert process.snapshot is not None
        stacks, gap = result
        at_fault = process.thread_at_fault
        # In a fork that C code has made, Python still has the thread under its old id.
        others = [each for each in stacks if each.thread in process.threads - {at_fault}]
        rest = [each for each in stacks if each not in others]
        own = min(rest, key=lambda each: each.thread != at_fault, default=Stack())
        snapshot = process.snapshot._replace(
            stack=own, other_stacks=tuple(others), gap=gap, libraries=loaded_paths(process.pid)
        )
        if thread := self._threads.get(at_fault):
            snapshot = _with_threads_state(snapshot, thread)
        self._report(snapshot)

        held, process.held = process.held, {}
        process.snapshot = process.reader = None
        for task, status in held.items():  # the thread at fault goes first
            self._on_status(task, status)
        if not process.threads:
            self._processes.pop(process.pid, None)


def snapshot_of(pid: int, pystack: str | None) -> Snapshot:
    """Say where a running process is, and let it go on. Raises OSError."""
    if pystack and (other := status_of(pid).get("TracerPid", "0")) != "0":
        reader = StackReader(pid, (), {}, pystack)  # Python's frames are all in memory
        os.waitpid(reader.pid, 0)
        stack = next((each for each in reader.result()[0] if each.thread == pid), Stack())
        gap = f"process {other} is tracing it already"
        return Snapshot(pid, time.time(), stack=stack, is_stuck=True, gap=gap)
    events: list[Event] = []
    tracer = Tracer(events.append, pystack)
    tracer.attach(pid, watches_loads=False)
    tracer.ask(pid)
    tracer.detach(pid)
    tracer.poll_until(lambda: not tracer.is_busy)
    return next(each for each in events if isinstance(each, Snapshot) and each.pid == pid)


def _with_threads_state(snapshot: Snapshot, thread: _Thread) -> Snapshot:
    """Add what the tracer itself knows of the thread at fault."""
    if thread.loads:
        snapshot = snapshot._replace(opening=thread.loads.opening)
    if snapshot.signal == signal.SIGBUS:
        snapshot = snapshot._replace(unreadable_file=file_at(thread.id, thread.fault_address))
    registers = ptrace.registers(thread.id)
    if snapshot.gap is None or registers is None:
        return snapshot
    # With no native frames, the registers still show the innermost library.
    innermost = NativeFrame(file_at(thread.id, thread.fault or registers.pc) or "?", None)
    return snapshot._replace(stack=Stack((innermost, *snapshot.stack.frames)))


def status_of(thread: int) -> dict[str, str]:
    """Read the fields of a thread's status in /proc. Empty if the thread is gone."""
    lines = os.fsdecode(files.contents(f"/proc/{thread}/status")).splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _has(fields: dict[str, str], signal_set: str, number: int) -> bool:
    return bool(int(fields.get(signal_set, "0"), 16) >> (number - 1) & 1)


def _has_trap_pending(thread: int) -> bool:
    """Say whether a thread has just met a breakpoint. Untraced, it would die of that signal."""
    fields = status_of(thread)
    return _has(fields, "SigPnd", signal.SIGTRAP) and not _has(fields, "SigBlk", signal.SIGTRAP)
