"""How a child exits, with every destructor or with only some libraries' destructors.

`exit` calls the registered handlers, newest first, and then the loader runs each library's
destructors. A handler that calls `_exit` is therefore a barrier: nothing older runs.
"""

from __future__ import annotations

import ctypes
import os
import sys
from itertools import chain, compress, repeat
from operator import add, attrgetter

assert sys.platform != "win32"

from ..._util.c_calls import call
from .linux import LinkMap, libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any, NoReturn

    from ..._util.c_calls import Call

    Library = tuple[bytes, Sequence[int]]  # a path, and the `destructors` of its Binary

_pointer, _size = ctypes.c_void_p, ctypes.c_size_t
_Destructor = ctypes.PYFUNCTYPE(None)
_MAX_DESTRUCTORS = 1 << 20  # in one library. A damaged file may claim any number.


def barrier_call() -> Call:
    """Return a call after which `exit` skips the destructors of every library loaded so far."""
    if hasattr(libc(), "on_exit"):  # its handler is given the exit status
        return call(libc().on_exit, libc()._exit, None)
    return call(libc()["__cxa_atexit"], libc()._exit, None, None)  # on musl, the status becomes 0


def skip_loaded_destructors() -> None:
    """Keep a later call of `exit` from running the destructors of the libraries loaded so far."""
    next(barrier_call())


def destructors(libraries: Sequence[Library]) -> Iterator[Any]:
    """Yield the destructors of those libraries that are loaded. This runs no bytecode.

    `dlclose` would not do. It skips a library that cannot be unloaded, as many C++ libraries
    cannot, and it unmaps code that a thread may be running.
    """
    return chain.from_iterable([_destructors_of(path, *where) for path, where in libraries])


def _destructors_of(path: bytes, array: int, array_size: int, last: int) -> Iterator[Any]:
    """Yield DT_FINI_ARRAY backwards, and then DT_FINI, as the loader calls them.

    One entry of the array calls the library's `atexit` handlers and C++ destructors.
    """
    find_link = libc()["dlopen"]  # a handle is the address of the library's link
    find_link.restype = ctypes.POINTER(LinkMap)
    links = filter(None, call(find_link, path, os.RTLD_NOLOAD | os.RTLD_LAZY))
    base: list[int] = []  # gets the library's base address, or stays empty if it is not loaded
    read_base = call(base.extend, map(attrgetter("contents.base"), links))

    entries = (_Destructor * min(array_size // ctypes.sizeof(_pointer), _MAX_DESTRUCTORS))()
    array_address = map(_pointer, map(add, base, [array]))
    read_entries = map(libc().memmove, [entries], array_address, [_size(ctypes.sizeof(entries))])

    reads = compress(chain(read_base, read_entries), repeat(False))  # these yield nothing
    last_function = map(_Destructor, map(add, base, [last] if last else []))
    return chain(reads, filter(None, reversed(entries)), last_function)


def exit_normally(libraries: Sequence[Library] | None, descriptor: int, data: bytes) -> NoReturn:
    """Finalise Python, run the destructors of `libraries`, and write `data`. None means all."""
    # libc flushes its streams as the very last step of `exit`.
    libc().fdopen.restype = _pointer
    stream = _pointer(libc().fdopen(descriptor, b"w"))
    if stream:
        libc().fwrite(data, _size(1), _size(len(data)), stream)
    if libraries is not None:
        register = libc()["__cxa_atexit"]
        skip_loaded_destructors()
        register(libc().fflush, stream, None)
        for destructor in reversed(list(destructors(libraries))):
            register(destructor, None, None)
    sys.exit()
