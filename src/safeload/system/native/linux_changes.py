"""Tells whether this process's libraries have changed, at a cost that does not grow with them."""

from __future__ import annotations

import ctypes
import itertools
import sys
from _functools import partial  # type: ignore[import-not-found]

assert sys.platform != "win32"

from .linux import LinkMap, first_link, global_scope, libc, text_at, view

_pointer, _size = ctypes.c_void_p, ctypes.c_size_t
_callbacks_thread_state = ctypes.PYFUNCTYPE(_pointer)(
    ("PyGILState_GetThisThreadState", ctypes.pythonapi)
)
_running_thread_state = ctypes.PYFUNCTYPE(_pointer)(("PyThreadState_Get", ctypes.pythonapi))


class _ObjectInfo(ctypes.Structure):
    """`struct dl_phdr_info`, with room for it to grow."""

    _fields_ = (
        ("object", _size * 4),
        ("loads", ctypes.c_ulonglong),
        ("unloads", ctypes.c_ulonglong),
        ("rest", _size * 26),
    )


_info = _ObjectInfo()
# The callback runs under the loader's lock. Python code could lose the GIL there, to a thread that
# waits for that lock. So the callback is memmove, whose result ends the walk.
_memmove = ctypes.PYFUNCTYPE(_pointer, _pointer, _pointer, _size)(("memmove", libc()))
_copy_info = ctypes.PYFUNCTYPE(ctypes.c_int, _pointer, _size)(
    partial(_memmove, ctypes.byref(_info))
)
_ever_changing = itertools.count(1 << 40, 1 << 20)


def change_counts() -> list[int]:
    """Count the loads and unloads so far, and the libraries in the global scope."""
    if not _can_call_back():
        return [next(_ever_changing), 0, 0]
    libc().dl_iterate_phdr(_copy_info, None)
    scope = global_scope()
    scope_size = view(scope + ctypes.sizeof(_pointer), ctypes.c_uint).value if scope else 0
    return [_info.loads, _info.unloads, scope_size]


def _can_call_back() -> bool:
    """Say whether a ctypes callback can take the GIL. In a subinterpreter it would deadlock."""
    return bool(_callbacks_thread_state() == _running_thread_state())


class Additions:
    """Names what one open adds to this process. Make this before the open."""

    def __init__(self) -> None:
        self._loads = change_counts()[0]

    def names(self, handle: int) -> list[bytes]:
        """List the library that was opened, and then what came with it. None may be new."""
        if change_counts()[0] == self._loads:
            return []
        return _names_from(handle)  # a handle is the address of a link, and new links go last


def library_names() -> list[bytes]:
    """List this process's libraries."""
    return _names_from(first_link())[1:]


def _names_from(address: int) -> list[bytes]:
    names = []
    while address:
        link = view(address, LinkMap)
        names.append(text_at(link.name))
        address = link.next
    return names
