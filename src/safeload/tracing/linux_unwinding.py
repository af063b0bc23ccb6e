"""Reads the stacks of a process that the tracer holds. pystack does the work, in a fork.

pystack is native code, and may take seconds. It must neither end the tracer, nor keep the tracer
from its other processes. But only the tracer may read a held process's registers and memory, and
the tracer cannot let go: a process that has been sent SIGKILL would be gone at once.

So the tracer reads the registers, and opens the memory, before it forks. In the fork, a seccomp
filter traps the two system calls with which pystack would ask for those, and `_Answers` replies.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import pickle
import signal
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

assert sys.platform != "win32"

from ..base.text import one_line
from ..system.linux import child, confinement, ptrace
from ..system.linux.native import libc, view
from .stacks import NativeFrame, PythonFrame, Stack

_MAX_FRAMES = 300  # from each end of a stack, which may have overflowed
_MAX_SECONDS = 60  # pystack reads the symbols of every library
_MAX_RESULT = 64 << 20  # only the part that is used takes memory

_PROCESS_VM_READV = (310, 270)
# In a signal handler's `ucontext_t`: the index of the word with each of a system call's first five
# arguments, and then with its result.
_CONTEXT_WORDS = {"x86_64": (13, 14, 17, 7, 5, 18), "aarch64": (23, 24, 25, 26, 27, 23)}
_SYSCALL_NUMBER = 24  # its offset in `siginfo_t`
_FLAGS_IN_ACTION, _SA_SIGINFO = 17, 4
_Words = ctypes.c_size_t * 32
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t)

Result = tuple[tuple[Stack, ...], str | None]  # and why the native frames are missing


class StackReader:
    """A fork that reads one process. Once it has ended, `result` has the stacks.

    `threads` are those that are held. `faults` has the address at which a thread has last had a
    signal. A stack starts there if a handler of that signal is still running.
    """

    def __init__(
        self, pid: int, threads: Collection[int], faults: Mapping[int, int], pystack: str
    ) -> None:
        self._shared = mmap.mmap(-1, _MAX_RESULT)
        registers = {thread: ptrace.register_sets(thread) for thread in threads}
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    _leave_tracer(keep=memory.fileno())
                    answers = _Answers(registers, memory.fileno())
                    sys.path.append(pystack)
                    self._shared.write(pickle.dumps(_read_stacks(pid, faults)))
                    del answers  # whose handler had to stay alive until now
                finally:
                    os._exit(0)

    def result(self) -> Result:
        """Return what the fork has found."""
        with self._shared:
            try:
                result: Result = pickle.loads(self._shared)
            except pickle.UnpicklingError:
                return (), "pystack has crashed, or has run out of time"
        return result


def _leave_tracer(keep: int) -> None:
    """Drop the tracer's descriptors and settings, and limit this fork's time."""
    signal.set_wakeup_fd(-1)
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in set(child.open_descriptors()) - {keep, null}:
        os.dup2(null, descriptor)
    os.environ.pop("DEBUGINFOD_URLS", None)  # so that nothing is fetched
    next(child.no_core_files_call())
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_MAX_SECONDS)


class _Answers:
    """Answers this process's calls of `ptrace` and `process_vm_readv` from now on."""

    def __init__(self, registers: Mapping[int, Mapping[int, bytes]], memory: int) -> None:
        self._registers, self._memory = registers, memory
        self._handler = _Handler(self._answer)
        action = _Words()
        action[0] = ctypes.cast(self._handler, ctypes.c_void_p).value or 0
        action[_FLAGS_IN_ACTION] = _SA_SIGINFO
        libc.sigaction(signal.SIGSYS, action, None)
        with suppress(OSError):  # pystack may then still read the Python frames by itself
            confinement.trap_calls([confinement.ALWAYS["ptrace"], _PROCESS_VM_READV])

    def _answer(self, _: int, info: int, context: int) -> None:
        words = view(context, _Words)
        *argument_indexes, result_index = _CONTEXT_WORDS[os.uname().machine]
        arguments = [words[index] for index in argument_indexes]
        column, _ = confinement.ARCHITECTURES[os.uname().machine]
        is_read = view(info + _SYSCALL_NUMBER, ctypes.c_int).value == _PROCESS_VM_READV[column]
        words[result_index] = self._read(*arguments) if is_read else self._ptrace(*arguments)

    def _read(self, _pid: int, local: int, _count: int, remote: int, _remote_count: int) -> int:
        """Answer `process_vm_readv`, for one buffer on each side."""
        destination, room = view(local, ctypes.c_size_t * 2)
        source, size = view(remote, ctypes.c_size_t * 2)
        try:
            data = os.pread(self._memory, min(size, room), source)
        except (OSError, OverflowError):
            return -errno.EFAULT
        ctypes.memmove(destination, data, len(data))
        return len(data) or -errno.ESRCH

    def _ptrace(self, request: int, thread: int, address: int, destination: int, _: int) -> int:
        """Answer a request for registers. The upper half of an `int` argument means nothing."""
        request, sets = request & 0xFFFFFFFF, self._registers.get(thread & 0xFFFFFFFF, {})
        data = b""
        if request == ptrace.GET_REGISTERS:
            data = sets.get(ptrace.GENERAL_SET, b"")
        elif request == ptrace.GET_REGISTER_SET:
            destination, room = view(destination, ctypes.c_size_t * 2)
            data = sets.get(address & 0xFFFFFFFF, b"")[:room]
        if not data:
            return -errno.ESRCH
        ctypes.memmove(destination, data, len(data))
        return 0


def _read_stacks(pid: int, faults: Mapping[int, int]) -> Result:
    """Read the native and the Python frames, or else the Python frames alone."""
    gap = None
    try:
        from pystack.engine import NativeReportingMode, get_process_threads

        for mode in (NativeReportingMode.ALL, NativeReportingMode.OFF):
            try:
                threads = get_process_threads(pid, stop_process=False, native_mode=mode)
                return tuple([_stack_of(each, faults.get(each.tid)) for each in threads]), gap
            except Exception as error:
                gap = gap or f"pystack failed: {one_line(str(error), 200)}"
    except ImportError as error:
        gap = f"pystack cannot be imported: {error}"
    return (), gap


def _stack_of(thread: Any, fault: int | None) -> Stack:
    """Put each Python frame before the call of the interpreter's loop that runs it.

    One call of that loop runs an "entry" frame, and the Python functions which that frame calls.
    """
    from pystack.types import frame_type

    unplaced, frames = list(thread.frames), list[NativeFrame | PythonFrame]()

    def place_python_frames(until_entry: bool) -> None:
        while unplaced:
            frame = unplaced.pop()
            frames.append(
                PythonFrame(frame.code.filename, frame.code.location.lineno, frame.code.scope)
            )
            if until_entry and frame.is_entry:
                break

    has_met_fault = False
    for native in reversed(thread.native_frames):
        if native.address == fault and not has_met_fault:
            frames, has_met_fault = [], True  # those were the frames of the signal's handlers
        if frame_type(native, thread.python_version) == native.FrameType.EVAL:
            place_python_frames(until_entry=True)
        symbol = native.symbol.partition("@")[0].removesuffix(" (inlined)")
        frames.append(NativeFrame(native.library, None if symbol == "???" else symbol))
    place_python_frames(until_entry=False)  # the native stack may have ended early
    del frames[_MAX_FRAMES:-_MAX_FRAMES]
    return Stack(tuple(frames), thread.tid)
