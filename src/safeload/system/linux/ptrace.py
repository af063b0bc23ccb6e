"""The calls of ptrace(2), and what differs between x86-64 and AArch64.

A request about a thread that has just been killed fails, and `waitpid` then reports that thread
again. So the requests that only steer a thread ignore their errors.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys
from collections.abc import Sequence

assert sys.platform != "win32"

from ...base.record import Record

_POKE_USER, _CONTINUE, _STEP, _DETACH, GET_REGISTERS = 6, 7, 9, 17, 12
_EVENT_MESSAGE, _SIGNAL_INFO, GET_REGISTER_SET, _SET_REGISTER_SET = 0x4201, 0x4202, 0x4204, 0x4205
_SEIZE, _INTERRUPT, _LISTEN = 0x4206, 0x4207, 0x4208

# The events, as the third byte of a wait status has them
FORK, CLONE, EXEC, EXIT = 1, 3, 4, 6
ALL_CHILDREN = 0x40000000  # __WALL, with which `waitpid` reports threads too
# `vfork` is not followed. So what `subprocess` starts is never traced, and may be a setuid program.
_OPTIONS = sum(1 << event for event in (FORK, CLONE, EXEC, EXIT))

GENERAL_SET = 1  # NT_PRSTATUS
_OTHER_SETS = (2, 0x406)  # floating point, and AArch64's mask for signed return addresses
_BREAKPOINT_SET = 0x402  # on AArch64
_ARM_BREAKPOINT_ON = 0xF << 5 | 2 << 1 | 1  # for all four bytes of an instruction, in user mode
_DEBUG_REGISTERS = 848  # their offset in x86-64's `struct user`
_TRACE_TRAP, _BREAKPOINT_TRAP = 2, 4  # SIGTRAP's TRAP_TRACE and TRAP_HWBKPT

_IS_X86 = os.uname().machine == "x86_64"
# The number of general registers, and then the index of each field of `Registers`.
_LAYOUTS = {"x86_64": (27, 16, 19, 14, 13, 10), "aarch64": (34, 32, 31, 0, 1, 0)}
_LINK_REGISTER = 30
_WORD = struct.Struct("Q")

_ptrace = ctypes.CDLL(None, use_errno=True).ptrace
_ptrace.restype = ctypes.c_long
_ptrace.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p

# x86-64 skips a breakpoint once when a thread goes on from it. AArch64 would stop there again.
MUST_STEP_OVER_BREAKPOINTS = not _IS_X86


def seize(thread: int) -> None:
    """Start to trace a thread, and all that it starts. It goes on running. Raises OSError."""
    if _ptrace(_SEIZE, thread, None, _OPTIONS):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def interrupt(thread: int) -> None:
    """Have a thread stop before it runs any more of its own code."""
    _ptrace(_INTERRUPT, thread, None, None)


def resume(thread: int, signal: int = 0) -> None:
    """Let a stopped thread go on, and deliver a signal to it."""
    _ptrace(_CONTINUE, thread, None, signal)


def step(thread: int) -> None:
    """Let a stopped thread run one instruction."""
    _ptrace(_STEP, thread, None, None)


def listen(thread: int) -> None:
    """Leave a thread that job control has stopped to wait for SIGCONT."""
    _ptrace(_LISTEN, thread, None, None)


def detach(thread: int, signal: int = 0) -> None:
    """Stop tracing a stopped thread, and deliver a signal to it."""
    _ptrace(_DETACH, thread, None, signal)


def event_message(thread: int) -> int:
    """Return the id of the thread or process that has been started, or the status of an exit."""
    value = ctypes.c_ulong()
    _ptrace(_EVENT_MESSAGE, thread, None, ctypes.byref(value))
    return value.value


class SignalInfo(Record):
    """The fields of `siginfo_t`. Which of the last three have a meaning depends on the signal."""

    code: int  # not above 0 if a process has sent the signal
    pid: int  # of the sender, or of the child that SIGCHLD is about
    status: int  # of that child
    address: int  # of a fault

    @property
    def is_tracers_trap(self) -> bool:
        """For SIGTRAP, whether a breakpoint or a single step has caused it."""
        return self.code in (_TRACE_TRAP, _BREAKPOINT_TRAP)


def signal_info(thread: int) -> SignalInfo:
    """Describe the signal at which a thread has stopped."""
    buffer = ctypes.create_string_buffer(128)
    _ptrace(_SIGNAL_INFO, thread, None, buffer)
    code, pid, status = struct.unpack_from("8xi4xi4xi", buffer)
    return SignalInfo(code, pid, status, *_WORD.unpack_from(buffer, 16))


# Registers


class Registers(Record):
    """The registers that show a call."""

    pc: int
    sp: int
    first_argument: int
    second_argument: int
    result: int
    link: int | None  # on AArch64, where a function that is just being entered will return to

    def return_point(self, thread: int) -> tuple[int, int]:
        """At a function's first instruction, return `pc` and `sp` as they will be after it."""
        if self.link is not None:
            return self.link, self.sp
        return read_word(thread, self.sp), self.sp + _WORD.size


