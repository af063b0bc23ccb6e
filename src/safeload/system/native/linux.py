"""dlopen(3) and its relatives. The package's docstring has the contract."""

from __future__ import annotations

import _thread
import ctypes
import os
import sys

assert sys.platform != "win32"

import fcntl
import resource

from .error import LoaderError

REQUESTS, REPLIES, LIFELINE = 3, 4, 5  # the descriptors that a child starts with
# A flag on the child's stdin, which shows whether a library has opened /dev/null in its place.
STDIN_MARK = os.O_APPEND
SIGKILL = 9  # importing `signal` would import `enum`
_RTLD_DI_LINKMAP = 2
_IONBF = 2

_pointer, _text, _int, _size = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int, ctypes.c_size_t
_SIGNATURES = {
    "dlopen": (_pointer, _text, _int),
    "dlerror": (_text,),
    "newlocale": (_pointer, _int, _text, _pointer),
    "uselocale": (_pointer, _pointer),
    "dlsym": (_pointer, _pointer, _text),
    "dlinfo": (_int, _pointer, _int, _pointer),
    "dladdr": (_int, _pointer, _pointer),
    "setvbuf": (_int, _pointer, _pointer, _int, _size),
}
_program: ctypes.PyDLL | None = None


class LinkMap(ctypes.Structure):
    """The public start of `struct link_map`, from <link.h>."""

    _fields_ = [(name, _size) for name in ("base", "name", "dynamic", "next", "previous")]


def libc() -> ctypes.PyDLL:
    """Return the program's own handle. Calls hold the GIL, which constructors may count on."""
    global _program
    if _program is None:
        program = ctypes.PyDLL(None)
        # Every function is bound now, because binding one later would clear a pending `dlerror`.
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(program, name)
            function.restype, function.argtypes = result, arguments
        _program = program
    return _program


class Untranslated:
    """Within a `with` block, libc gives this thread its messages in English."""

    def __enter__(self) -> None:
        # libc has one shared object for the C locale, so nothing is allocated here.
        self._previous = libc().uselocale(libc().newlocale(0, b"C", None))

    def __exit__(self, *_: object) -> None:
        libc().uselocale(self._previous)


def loader_path() -> str:
    """Return the path of ld.so. On musl, that is libc."""
    return os.fsdecode(library_of("_r_debug")[0] or library_of("getpid")[0])


def first_link() -> int:
    """Return the address of the program's own `link_map`, which starts the chain."""
    link = _size()
    libc().dlinfo(libc()._handle, _RTLD_DI_LINKMAP, ctypes.byref(link))
    return link.value


def open_library(path: bytes, is_global: bool, deepbind: bool = False, lazy: bool = False) -> int:
    """Open a library and return its handle."""
    flags = os.RTLD_LAZY if lazy else os.RTLD_NOW
    if is_global:
        flags |= os.RTLD_GLOBAL
    if deepbind:
        flags |= getattr(os, "RTLD_DEEPBIND", 0)  # musl has none
    handle: int | None = libc().dlopen(path, flags)
    if not handle:
        with Untranslated():
            raise LoaderError(os.fsdecode(libc().dlerror() or b"dlopen failed"))
    return handle


def as_cdll(path: str, handle: int) -> ctypes.CDLL:
    """Wrap a handle. Some releases of CPython ignore `handle=`, and would open the path again."""
    library = ctypes.CDLL(None)
    library._name, library._handle = path, handle
    return library


def add_alias(handle: int, name: bytes) -> bool:
    """Ask for a library by a name. If the search ends at its file, the loader notes the name."""
    return bool(libc().dlopen(name, os.RTLD_NOLOAD | os.RTLD_LAZY) == handle)


def thread_stack_size() -> int | None:
    """Return the size of this thread's stack, or None if a main thread's is no larger."""
    if _thread.get_native_id() == os.getpid():
        return None
    attributes, size = (_size * 16)(), _size()  # more than any `pthread_attr_t` needs
    libc().pthread_self.restype = _pointer
    if libc().pthread_getattr_np(_pointer(libc().pthread_self()), attributes):
        return None
    libc().pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc().pthread_attr_destroy(attributes)
    limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    return size.value if limit == resource.RLIM_INFINITY or size.value < limit else None


def close_library(handle: int) -> None:
    """Give a handle back."""
    libc().dlclose(_pointer(handle))


def pin(name: str, is_global: bool) -> int | None:
    """Keep a loaded library for good, and return its handle. None if it is not loaded."""
    flags = os.RTLD_NOLOAD | os.RTLD_LAZY | os.RTLD_NODELETE
    if is_global:
        flags |= os.RTLD_GLOBAL
    handle: int | None = libc().dlopen(os.fsencode(name), flags)
    if handle:
        # Take a spare reference, so that a caller's dlclose never finds a count of zero.
        libc().dlopen(os.fsencode(name), flags)
    return handle


def global_address(symbol: str) -> int | None:
    """Look a symbol up in the global scope."""
    # Not RTLD_DEFAULT, which also searches the scope of whoever calls.
    address: int | None = libc().dlsym(libc()._handle, os.fsencode(symbol))
    return address


def library_of(symbol: str) -> tuple[bytes, int]:
    """Return the name and base address of the library that defines a global symbol."""
    info = (_pointer * 4)()  # Dl_info
    libc().dladdr(global_address(symbol), info)
    name, base = info[0], info[1]
    if not name:
        return b"", 0
    return ctypes.string_at(name), base or 0


def has_global_symbol(name: str) -> bool:
    """Say whether the global scope has a symbol."""
    return global_address(name) is not None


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


def footprint() -> tuple[int, int]:
    """Count this process's libraries and descriptors."""
    libraries, link = 0, first_link()
    while link:
        libraries += 1
        link = LinkMap.from_address(link).next
    return libraries, len(_descriptors())


def write_at_exit(descriptor: int, data: bytes) -> None:
    """Leave bytes in a stdio buffer, which libc flushes as the very last step of `exit`."""
    libc().fdopen.restype = _pointer
    stream = libc().fdopen(descriptor, b"w")
    if stream:
        libc().fwrite(data, _size(1), _size(len(data)), _pointer(stream))


def leave() -> None:
    """End this process without running destructors."""
    os._exit(0)
