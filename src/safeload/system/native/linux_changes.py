"""Tells whether this process's libraries have changed, at a cost that does not grow with them."""

from __future__ import annotations

import ctypes
import itertools
import sys
from _functools import partial  # type: ignore[import-not-found]

assert sys.platform != "win32"

from .linux import LinkMap, global_scope, libc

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
_copy_info: object = None
_ever_changing = itertools.count(1 << 40, 1 << 20)


def change_counts() -> list[int]:
    """Count the loads and unloads so far, and the libraries in the global scope."""
    global _copy_info
    if not _can_call_back():
        return [next(_ever_changing), 0, 0]
    if _copy_info is None:
        # The callback runs under the loader's lock. Python code could lose the GIL there, to a
        # thread that waits for that lock. So the callback is memmove, whose result ends the walk.
        memmove = ctypes.PYFUNCTYPE(_pointer, _pointer, _pointer, _size)(("memmove", libc()))
        callback_type = ctypes.PYFUNCTYPE(ctypes.c_int, _pointer, _size)
        _copy_info = callback_type(partial(memmove, ctypes.addressof(_info)))
    libc().dl_iterate_phdr(_copy_info, None)
    scope = global_scope()
    scope_size = ctypes.c_uint.from_address(scope + ctypes.sizeof(_pointer)).value if scope else 0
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
        names = []
        while handle:  # a handle is the address of a link, and new links go at the chain's end
            link = LinkMap.from_address(handle)
            names.append(ctypes.string_at(link.name))
            handle = link.next
        return names
