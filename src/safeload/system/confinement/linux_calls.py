"""The system calls through which a process affects anything outside itself.

`write` is not among them: a child starts with no descriptor but its own pipes, and cannot get one.
"""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

# A call's number on x86-64 and on AArch64. AArch64 lacks the older calls.
Numbers = tuple[int, int | None]

# By `uname -m`: the position in `Numbers`, and AUDIT_ARCH from <linux/audit.h>.
ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

ALWAYS: dict[str, Numbers] = {
    # Making, removing and renaming files
    "creat": (85, None),
    "openat2": (437, 437),  # its flags are in memory, which a filter cannot read
    "truncate": (76, 45),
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
    # Other processes. The host would not notice if the filter stopped a process of the child's.
    "fork": (57, None),
    "vfork": (58, None),
    "execve": (59, 221),
    "execveat": (322, 281),
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "pidfd_send_signal": (424, 424),
}

# These open a file. Each has the position of its flags argument.
OPENS: dict[str, tuple[Numbers, int]] = {
    "open": ((2, None), 1),
    "openat": ((257, 56), 2),
    "open_by_handle_at": ((304, 265), 2),
}
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

# These signal the process in their first argument. `abort` signals the process itself.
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
CLONE: Numbers = (56, 220)
CLONE3: Numbers = (435, 435)
CLONE_THREAD = 0x10000
