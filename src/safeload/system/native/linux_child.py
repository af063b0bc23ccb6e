"""How a Linux process becomes a child, waits and ends. The package's docstring has the contract."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform != "win32"

import fcntl
import resource

from .linux import libc

REQUESTS, REPLIES, LIFELINE = 3, 4, 5  # the descriptors that a child starts with
# A flag on the child's stdin, which shows whether a library has opened /dev/null in its place.
STDIN_MARK = os.O_APPEND
SIGKILL = 9  # importing `signal` would import `enum`
_IONBF, _POLLIN = 2, 1
_EXIT_SECONDS = 5
_UNSHARED_FILES = ("pipe:", "anon_inode:", "/memfd:", "/dev/null", "/dev/random", "/dev/urandom")

_pointer, _size = ctypes.c_void_p, ctypes.c_size_t
_poll = ctypes.CDLL(None).poll


def become_child(arguments: list[str]) -> tuple[int, int]:
    """Prepare this process to be a child, and return the descriptors for requests and replies."""
    _die_with_host()
    _close_inherited_descriptors()
    _disable_core_files()
    # Unbuffered, so that what a library prints just before a crash reaches the host.
    libc().setvbuf(_pointer.in_dll(libc(), "stdout"), None, _IONBF, 0)
    return REQUESTS, REPLIES


def _die_with_host() -> None:
    """Have the kernel kill this process group when the host's end of the lifeline closes.

    That works even inside a constructor that hangs.
    PR_SET_PDEATHSIG would fire too early, when the thread that spawned the child ends.
    """
    fcntl.fcntl(LIFELINE, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(LIFELINE, fcntl.F_SETSIG, SIGKILL)
    fcntl.fcntl(LIFELINE, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(LIFELINE, 1)
    except BlockingIOError:
        return
    leave()  # end of file: the host died before the lifeline was armed


def _close_inherited_descriptors() -> None:
    """Close the sockets and locks that the host left inheritable."""
    for descriptor in _descriptors():
        try:
            if descriptor > LIFELINE and os.get_inheritable(descriptor):
                os.close(descriptor)
        except OSError:
            continue  # the descriptor that listed the others is closed already
    for descriptor in (REQUESTS, REPLIES, LIFELINE):
        os.set_inheritable(descriptor, False)


def _disable_core_files() -> None:
    # The kernel ignores a limit of 0 when it pipes cores to a program, and honours 1 instead.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_CORE)
    soft_limit = 1 if hard_limit and _cores_are_piped() else 0
    resource.setrlimit(resource.RLIMIT_CORE, (soft_limit, hard_limit))


def _cores_are_piped() -> bool:
    try:
        with open("/proc/sys/kernel/core_pattern", "rb") as pattern:
            return pattern.read(1) == b"|"
    except OSError:
        return False


def _descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/fd")]


def descriptor_count() -> int:
    """Count this process's descriptors, except those that no other process could want."""
    count = 0
    for descriptor in _descriptors():
        try:
            if descriptor > LIFELINE:
                count += not os.readlink(f"/proc/self/fd/{descriptor}").startswith(_UNSHARED_FILES)
        except OSError:
            continue  # the descriptor that listed the others is closed already
    return count


def set_dll_directories(folders: list[str]) -> None:
    """Do nothing, since ld.so's folders are fixed when the process starts."""


def await_request(descriptor: int, seconds: float) -> bool:
    """Wait until the host has sent something or is gone. Return False if the time ran out."""
    entry = (ctypes.c_int * 2)(descriptor, 0)  # struct pollfd
    ctypes.c_short.from_buffer(entry, 4).value = _POLLIN
    return bool(_poll(entry, ctypes.c_ulong(1), int(seconds * 1000)))


def write_at_exit(descriptor: int, data: bytes) -> None:
    """Leave bytes in a stdio buffer, which libc flushes as the very last step of `exit`."""
    libc().fdopen.restype = _pointer
    stream = libc().fdopen(descriptor, b"w")
    if stream:
        libc().fwrite(data, _size(1), _size(len(data)), _pointer(stream))


def limit_exit() -> None:
    """Have SIGALRM end this process in a few seconds."""
    libc().alarm(_EXIT_SECONDS)


def leave() -> None:
    """End this process without running destructors."""
    os._exit(0)
