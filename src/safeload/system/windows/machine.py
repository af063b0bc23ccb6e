"""The machine: its processor and its version of Windows."""

from __future__ import annotations

import sys

assert sys.platform == "win32"

from .native import kernel32

ProcessorTimes = dict[str, tuple[float, float]]

# The numbers of IsProcessorFeaturePresent, under the names that Linux gives the features.
_INSTRUCTION_SETS = {"sse2": 10, "ssse3": 36, "sse4_1": 37, "sse4_2": 38, "avx": 39, "avx2": 40}
_INSTRUCTION_SETS |= {"avx512f": 41, "asimd": 19, "atomics": 34, "asimddp": 43}


def processor_features() -> list[str]:
    """List the instruction sets that Windows reports."""
    is_present = kernel32.IsProcessorFeaturePresent
    return sorted(name for name, number in _INSTRUCTION_SETS.items() if is_present(number))


def kernel_version() -> str:
    """Return the version and the build of Windows."""
    return ".".join(map(str, sys.getwindowsversion()[:3]))


def memory_limits() -> list[tuple[int, int]]:
    """Return no limits, since a Windows process has none that it can lower."""
    return []


def tight_limits() -> list[str]:
    """Return no limits."""
    return []


def oom_kill_count() -> int:
    """Return 0, since Windows has no out-of-memory killer."""
    return 0


def processor_times(pid: int) -> ProcessorTimes:
    """Return nothing, since Windows does not count a thread's wait for a processor."""
    return {}


def has_room_for_tasks(count: int) -> bool:
    """Return True, since Windows has no limit on a user's threads."""
    return True
