from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform != "win32"

import fcntl
import resource

REQUESTS, REPLIES, LIFELINE = 3, 4, 5  # the descriptors that a child starts with
SIGKILL = 9  # importing `signal` would import `enum`
_RTLD_DI_LINKMAP = 2
_IONBF = 2

_pointer, _text, _int, _size = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_size_t
_SIGNATURES = {
    "dlopen": (_pointer, _text, _int),
    "dlerror": (_text,),
    "dlclose": (_int, _pointer),
    "dlsym": (_pointer, _pointer, _text),
    "dlinfo": (_int, _pointer, _int, _pointer),
    "dladdr": (_int, _pointer, _pointer),
    "read": (ctypes.c_ssize_t, _int, _pointer, _size),
    "write": (ctypes.c_ssize_t, _int, _pointer, _size),
    "setvbuf": (_int, _pointer, _pointer, _int, _size),
}
_libc: ctypes.PyDLL | None = None


class LinkMap(ctypes.Structure):
    """The public start of `struct link_map`, from <link.h>."""

    _fields_ = [(name, _size) for name in ("base", "name", "dynamic", "next", "previous")]


def libc() -> ctypes.PyDLL:
    """The program's own handle. Calls hold the GIL, as constructors may count on.

    Every function is bound at once: binding one later would clear a pending `dlerror`.
    """
    global _libc
    if _libc is None:
        program = ctypes.PyDLL(None)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(program, name)
            function.restype, function.argtypes = result, arguments
        _libc = program
    return _libc


def first_link() -> int:
    """The address of the program's own `link_map`, which starts the chain."""
    link = _size()
    libc().dlinfo(libc()._handle, _RTLD_DI_LINKMAP, ctypes.byref(link))
    return link.value


def open_library(path: bytes, is_global: bool, deepbind: bool = False, lazy: bool = False) -> int:
    flags = (os.RTLD_LAZY if lazy else os.RTLD_NOW) | (os.RTLD_GLOBAL if is_global else 0)
    if deepbind:
        flags |= getattr(os, "RTLD_DEEPBIND", 0)  # musl has none
    handle: int | None = libc().dlopen(path, flags)
    if not handle:
        raise OSError(os.fsdecode(libc().dlerror() or b"dlopen failed"))
    return handle


def close_library(handle: int) -> None:
    libc().dlclose(handle)


def pin(name: str, is_global: bool) -> int | None:
    flags = os.RTLD_NOLOAD | os.RTLD_LAZY | os.RTLD_NODELETE | (os.RTLD_GLOBAL if is_global else 0)
    handle: int | None = libc().dlopen(os.fsencode(name), flags)
    if handle:
        # One reference more than we hand out: glibc faults a dlclose of a count of zero.
        libc().dlopen(os.fsencode(name), flags)
    return handle


def global_address(symbol: str) -> int | None:
    # Not RTLD_DEFAULT, which also searches the scope of whoever calls.
    address: int | None = libc().dlsym(libc()._handle, os.fsencode(symbol))
    return address


def library_of(symbol: str) -> tuple[bytes, int]:
    """The name and base address of the library that defines a global symbol, if any does."""
    info = (_pointer * 4)()  # Dl_info
    libc().dladdr(global_address(symbol), info)
    return (ctypes.string_at(info[0]), info[1] or 0) if info[0] else (b"", 0)


def has_global_symbol(name: str) -> bool:
    return global_address(name) is not None


def become_child(arguments: list[str]) -> tuple[int, int]:
    # When the lifeline's last writer goes, the kernel kills our group, even inside a constructor.
    # PR_SET_PDEATHSIG would fire as soon as the thread that spawned us ended.
    fcntl.fcntl(LIFELINE, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(LIFELINE, fcntl.F_SETSIG, SIGKILL)
    fcntl.fcntl(LIFELINE, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    try:
        os.read(LIFELINE, 1)
        leave()  # end of file: the host died before we were tied to it
    except BlockingIOError:
        pass

    for descriptor in _descriptors():
        try:
            if descriptor > LIFELINE and os.get_inheritable(descriptor):
                os.close(descriptor)  # a socket or a lock that the host let slip
        except OSError:
            pass  # the one that listed the others
    for descriptor in (REQUESTS, REPLIES, LIFELINE):
        os.set_inheritable(descriptor, False)

    # The kernel ignores a limit of 0 when it pipes cores to a program, and honours 1 instead.
    _, hard = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (1 if hard and _cores_are_piped() else 0, hard))
    libc().setvbuf(_pointer.in_dll(libc(), "stdout"), None, _IONBF, 0)  # keep its last words
    return REQUESTS, REPLIES


def _cores_are_piped() -> bool:
    try:
        with open("/proc/sys/kernel/core_pattern", "rb") as pattern:
            return pattern.read(1) == b"|"
    except OSError:
        return False


def _descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/proc/self/fd")]


def footprint() -> tuple[int, int]:
    libraries, link = 0, first_link()
    while link:
        libraries, link = libraries + 1, LinkMap.from_address(link).next
    return libraries, len(_descriptors())


def leave() -> None:
    os._exit(0)
