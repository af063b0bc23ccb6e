"""Keeps a thread from changing files, through landlock(7).

Unlike a seccomp filter, Landlock sees which file a call is about. It came with Linux 5.13, and a
sandbox may lack it. Like a filter, it binds the thread for good, and what the thread starts.
"""

from __future__ import annotations

import ctypes
import os
import struct
import sys

assert sys.platform != "win32"

from .child import O_PATH
from .native import libc

PR_SET_NO_NEW_PRIVS = 38
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # the same on every processor
_PATH_BENEATH = 1

# The rights of the first version of Landlock, which every later one understands.
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = 0x1FF0  # from LANDLOCK_ACCESS_FS_REMOVE_DIR to LANDLOCK_ACCESS_FS_MAKE_SYM

_word = ctypes.c_long


def restrict_thread(writable_folder: str | None) -> bool:
    """Forbid changes to all files but /dev/null and one folder. Return whether that worked."""
    attributes = struct.pack("Q", _WRITE_FILE | _REMOVE_AND_MAKE)
    ruleset = libc.syscall(_word(_CREATE_RULESET), attributes, _word(len(attributes)), _word(0))
    if ruleset < 0:
        return False
    try:
        _allow(ruleset, os.devnull, _WRITE_FILE)
        if writable_folder:
            _allow(ruleset, writable_folder, _WRITE_FILE | _REMOVE_AND_MAKE)
        libc.prctl(PR_SET_NO_NEW_PRIVS, _word(1), _word(0), _word(0), _word(0))
        return not libc.syscall(_word(_RESTRICT_SELF), _word(ruleset), _word(0))
    finally:
        os.close(ruleset)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        descriptor = os.open(path, O_PATH)
    except OSError:  # so there is nothing to allow
        return
    rule = struct.pack("=Qi", rights, descriptor)
    libc.syscall(_word(_ADD_RULE), _word(ruleset), _word(_PATH_BENEATH), rule, _word(0))
    os.close(descriptor)
