"""The calling thread's floating-point environment (fenv(3))."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform != "win32"

from .linux import libc

Environment = ctypes.c_ubyte * 64  # more than any `fenv_t` needs
_MXCSR_FLAGS = 0x3F  # these record past exceptions, and are no part of the mode
_MACHINE = os.uname().machine


def get() -> bytes:
    """Return the whole environment."""
    environment = Environment()
    libc().fegetenv(environment)
    return bytes(environment)


def restore(saved: bytes) -> bool:
    """Put an environment back, and say whether the mode had changed."""
    current = get()
    libc().fesetenv(saved)  # first, since a trap that a library enabled could end this process
    return mode(current) != mode(saved)


def mode(environment: bytes) -> object:
    """Pick out the bits for flush-to-zero, rounding and traps."""
    if _MACHINE == "x86_64":
        x87_control, mxcsr = environment[:2], int.from_bytes(environment[28:32], "little")
        return x87_control, mxcsr & ~_MXCSR_FLAGS
    if _MACHINE == "aarch64":
        return environment[:4]  # FPCR
    return None  # the layout is unknown, so a change is undone but not reported
