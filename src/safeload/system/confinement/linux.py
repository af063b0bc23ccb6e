"""A seccomp filter (seccomp(2)). The package's docstring has the contract.

A filter binds the thread that installs it, and every thread that this thread starts later.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import ctypes
import errno
import os
import struct
import sys

assert sys.platform != "win32"

import fcntl

from ..native.linux import libc
from . import linux_calls as calls

_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2
_ALLOW, _TRAP, _FAIL_WITH = 0x7FFF0000, 0x30000, 0x50000  # SECCOMP_RET_ALLOW, _TRAP and _ERRNO

# Classic BPF. An instruction is a code, how many to skip if true, how many if false, and a value.
Instruction = tuple[int, int, int, int]
_LOAD, _RETURN, _IF_EQUAL, _IF_ANY_BIT = 0x20, 0x06, 0x15, 0x45
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in `struct seccomp_data`

release_thread = None


def confine_thread() -> bool:
    """Make the listed calls fail with EPERM. Return True if the filter is in force."""
    if not _install(_FAIL_WITH | errno.EPERM, may_exec=False):
        return False
    # Try the filter. It lets everything through in a 32-bit process on a 64-bit kernel.
    try:
        fcntl.flock(0, fcntl.LOCK_UN)
    except PermissionError:
        return True
    return False


def watch_thread(may_exec: bool = False) -> None:
    """Make the listed calls raise SIGSYS, which ends the process."""
    if not _install(_TRAP, may_exec):
        raise OSError("the kernel refused a seccomp filter")


def _install(action: int, may_exec: bool) -> bool:
    architecture = calls.ARCHITECTURES.get(os.uname().machine)
    if architecture is None:
        return False
    # The handler gets the signal's number, and so exits with that status and with no core dump.
    libc().signal(_signal.SIGSYS, libc()._exit)
    instructions = _program(*architecture, action, may_exec)
    code = ctypes.create_string_buffer(b"".join([struct.pack("HBBI", *i) for i in instructions]))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))  # struct sock_fprog
    word = ctypes.c_ulong
    if libc().prctl(_PR_SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0)):
        return False
    return not libc().prctl(_PR_SET_SECCOMP, word(_SECCOMP_MODE_FILTER), program, word(0), word(0))


def _program(column: int, architecture: int, action: int, may_exec: bool) -> list[Instruction]:
    """Build a filter that gives `action` for the listed calls, and allows all others.

    The filter compares the call's number with each listed number in turn. After each comparison
    comes the rule for that call, which is skipped unless the numbers are equal. Every path through
    a rule ends in a return.
    """
    stop, allow = _return(action), _return(_ALLOW)

    rules = [(calls.ALWAYS["execve"], [allow])] if may_exec else []
    rules += [(numbers, [stop]) for numbers in calls.ALWAYS.values()]
    for numbers, position in calls.OPENS.values():
        writes = (_IF_ANY_BIT, 0, 1, calls.WRITING_FLAGS)
        rules.append((numbers, [_load_argument(position), writes, stop, allow]))
    for numbers in calls.SIGNALS.values():
        is_own_process = (_IF_EQUAL, 0, 1, os.getpid())
        rules.append((numbers, [_load_argument(0), is_own_process, allow, stop]))

    locking = [_load_argument(1)]
    for command in calls.LOCKING_COMMANDS:
        locking += [(_IF_EQUAL, 0, 1, command), stop]
    rules.append((calls.FCNTL, [*locking, allow]))

    starts_thread = (_IF_ANY_BIT, 0, 1, calls.CLONE_THREAD)
    rules.append((calls.CLONE, [_load_argument(0), starts_thread, allow, stop]))
    rules.append((calls.CLONE3, [_return(_FAIL_WITH | errno.ENOSYS)]))  # libc then uses `clone`

    # A library's own handler for SIGSYS would turn a stop into a silent failure. Installing one
    # seems to succeed, and does nothing.
    is_for_sigsys, only_reads = (_IF_EQUAL, 0, 3, _signal.SIGSYS), (_IF_EQUAL, 1, 0, 0)
    ignore = [_load_argument(0), is_for_sigsys, _load_argument(1), only_reads, _return(_FAIL_WITH)]
    rules.append((calls.SIGACTION, [*ignore, allow]))

    program = [_load(_ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), allow, _load(_NUMBER)]
    for numbers, rule in rules:
        number = numbers[column]
        if number is not None:
            program += [(_IF_EQUAL, 0, len(rule), number), *rule]
    return [*program, allow]


def _return(action: int) -> Instruction:
    return _RETURN, 0, 0, action


def _load(offset: int) -> Instruction:
    return _LOAD, 0, 0, offset


def _load_argument(position: int) -> Instruction:
    """Load the low 32 bits of an argument. Both architectures are little-endian."""
    return _load(_ARGUMENTS + 8 * position)
