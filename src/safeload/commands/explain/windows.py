"""Watches a program on Windows, where faulthandler gives Python frames and nothing shows loads."""

from __future__ import annotations

import marshal
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress

assert sys.platform == "win32"

import psutil

from ...base import files
from ...system import EXPLAIN_VARIABLE, process
from ...tracing.stacks import read_dump
from .evidence import Crash
from .watch import Watch

_PAUSE = 0.1
_DUMP_SECONDS = 0.5  # for faulthandler, which dumps the stacks of a hang at the deadline
_NORMAL_EXIT = "The process has reached a normal exit"  # see `_safeload_explain`
_GAP = "Windows has no ptrace"


class WindowsWatch(Watch):
    """Reads the files that each Python leaves in a folder.

    faulthandler also reports exceptions that the program then handles, as a JVM does. So a report
    counts as a crash only if its process has ended, and not by a normal exit.
    """

    def __init__(
        self,
        words: Sequence[str],
        variables: dict[str, str],
        timeout: float | None,
        is_hidden: bool,
    ) -> None:
        super().__init__()
        self.lacks_loads = True
        self._deadline = time.monotonic() + (timeout or math.inf)
        self._folder = tempfile.mkdtemp(prefix="safeload-explain-")
        self._running: dict[int, psutil.Process | None] = {}  # psutil notices an id that is reused
        settings = {EXPLAIN_VARIABLE: f"{self._folder},{time.time() + timeout if timeout else ''}"}
        # CreateProcess alone would look beside this Python before it looks on PATH.
        words = [shutil.which(words[0]) or words[0], *words[1:]]
        stream = subprocess.DEVNULL if is_hidden else None
        try:
            self._popen = subprocess.Popen(
                words,
                stdin=stream,
                stdout=stream,
                stderr=stream,
                env=variables | settings,
                close_fds=False,
            )
        except OSError:
            os.rmdir(self._folder)
            raise
        self.command = self._popen.pid

    def wait(self) -> int | None:
        """Watch until the command ends. The console sends Ctrl-C to the command too."""
        signals = (signal.SIGINT, signal.SIGBREAK)
        handlers = [signal.signal(number, self._note_interruption) for number in signals]
        try:
            while self._popen.poll() is None and time.monotonic() < self._deadline:
                time.sleep(_PAUSE)
                self._look()
            code = self._popen.poll()
            self._look()
            if code is None:
                self._record_hangs()
                self._end_program()
            elif process.is_crash((None, code)) and not self.crashes:
                ending = process.describe((None, code))
                self.add_crash(Crash(self.command, time.time(), gap=_GAP, ending=ending))
            return code
        finally:
            for number, handler in zip(signals, handlers, strict=True):
                signal.signal(number, handler)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _note_interruption(self, *_: object) -> None:
        self.was_interrupted = True

    def _look(self) -> None:
        """Take in the new reports, and record each Python that has crashed."""
        names = [name.partition(".") for name in files.listing(self._folder)]
        for kind in ("start", "error"):
            for pid in [int(pid) for pid, _, ending in names if ending == kind]:
                self._take_report(pid, kind)
        for pid, running in list(self._running.items()):
            if not (running and running.is_running()):
                del self._running[pid]
                self._record_if_crashed(pid)

    def _take_report(self, pid: int, kind: str) -> None:
        path = os.path.join(self._folder, f"{pid}.{kind}")
        report = marshal.loads(files.contents(path))
        with suppress(OSError):
            os.remove(path)
        if kind == "error":
            self.add_uncaught_exception(pid, report)
            return
        self.add_python(pid, report)
        self._running[pid] = None
        with suppress(psutil.Error):
            self._running[pid] = psutil.Process(pid)

    def _record_if_crashed(self, pid: int) -> None:
        dump = self._dump_of(pid)
        fault, stack = read_dump(dump)
        if fault and _NORMAL_EXIT not in dump:
            ending = f"died of {fault}"
            self.add_crash(Crash(pid, time.time(), stack=stack, gap=_GAP, ending=ending))

    def _record_hangs(self) -> None:
        """Record where the main thread of each Python is."""
        time.sleep(_DUMP_SECONDS)
        for pid in self._running:
            _, stack = read_dump(self._dump_of(pid))
            self.add_crash(Crash(pid, time.time(), stack=stack, is_stuck=True, gap=_GAP))

    def _end_program(self) -> None:
        """Kill the command, and all that it has started."""
        processes = []
        for each in psutil.process_iter():  # an orphan is no descendant, but has the variable
            with suppress(psutil.Error, OSError):
                if each.environ().get(EXPLAIN_VARIABLE, "").startswith(f"{self._folder},"):
                    processes.append(each)
        for pid in (self.command, *self._running):
            with suppress(psutil.Error):
                processes += [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        for each in processes:
            with suppress(psutil.Error):
                each.kill()
        self._popen.wait()

    def _dump_of(self, pid: int) -> str:
        return files.contents(os.path.join(self._folder, f"stacks.{pid}")).decode(errors="replace")
