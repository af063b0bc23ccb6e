"""A seccomp(2) filter for the system calls through which a process affects anything outside itself.

A filter is permanent. It binds the thread that installs it, and every thread that this thread
starts later.

`write` is not filtered: a child starts with no descriptor but its own pipes, and the filter keeps
it from opening another for writing.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import ctypes
import errno
import os
import struct
import sys
from itertools import starmap

assert sys.platform != "win32"

import fcntl

from ...base import c_calls
from ...base.c_calls import Call, call
from . import landlock
from .native import libc

# A call's number on x86-64 and on AArch64. AArch64 lacks the older calls.
Numbers = tuple[int, int | None]

# By `uname -m`: the column in `Numbers`, and AUDIT_ARCH from <linux/audit.h>.
ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

# The calls that make, remove and rename files. Landlock can limit these to one folder.
FILE_CHANGES: dict[str, Numbers] = {
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "unlink": (87, None),
    "unlinkat": (263, 35),
}

# The calls that start another program. Its process inherits the filter, but the host would not see
# that process stopped.
PROCESS_STARTS: dict[str, Numbers] = {
    "fork": (57, None),
    "vfork": (58, None),
    "execve": (59, 221),
    "execveat": (322, 281),
}

# These calls are stopped whatever their arguments.
ALWAYS: dict[str, Numbers] = {
    "truncate": (76, 45),
    "mount": (165, 40),
    "umount2": (166, 39),
    "io_uring_setup": (425, 425),  # a ring's operations bypass the filter
    # Changing a file's attributes
    "chmod": (90, None),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchmodat2": (452, 452),
    "chown": (92, None),
    "fchown": (93, 55),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utime": (132, None),
    "utimes": (235, None),
    "futimesat": (261, None),
    "utimensat": (280, 88),
    "setxattr": (188, 5),
    "lsetxattr": (189, 6),
    "fsetxattr": (190, 7),
    "removexattr": (197, 14),
    "lremovexattr": (198, 15),
    "fremovexattr": (199, 16),
    "setxattrat": (463, 463),
    "removexattrat": (466, 466),
    "file_setattr": (469, 469),
    # Sockets and locks
    "bind": (49, 200),
    "listen": (50, 201),
    "connect": (42, 203),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "flock": (73, 32),
    # System V IPC, and message queues
    "shmget": (29, 194),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "semget": (64, 190),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "semctl": (66, 191),
    "msgget": (68, 186),
    "msgsnd": (69, 189),
    "msgrcv": (70, 188),
    "msgctl": (71, 187),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    # Other processes
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "pidfd_send_signal": (424, 424),
}

# These are stopped if they open a file for writing. Each has the position of its flags argument.
OPENS: dict[str, tuple[Numbers, int]] = {
    "open": ((2, None), 1),
    "openat": ((257, 56), 2),
    "open_by_handle_at": ((304, 265), 2),
}
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
CREAT: Numbers = (85, None)
OPENAT2: Numbers = (437, 437)  # its flags are in memory, which a filter cannot read

# These are stopped unless their first argument is this process, which `abort` must be able to
# signal.
SIGNALS: dict[str, Numbers] = {
    "kill": (62, 129),
    "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
}

SIGACTION: Numbers = (13, 134)

FCNTL: Numbers = (72, 25)
LOCKING_COMMANDS = (6, 7, 37, 38, 1024)  # F_SETLK, F_SETLKW, their F_OFD_ forms, and F_SETLEASE

# Both start a thread or a process. Only `clone` has its flags where a filter can read them.
CLONE = (56, 220)
CLONE3: Numbers = (435, 435)
CLONE_THREAD = 0x10000

_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2
_ALLOW, _TRAP, _FAIL_WITH = 0x7FFF0000, 0x30000, 0x50000  # SECCOMP_RET_ALLOW, _TRAP and _ERRNO

# Classic BPF. An instruction is a code, how many to skip if true, how many if false, and a value.
Instruction = tuple[int, int, int, int]
Rule = tuple[Numbers, list[Instruction]]  # a call, and the instructions that decide about it
_LOAD, _RETURN, _IF_EQUAL, _IF_ANY_BIT = 0x20, 0x06, 0x15, 0x45
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in `struct seccomp_data`

_OWN_PID = 0xFFFFFFFF  # stands for the process's id until the filter is installed
_INSTRUCTION = struct.Struct("HBBI")
_VALUE_OFFSET = 4  # within an instruction

release_thread: None = None  # a filter cannot be removed


class _Program(ctypes.Structure):
    """`struct sock_fprog`."""

    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_void_p))


def confine_thread(scratch_folder: str | None = None) -> bool:
    """Make the listed calls fail. Return True if the filter is in force.

    With Landlock, the thread may still write to /dev/null, and use `openat2` for reading.
    With a `scratch_folder` too, it may change that folder, and start processes.
    """
    if os.uname().machine not in ARCHITECTURES:
        return False
    exceptions: list[Rule] = [(OPENAT2, [_return(_FAIL_WITH | errno.ENOSYS)])]  # callers fall back
    if landlock.restrict_thread(scratch_folder):
        exceptions = _opens_left_to_landlock()
        if scratch_folder:
            exceptions += _allowing([*FILE_CHANGES.values(), *PROCESS_STARTS.values(), CLONE])
    c_calls.run(_installing_calls(_FAIL_WITH | errno.EPERM, exceptions, [os.getpid()]))
    # Test the filter. It lets everything through in a 32-bit process on a 64-bit kernel.
    try:
        fcntl.flock(0, fcntl.LOCK_UN)
    except PermissionError:
        return True
    return False


def watch_thread(may_exec: bool = False) -> None:
    """Make the listed calls raise SIGSYS, which ends the process."""
    # `_exit` as the handler gets the signal's number as its status, and leaves no core dump.
    libc.signal(_signal.SIGSYS, libc._exit)
    _install(_TRAP, _allowing([PROCESS_STARTS["execve"]] if may_exec else []))


def watching_calls(own_pid: list[int]) -> list[Call]:
    """Return the calls that do what `watch_thread` does, for a fork that will fill in `own_pid`."""
    return [call(libc.signal, _signal.SIGSYS, libc._exit), *_installing_calls(_TRAP, [], own_pid)]


def trap_calls(calls: list[Numbers]) -> None:
    """Make only some calls raise SIGSYS. The caller has installed its own handler."""
    _install(_ALLOW, [(numbers, [_return(_TRAP)]) for numbers in calls])


def _install(action: int, exceptions: list[Rule]) -> None:
    *preparations, installation = _installing_calls(action, exceptions, [os.getpid()])
    c_calls.run(preparations)
    if next(installation):
        raise OSError("the kernel refused a seccomp filter")


def _installing_calls(action: int, exceptions: list[Rule], own_pid: list[int]) -> list[Call]:
    """Return the calls that install the filter on their thread. The last gives 0 for success."""
    architecture = ARCHITECTURES.get(os.uname().machine)
    if architecture is None:
        raise OSError("safeload has no seccomp filter for this processor")
    instructions = _program(*architecture, action, exceptions)
    code = (ctypes.c_char * (len(instructions) * _INSTRUCTION.size))()
    code.raw = b"".join(starmap(_INSTRUCTION.pack, instructions))
    program = _Program(len(instructions), ctypes.cast(code, ctypes.c_void_p))
    word = ctypes.c_ulong
    calls: list[Call] = []
    for index, (_, _, _, value) in enumerate(instructions):
        if value == _OWN_PID:
            offset = index * _INSTRUCTION.size + _VALUE_OFFSET
            calls.append(map(struct.pack_into, ["I"], [code], [offset], own_pid))
    mode, address = word(_SECCOMP_MODE_FILTER), ctypes.byref(program)
    return [
        *calls,
        call(libc.prctl, landlock.PR_SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0)),
        call(libc.prctl, _PR_SET_SECCOMP, mode, address, word(0), word(0)),
    ]


def _allowing(calls: list[Numbers]) -> list[Rule]:
    return [(numbers, [_return(_ALLOW)]) for numbers in calls]


def _opens_left_to_landlock() -> list[Rule]:
    """Allow every open but one that empties a file without writing. Early Landlock misses that."""
    rules = _allowing([CREAT, OPENAT2])
    for numbers, position in OPENS.values():
        writes, empties = (
            (_IF_ANY_BIT, 2, 0, os.O_WRONLY | os.O_RDWR),
            (_IF_ANY_BIT, 0, 1, os.O_TRUNC),
        )
        deny, allow = _return(_FAIL_WITH | errno.EPERM), _return(_ALLOW)
        rules.append((numbers, [_load_argument(position), writes, empties, deny, allow]))
    return rules


def _program(
    column: int, architecture: int, action: int, exceptions: list[Rule]
) -> list[Instruction]:
    """Build a BPF program that returns `action` for the listed calls, and allows all others.

    The kernel runs the program at every system call. BPF has one register, which `_LOAD` fills from
    the call's `seccomp_data`. A test such as `(_IF_EQUAL, 0, 1, x)` compares the register with x,
    and skips no instruction if they are equal and one if they are not.

    The program first allows any call that is made for another architecture, whose numbers mean
    other calls. Then it compares the call's number with each listed number in turn. After each
    comparison comes the rule for that call, which is skipped unless the numbers are equal. Every
    path through a rule ends in a return, so a rule may overwrite the register, and the first rule
    for a call wins. So the `exceptions` come first.
    """
    stop, allow = _return(action), _return(_ALLOW)

    stopped = [*ALWAYS.values(), *FILE_CHANGES.values(), *PROCESS_STARTS.values(), CREAT, OPENAT2]
    rules = exceptions + [(numbers, [stop]) for numbers in stopped]
    for numbers, position in OPENS.values():
        writes = (_IF_ANY_BIT, 0, 1, WRITING_FLAGS)
        rules.append((numbers, [_load_argument(position), writes, stop, allow]))
    for numbers in SIGNALS.values():
        is_own_process = (_IF_EQUAL, 0, 1, _OWN_PID)
        rules.append((numbers, [_load_argument(0), is_own_process, allow, stop]))

    locking = [_load_argument(1)]
    for command in LOCKING_COMMANDS:
        locking += [(_IF_EQUAL, 0, 1, command), stop]
    rules.append((FCNTL, [*locking, allow]))

    starts_thread = (_IF_ANY_BIT, 0, 1, CLONE_THREAD)
    rules.append((CLONE, [_load_argument(0), starts_thread, allow, stop]))
    rules.append((CLONE3, [_return(_FAIL_WITH | errno.ENOSYS)]))  # libc then uses `clone`

    # If a library installed its own SIGSYS handler, a stopped call would fail silently. So
    # `sigaction(SIGSYS, new, ...)` "fails" with errno 0: it reports success and does nothing.
    is_for_sigsys, only_reads = (_IF_EQUAL, 0, 3, _signal.SIGSYS), (_IF_EQUAL, 1, 0, 0)
    ignore = [_load_argument(0), is_for_sigsys, _load_argument(1), only_reads, _return(_FAIL_WITH)]
    rules.append((SIGACTION, [*ignore, allow]))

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