def registers(thread: int) -> Registers | None:
    """Read a stopped thread's registers. None if it is gone, or runs another processor's code."""
    count, *indexes = _LAYOUTS.get(os.uname().machine, (-1,))
    data = _register_set(thread, GENERAL_SET)
    if len(data) != count * _WORD.size:
        return None
    words = memoryview(data).cast("Q")
    pc, sp, first, second, result = [words[index] for index in indexes]
    return Registers(pc, sp, first, second, result, None if _IS_X86 else words[_LINK_REGISTER])


def register_sets(thread: int) -> dict[int, bytes]:
    """Read all the registers that an unwinder asks for, by the number of each set."""
    return {number: _register_set(thread, number) for number in (GENERAL_SET, *_OTHER_SETS)}


def _register_set(thread: int, number: int) -> bytes:
    buffer = ctypes.create_string_buffer(1024)
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(buffer))
    return b"" if _ptrace(GET_REGISTER_SET, thread, number, vector) else buffer.raw[: vector[1]]


def set_breakpoints(thread: int, addresses: Sequence[int]) -> bool:
    """Give a stopped thread up to four breakpoints, of which 0 is none. Return whether that worked.

    They are the processor's own. So they change no memory, no other thread runs past one, and a
    fork does not inherit them. They do stay after `detach`, and would then kill the process.
    """
    if _IS_X86:
        enabled = sum(1 << 2 * slot for slot, address in enumerate(addresses) if address)
        values = {slot: address for slot, address in enumerate(addresses) if address} | {7: enabled}
        results = [
            _ptrace(_POKE_USER, thread, _DEBUG_REGISTERS + _WORD.size * register, value)
            for register, value in values.items()
        ]
        return not any(results)
    slots = [struct.pack("QI4x", each, _ARM_BREAKPOINT_ON if each else 0) for each in addresses]
    buffer = ctypes.create_string_buffer(bytes(8) + b"".join(slots))
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), len(buffer) - 1)
    return not _ptrace(_SET_REGISTER_SET, thread, _BREAKPOINT_SET, vector)


# Memory


def read_memory(thread: int, address: int, size: int) -> bytes:
    """Read a traced thread's memory, as far as it is mapped."""
    try:
        with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, address)
    except (OSError, OverflowError):
        return b""


def read_word(thread: int, address: int) -> int:
    """Read a pointer, or return 0."""
    return int.from_bytes(read_memory(thread, address, _WORD.size), sys.byteorder)


def read_text(thread: int, address: int) -> str:
    """Read a C string, up to the length of the longest path."""
    return os.fsdecode(read_memory(thread, address, 4096).partition(b"\0")[0])
