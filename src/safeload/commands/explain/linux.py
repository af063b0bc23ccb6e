"""Watches a program on Linux: passes signals on, and reads and releases each frozen process."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

assert sys.platform != "win32"

import psutil

from ...base import files
from ...base.errors import ProbeUnavailableError
from ...engine import stacks
from ...engine.stacks import Stack
from ...system import process
from ...system.linux import freeze
from .evidence import Crash, Python
from .loader_log import LoaderLog
from .watch import MAX_CRASHES, Watch, parse_faulthandler

_FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGALRM}
_FORWARDED |= {signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH}
_GROUP_SECONDS = 0.1  # for a signal to reach the rest of a process group
_NOT_IDLE = psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP, psutil.STATUS_ZOMBIE
_MIN_PAUSE, _MAX_PAUSE = 0.02, 2  # seconds between looks at the threads
_PAUSE_PER_WORK = 20  # so that watching takes a twentieth of one core at most
_SCAN_SECONDS = 1
_USUAL_DESCRIPTOR = 1000  # see `_safeload_explain_linux`
_DUMP_SECONDS, _DEATH_SECONDS = 0.5, 5
_MAX_QUIET_PYTHONS = 200  # whose loads are kept, although they have ended with nothing to explain


class LinuxWatch(Watch):
    """A crashed process stays frozen until a watch releases it, so a watch must outlive each.

    The successor is a shell that waits on a pipe. If this process is killed, or if the program
    leaves a daemon behind, the pipe closes with no line, and the shell runs `watch_survivors`.
    """

    def __init__(self, folder: str, records_crashes: bool = True) -> None:
        super().__init__(os.path.realpath(folder))
        self._records_crashes = records_crashes
        self._stacks_path = os.path.join(self.folder, "stacks")
        self._logs: dict[Python, LoaderLog] = {}
        self._released: dict[int, float] = {}  # when each crashed process was told to die
        self._next_scan = 0.0
        self._successor: subprocess.Popen[bytes] | None = None

    def settings(self, timeout: float | None) -> str:
        """Start the successor, and return the settings for each Python."""
        open(self._stacks_path, "x").close()
        code = f"import sys; from {__name__} import watch_survivors; watch_survivors(*sys.argv[1:])"
        words = [sys.executable, "-c", code, self.folder]
        self._successor = subprocess.Popen(
            ["/bin/sh", "-c", 'read line || exec "$@"', "-", *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
        return f"{self.folder},{os.getpid()},"

    def wait(self, command: subprocess.Popen[bytes], deadline: float) -> bool:
        """Watch until the command ends, and pass on the signals that are sent to this process."""
        awaited = {signal.SIGCHLD, *_FORWARDED}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        try:
            with _GroupSignals() as group:
                while command.poll() is None:
                    if time.monotonic() > deadline:
                        return False
                    pause = min(max(self._look() * _PAUSE_PER_WORK, _MIN_PAUSE), _MAX_PAUSE)
                    arrived = signal.sigtimedwait(awaited, pause)
                    number = arrived.si_signo if arrived else None
                    if number in _FORWARDED and not group.has_had(number):
                        command.send_signal(number)
            return True
        finally:
            while signal.sigtimedwait(awaited, 0):  # these were meant for the command
                pass
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def record_hangs(self) -> None:
        """Record where the main thread of each Python is now."""
        self._look()
        for pid in self._running_pids()[:MAX_CRASHES]:
            threads = self._read_stacks(pid, pid, is_frozen=False)
            hang = Crash(pid, "hangs", None, threads.pop(pid), is_hung=True)
            hang.other_threads = list(threads.values())
            self._record(hang)

    def close(self) -> None:
        """Take in the last evidence, and leave any Python that still runs to the successor."""
        self._next_scan = 0
        self._look()
        has_survivors = bool(self._running_pids())
        for python in list(self._logs):
            self._finish_log(python)
        if not has_survivors:
            shutil.rmtree(self.folder, ignore_errors=True)
        if self._successor and self._successor.stdin:
            for pid in self._live if has_survivors else ():  # the successor finds these first
                open(os.path.join(self.folder, f"survivor.{pid}"), "w").close()
            with suppress(OSError), self._successor.stdin as pipe:
                pipe.write(b"" if has_survivors else b"done\n")

    # One look at the processes

    def _look(self) -> float:
        """Take in new evidence, and deal with each frozen process. Return the search's seconds."""
        started = time.monotonic()
        self._read_events()
        frozen = {pid: freeze.frozen_thread(pid) for pid in self._live}
        seconds = time.monotonic() - started
        for pid, thread_and_signal in frozen.items():
            if thread_and_signal:
                self._take_crash(pid, *thread_and_signal)
        for log in self._logs.values():
            log.read()
        if started >= self._next_scan:
            self._next_scan = started + _SCAN_SECONDS
            self._scan()
        return seconds

    def _scan(self) -> None:
        """Find the forks that C code has made, which send no event. Forget what has ended."""
        running = set(self._running_pids())
        self._read_events()  # a Python's last event comes before its end
        descriptors = {_USUAL_DESCRIPTOR, *[each.descriptor for each in self._live.values()]}
        for pid in set(psutil.pids()) - self._live.keys():
            has_stacks_file = any(self._has_stacks_file(pid, each) for each in descriptors)
            if has_stacks_file and freeze.is_armed(pid):
                with suppress(psutil.Error):
                    self._add_fork(pid, psutil.Process(pid).ppid())
        running.update(self._running_pids())
        self._live = {pid: python for pid, python in self._live.items() if pid in running}
        self._released = {pid: when for pid, when in self._released.items() if pid in running}
        for python in self._logs.keys() - set(self._live.values()):
            self._finish_log(python)

    def _has_stacks_file(self, pid: int, descriptor: int | None) -> bool:
        with suppress(OSError):
            return os.readlink(f"/proc/{pid}/fd/{descriptor}") == self._stacks_path
        return False

    def _running_pids(self) -> list[int]:
        running = []
        for pid in filter(freeze.is_armed, self._live):
            with suppress(psutil.Error):
                if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    running.append(pid)
        return running

    # The loader's logs

    def _add_python(self, python: Python) -> None:
        earlier = self._live.get(python.pid)
        if earlier and earlier.pid == python.pid and not earlier.crashes:
            # It has called exec, and the new Python's loader appends to the same log.
            self.pythons.remove(earlier)
            self._logs.pop(earlier, None)
        super()._add_python(python)
        self._logs[python] = LoaderLog(self._log_path(python), python.folder)

    def _log_path(self, python: Python) -> str:
        return os.path.join(self.folder, f"loads.{python.pid}")

    def _finish_log(self, python: Python) -> None:
        log = self._logs.pop(python)
        log.read()
        python.loads = log.loads
        if python not in self._live.values():
            with suppress(OSError):
                os.remove(self._log_path(python))
        is_quiet = not (python.crashes or python.importing)
        if is_quiet and len(self.pythons) > _MAX_QUIET_PYTHONS:
            python.loads = [load for load in python.loads if load.is_direct and not load.is_open]

    # Crashes

    def _take_crash(self, pid: int, thread: int, number: int) -> None:
        """Record a frozen process, and let it die. The program may have a handler for SIGABRT."""
        with suppress(ProcessLookupError, PermissionError):
            if pid in self._released:
                if time.monotonic() > self._released[pid] + _DEATH_SECONDS:
                    os.kill(pid, signal.SIGKILL)  # every thread has blocked the release
                return
            is_handled = number == signal.SIGABRT and freeze.catches(pid, freeze.ABORT_ALIAS)
            if self._records_crashes and len(self.crashes) < MAX_CRASHES:
                stack = self._read_stacks(pid, thread, is_frozen=True)[thread]
                if not is_handled or "abort" in [frame.symbol for frame in stack.native]:
                    self._record(Crash(pid, process.describe((number, None)), number, stack))
            if is_handled:  # after a real `abort`, the process still dies
                os.kill(thread, freeze.ABORT_ALIAS)
            else:
                self._released[pid] = time.monotonic()
                freeze.release(pid, number)

    def _record(self, crash: Crash) -> None:
        python = self._live[crash.pid]
        if log := self._logs.get(python):
            log.read()
            crash.running_load = log.running_load(crash.pid)
            crash.is_exiting = crash.pid in log.exiting
        python.crashes.append(crash)

    def _read_stacks(self, pid: int, thread: int, is_frozen: bool) -> dict[int, Stack]:
        """Read the stacks of all threads, or else the Python frames of one."""
        try:
            return {thread: Stack()} | stacks.read(pid, thread if is_frozen else None)
        except ProbeUnavailableError as error:
            self.gap = str(error) if freeze.is_armed(pid) else "the process has ended too soon"
        # The program may have closed the descriptor, and opened a file of its own under its number.
        is_ours = self._has_stacks_file(pid, self._live[pid].descriptor)
        if not (is_ours and freeze.catches(pid, freeze.DUMP_SIGNAL)):
            return {thread: Stack()}
        os.truncate(self._stacks_path, 0)
        with suppress(ProcessLookupError):
            os.kill(thread, freeze.DUMP_SIGNAL)  # given a thread's id, Linux prefers that thread
        time.sleep(_DUMP_SECONDS)
        return {thread: parse_faulthandler(files.contents(self._stacks_path))}


