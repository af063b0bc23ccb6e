"""How a Linux process becomes a child, waits and ends. The package's docstring has the contract."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform != "win32"

import fcntl
import resource

from .linux import environ, libc, parse_variables

Limits = tuple[int | None, tuple[tuple[int, int], ...]]

# A flag on the child's stdin, which shows whether a library has opened /dev/null in its place.
STDIN_MARK = os.O_APPEND
SIGKILL = 9  # importing `signal` would import `enum`
_IONBF, _POLLIN = 2, 1
_UNSHARED_FILES = ("pipe:", "anon_inode:", "/memfd:", "/dev/null", "/dev/random", "/dev/urandom")

# A child keeps its own limit on core files.
_FOLLOWED_LIMITS = sorted(
    {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
    - {resource.RLIMIT_CORE}
)
_M_ARENA_MAX = -8

_pointer = ctypes.c_void_p
_poll = ctypes.CDLL(None).poll


def become_child(arguments: list[str]) -> tuple[int, int]:
    """Prepare this process to be a child, and return the descriptors for requests and replies."""
    requests, replies, lifeline = channel = list(map(int, arguments))
    _die_with_host(lifeline)
    for descriptor in channel:
        os.set_inheritable(descriptor, False)
    _close_inherited_descriptors()
    resource.setrlimit(resource.RLIMIT_CORE, limit_without_core_files())
    # Unbuffered, so that what a library prints just before a crash reaches the host.
    libc().setvbuf(_pointer.in_dll(libc(), "stdout"), None, _IONBF, 0)
    return requests, replies


def _die_with_host(lifeline: int) -> None:
    """Have the kernel kill this process group when the host's end of the lifeline closes.

    That works even inside a constructor that hangs.
    PR_SET_PDEATHSIG would fire too early, when the thread that spawned the child ends.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(lifeline, 1)
    except BlockingIOError:
        return
    leave()  # end of file: the host died before the lifeline was armed


def _close_inherited_descriptors() -> None:
    """Close the sockets and locks that the host left inheritable."""
    for descriptor in _descriptors():
        try:
            if descriptor > 2 and os.get_inheritable(descriptor):
                os.close(descriptor)
        except OSError:
            continue  # the descriptor that listed the others is closed already


def limit_without_core_files() -> tuple[int, int]:
    """Return the value of RLIMIT_CORE under which a crash writes no core file."""
    # The kernel ignores a limit of 0 when it pipes cores to a program, and honours 1 instead.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_CORE)
    soft_limit = 1 if hard_limit and _cores_are_piped() else 0
    return soft_limit, hard_limit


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
            if descriptor > 2:
                count += not os.readlink(f"/proc/self/fd/{descriptor}").startswith(_UNSHARED_FILES)
        except OSError:
            continue  # the descriptor that listed the others is closed already
    return count


def read_limits() -> Limits:
    """Return this process's umask and resource limits."""
    # `os.umask` reads the mask by changing it, which would affect other threads.
    with open("/proc/self/status", "rb", buffering=0) as status:
        digits = status.read(256).partition(b"\nUmask:")[2].split()[:1]  # since Linux 4.7
    umask = int(digits[0], 8) if digits else None
    return umask, tuple(map(resource.getrlimit, _FOLLOWED_LIMITS))


def set_limits(limits: Limits) -> None:
    """Take on what `read_limits` has returned in the host."""
    umask, resource_limits = limits
    if umask is not None:
        os.umask(umask)
    for kind, limit in zip(_FOLLOWED_LIMITS, resource_limits, strict=True):
        if resource.getrlimit(kind) != limit:
            resource.setrlimit(kind, limit)
    # A worker's own arena would take 64 MB of an address space that may be limited.
    if hasattr(libc(), "mallopt"):
        libc().mallopt(_M_ARENA_MAX, 1)


def variables() -> dict[str, str]:
    """Return this process's variables, including those that native code has set."""
    return parse_variables(environ())


def set_dll_directories(folders: list[str]) -> None:
    """Do nothing, since ld.so's folders are fixed when the process starts."""


def await_request(descriptor: int, seconds: float) -> bool:
    """Wait until the host has sent something or is gone. Return False if the time ran out."""
    entry = (ctypes.c_int * 2)(descriptor, 0)  # struct pollfd
    ctypes.c_short.from_buffer(entry, 4).value = _POLLIN
    return bool(_poll(entry, ctypes.c_ulong(1), int(seconds * 1000)))


def leave() -> None:
    """End this process without running destructors."""
    os._exit(0)
