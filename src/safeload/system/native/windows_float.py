"""The calling thread's floating-point control word."""

import sys

assert sys.platform == "win32"

from .windows import c_runtime

_MODE_BITS = 0x03000000 | 0x0008001F | 0x00000300  # _MCW_DN, _MCW_EM and _MCW_RC


def get() -> int:
    """Return the bits for flush-to-zero, traps and rounding."""
    return int(c_runtime._controlfp(0, 0) & _MODE_BITS)


def restore(saved: int) -> bool:
    """Put a mode back if it has changed since, and say whether it had."""
    has_changed = get() != saved
    if has_changed:
        c_runtime._controlfp(saved, _MODE_BITS)
    return has_changed
