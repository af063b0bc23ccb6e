"""The machine: its processor, its kernel, its limits, and how busy it is."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress

assert sys.platform != "win32"

import resource

from ...base import files

ProcessorTimes = dict[str, tuple[float, float]]  # by thread: seconds running, and in the run queue

_TASKS_PER_CORE = 8  # a program may have several pools, each with a thread for every core

# Most of the kernel's processor flags say nothing about which code can run.
_INSTRUCTION_SETS = (
    *("sse", "ssse", "avx", "amx", "fma", "f16c", "bmi", "aes", "popcnt", "sha"),
    *("asimd", "sve", "atomics", "bf16", "i8mm", "fphp"),
)


def processor_features() -> list[str]:
    """List the instruction sets that /proc/cpuinfo reports."""
    first_cores = files.contents("/proc/cpuinfo", 8192)  # each core takes time to report
    for line in first_cores.decode(errors="replace").splitlines():
        label, _, flags = line.partition(":")
        if label.strip() in ("flags", "Features"):
            return sorted(flag for flag in flags.split() if flag.startswith(_INSTRUCTION_SETS))
    return []


def kernel_version() -> str:
    """Return the kernel's release and build, and the kind of processor."""
    names = os.uname()
    return f"{names.release} {names.version} {names.machine}"


def memory_limits() -> list[tuple[int, int]]:
    """Return this process's limits on its address space, its data and its stack."""
    kinds = resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_STACK
    return list(map(resource.getrlimit, kinds))


def tight_limits() -> list[str]:
    """Describe the limits that may keep a library from starting its threads."""
    limits = []
    for kind, noun in ((resource.RLIMIT_AS, "address space"), (resource.RLIMIT_DATA, "data")):
        size, _ = resource.getrlimit(kind)
        if size != resource.RLIM_INFINITY:
            limits.append(f"a limit of {size >> 20:,} MiB on its {noun}")
    if not has_room_for_tasks(_TASKS_PER_CORE * (os.cpu_count() or 1)):
        limits.append("a limit on its threads (ulimit -u, or pids.max)")
    return limits


def oom_kill_count() -> int:
    """Count the kills of the kernel's out-of-memory killer since boot."""
    words = files.contents("/proc/vmstat").partition(b"\noom_kill ")[2].split()
    return int(words[0]) if words else 0


def processor_times(pid: int) -> ProcessorTimes:
    """Read how long each thread of a process has run, and has waited for a processor."""
    times = {}
    for thread in files.listing(f"/proc/{pid}/task"):
        nanoseconds = files.contents(f"/proc/{pid}/task/{thread}/schedstat").split()
        if len(nanoseconds) >= 2:  # some kernels lack the file
            times[thread] = int(nanoseconds[0]) / 1e9, int(nanoseconds[1]) / 1e9
    return times


def has_room_for_tasks(count: int) -> bool:
    """Say whether the limits on this user and this control group allow so many more threads."""
    if any(room < count for room in _room_in_control_groups()):
        return False
    limit, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    if limit == resource.RLIM_INFINITY or os.getuid() == 0:
        return True
    # The machine's total is quick to read, and nearly always settles it.
    total = files.contents("/proc/loadavg").partition(b"/")[2].split()[:1]
    return (bool(total) and int(total[0]) + count <= limit) or _users_tasks() + count <= limit


def _users_tasks() -> int:
    count = 0
    for pid in filter(str.isdecimal, files.listing("/proc")):
        with suppress(OSError):  # the process has ended
            status = os.stat(f"/proc/{pid}/task")
            if status.st_uid == os.getuid():
                count += status.st_nlink - 2  # a link for each thread, beside "." and ".."
    return count


def _room_in_control_groups() -> Iterator[int]:
    """Yield how many more tasks each group above this process allows, if it has a limit."""
    for line in os.fsdecode(files.contents("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "pids"):  # version 2, and version 1
            continue
        # In a container, the root of the mount is the container's own group.
        parts = list(filter(None, path.split("/")))
        for depth in range(len(parts) + 1):
            folder = os.path.join("/sys/fs/cgroup", controllers, *parts[:depth])
            limit = files.contents(f"{folder}/pids.max").strip()
            if limit.isdigit():
                yield int(limit) - int(files.contents(f"{folder}/pids.current") or 0)