class _GroupSignals:
    """Tells a signal for the whole process group, which the command has had too, from one for us.

    Nothing in a signal shows that. So an idle shell in the group waits to die of the same signal.
    """

    def __enter__(self) -> _GroupSignals:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", "ulimit -c 0; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, ()),
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._shell.communicate()

    def has_had(self, number: int) -> bool:
        """Say whether the whole group has just had a signal."""
        while self._shell.poll() is None:
            try:
                self._shell.wait(_GROUP_SECONDS)
            except subprocess.TimeoutExpired:
                # On a busy machine, a shell that the signal has woken may still await its turn.
                if psutil.Process(self._shell.pid).status() not in _NOT_IDLE:
                    return False
        has_died_of_it = self._shell.returncode == -number
        self.__exit__()
        self.__enter__()
        return has_died_of_it


def watch_survivors(folder: str) -> None:
    """After `explain` has ended, release what freezes and bound the logs, while a Python runs."""
    watch = LinuxWatch(folder, records_crashes=False)
    for name in files.listing(folder):
        kind, _, pid = name.partition(".")
        if kind in ("survivor", "loads"):
            watch._add_fork(int(pid), int(pid))
    watch._look()
    while watch._running_pids():
        time.sleep(_SCAN_SECONDS)
        watch._look()
    watch.close()
