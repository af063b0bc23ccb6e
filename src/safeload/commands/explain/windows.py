"""Watches a program on Windows, where faulthandler gives Python frames and nothing logs loads."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

assert sys.platform == "win32"

import psutil

from ...base import files
from .evidence import Crash
from .watch import Watch, parse_faulthandler

_PAUSE = 0.1
_DUMP_SECONDS = 0.5  # for faulthandler, which dumps the stacks of a hang at the deadline
_EXCEPTION = b"Windows fatal exception: ", b"Fatal Python error: "


class WindowsWatch(Watch):
    """faulthandler also reports exceptions that the program then handles, as a JVM does.

    So a report counts as a crash only if its process has ended, and not by a normal exit.
    """

    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        self.gap = "Windows has neither pystack nor a log of the loader"
        self._processes: dict[int, psutil.Process] = {}  # psutil notices an id that is reused

    def settings(self, timeout: float | None) -> str:
        """Return the settings for each Python."""
        return f"{self.folder},,{time.time() + timeout if timeout else ''}"

    def wait(self, command: subprocess.Popen[bytes], deadline: float) -> bool:
        """Watch until the command ends. The console sends Ctrl-C to the command too."""
        signals = (signal.SIGINT, signal.SIGBREAK)
        handlers = [signal.signal(number, signal.SIG_IGN) for number in signals]
        while command.poll() is None and time.monotonic() < deadline:
            time.sleep(_PAUSE)
            self._read_events()
            for pid in self._live.keys() - self._processes.keys():
                with suppress(psutil.Error):
                    self._processes[pid] = psutil.Process(pid)
        for number, handler in zip(signals, handlers, strict=True):
            signal.signal(number, handler)
        return command.poll() is not None

    def record_hangs(self) -> None:
        """Record where the main thread of each Python is. faulthandler prints that one last."""
        time.sleep(_DUMP_SECONDS)
        for pid in self._running_pids():
            stack = parse_faulthandler(self._dump_of(pid).rpartition(b"Thread 0x")[2])
            self._live[pid].crashes.append(Crash(pid, "hangs", None, stack, is_hung=True))

    def close(self) -> None:
        """Record the crashes, and remove the folder."""
        self._read_events()
        excused = {*self._running_pids(), *[crash.pid for crash in self.crashes]}
        for pid, python in self._live.items():
            if pid in excused or os.path.exists(os.path.join(self.folder, f"{pid}.end")):
                continue
            dump = self._dump_of(pid)
            start = max(map(dump.rfind, _EXCEPTION))
            if start >= 0:
                headline, _, frames = dump[start:].partition(b"\n")
                ending = f"died of {headline.partition(b': ')[2].strip().decode(errors='replace')}"
                python.crashes.append(Crash(pid, ending, None, parse_faulthandler(frames)))
        shutil.rmtree(self.folder, ignore_errors=True)

    def _running_pids(self) -> list[int]:
        return [pid for pid, process in self._processes.items() if process.is_running()]

    def _dump_of(self, pid: int) -> bytes:
        return files.contents(os.path.join(self.folder, f"stacks.{pid}"))
