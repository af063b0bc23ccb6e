"""Starts a command on Linux, under the supervisor, and passes `explain`'s signals on to it."""

from __future__ import annotations

import os
import pickle
import signal
import sys
from collections.abc import Sequence
from typing import BinaryIO

assert sys.platform != "win32"

from . import linux_supervisor as supervisor

# `explain` itself obeys job control, and may fault like any other process.
_NOT_PASSED_ON = {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_NOT_PASSED_ON |= {signal.SIGCONT, signal.SIGCHLD, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL}
_NOT_PASSED_ON |= {signal.SIGFPE, signal.SIGPIPE, signal.SIGXFSZ}  # a failed write raises two
_REQUESTS_TO_STOP = {signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP}
_GROUP_SECONDS = 0.1  # for a signal to reach the rest of a process group


def start_command(
    words: Sequence[str], variables: dict[str, str], timeout: float | None, is_hidden: bool
) -> tuple[supervisor.Spawned, BinaryIO, SignalRelay]:
    """Return the supervisor's first event, its others, and the relay. Raises OSError."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    supervisor.adopt_orphans()  # in case the supervisor is killed
    events = supervisor.start(words, variables, timeout, is_hidden).makefile("rb")
    spawned: supervisor.Spawned = pickle.load(events)
    if spawned.error:
        raise spawned.error
    return spawned, events, SignalRelay(spawned.pid)


class SignalRelay:
    """Passes on to the command each signal that was sent to `explain` alone.

    The command has already had a signal that went to the whole process group, and nothing in a
    signal shows that. So a fork waits in the group with all signals blocked. It hears of each
    signal that `explain` gets, and sends on only those that it has not been sent too.

    A signal that `explain` has inherited as ignored, as under nohup, is passed on too. The command
    has inherited the same, and may since have set a handler.
    """

    def __init__(self, command: int) -> None:
        numbers = signal.valid_signals() - _NOT_PASSED_ON
        self.was_asked_to_stop = False
        reader, self._writer = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        if os.fork() == 0:
            try:
                _relay_signals(reader, command)
            finally:
                os._exit(0)
        os.close(reader)
        os.set_blocking(self._writer, False)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        self._handlers = {int(each): signal.signal(each, self._note) for each in numbers}
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _note(self, number: int, _: object) -> None:
        if number in _REQUESTS_TO_STOP and self._handlers[number] != signal.SIG_IGN:
            self.was_asked_to_stop = True

    def close(self) -> None:
        """End the fork, and let signals act on `explain` again."""
        signal.set_wakeup_fd(-1)
        os.close(self._writer)
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _relay_signals(numbers: int, command: int) -> None:
    """In the fork, read the number of each signal that `explain` gets, until `explain` ends."""
    os.dup2(numbers, 0)
    os.closerange(1, os.sysconf("SC_OPEN_MAX"))
    while data := os.read(0, 1):
        if not signal.sigtimedwait(data, _GROUP_SECONDS):
            os.kill(command, data[0])
