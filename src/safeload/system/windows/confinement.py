"""Confines a thread by having it impersonate a write-restricted token.

Under such a token, a write must be allowed both to the user and to one of the restricting groups.
The token does not cover sockets, nor the threads that the confined thread starts.
"""

from __future__ import annotations

import ctypes
import functools
import sys

assert sys.platform == "win32"

from .native import THIS_PROCESS, kernel32

_TOKEN_ACCESS = 0x2 | 0x4 | 0x8  # TOKEN_DUPLICATE, TOKEN_IMPERSONATE and TOKEN_QUERY
_WRITE_RESTRICTED = 0x8
_RESTRICTING_GROUPS = ("S-1-1-0", "S-1-5-33")  # Everyone, and write-restricted code

_pointer = ctypes.c_void_p
_advapi32 = ctypes.WinDLL("advapi32")


class _Group(ctypes.Structure):
    """SID_AND_ATTRIBUTES."""

    _fields_ = (("sid", _pointer), ("attributes", ctypes.c_uint32))


@functools.cache
def _restricted_token() -> ctypes.c_void_p:
    """Return a write-restricted copy of this process's token, or NULL if none can be made."""
    groups = (_Group * len(_RESTRICTING_GROUPS))()
    for group, name in zip(groups, _RESTRICTING_GROUPS, strict=True):
        sid = _pointer()
        _advapi32.ConvertStringSidToSidW(name, ctypes.byref(sid))
        group.sid = sid

    own, restricted = _pointer(), _pointer()
    _advapi32.OpenProcessToken(_pointer(THIS_PROCESS), _TOKEN_ACCESS, ctypes.byref(own))
    _advapi32.CreateRestrictedToken(
        own, _WRITE_RESTRICTED, 0, None, 0, None, len(groups), groups, ctypes.byref(restricted)
    )
    kernel32.CloseHandle(own)
    return restricted


def confine_thread(scratch_folder: str | None = None) -> bool:
    """Give this thread a write-restricted token. Return False: Windows cannot watch a thread."""
    if token := _restricted_token():
        _advapi32.ImpersonateLoggedOnUser(token)
    return False


def release_thread() -> None:
    """Have this thread use the process's own token again."""
    _advapi32.RevertToSelf()


def watch_thread(may_exec: bool = False) -> None:
    """Raise OSError, since Windows cannot end a process at its first write."""
    raise OSError("Windows cannot watch a thread")
