"""Whether the driver can serve a set of libraries. This is only reported, and stops no load."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from ..._util.versions import numbers_in
from ...binary import Binary
from ...catalog import describe
from ...planning.plan import Open, Plan
from ...planning.snapshot import HostSnapshot
from ...probing.mirror import Mirror
from ...probing.probe import Check, probe
from ...results import Candidate, Conflict
from ...search.folder import is_stub
from . import driver, libraries, release

_STUB, _MISMATCH = 34, 803  # results of cuInit
_INIT_SECONDS = 30


def conflicts(binaries: Sequence[Binary], always_start: bool = False) -> Iterator[Conflict]:
    """Yield an error for a driver that is a stub, does not fit the kernel, or is too old.

    A driver whose file name has a version is started in a child only with `always_start`.
    """
    drivers = libraries.named(binaries, "cuda")
    for library in drivers:
        conflict = _cannot_start(library, always_start)
        if conflict:
            yield conflict

    version = driver.version_of(drivers[0].path) if drivers else None
    version = version or driver.version()
    for major, binary in release.first_of_each_major(binaries).items():
        if not driver.supports(version, major):
            branch = driver.BRANCHES.get(major, f"{max(driver.BRANCHES.values())} or later")
            yield _error(
                [binary, *drivers[:1]],
                f"{describe(binary)} is for CUDA {major}, which driver {version} cannot run",
                f"upgrade the driver to branch {branch}, or install packages for an older CUDA",
            )


def _cannot_start(library: Binary, always_start: bool) -> Conflict | None:
    version, kernel = driver.version_of(library.path), driver.kernel_version()
    status = None
    if is_stub(library.path):
        status = _STUB
    elif (always_start or not version) and _is_trusted(library.path):
        status = _start_in_child(library.path)

    if status == _STUB:
        return _error(
            [library],
            f"{describe(library)} is a stub for linking against, not the driver",
            f"take {os.path.dirname(library.path)} off the library path, or remove the file",
        )
    # A library that is newer than the kernel's module is how forward compatibility works.
    is_older_than_kernel = version and kernel and numbers_in(version) < numbers_in(kernel)
    if status == _MISMATCH or is_older_than_kernel:
        return _error(
            [library],
            f"{describe(library)} does not fit the kernel's driver ({kernel or 'unknown'})",
            "take a compatibility package off the library path, or reboot after an upgrade",
        )
    return None


def _error(binaries: Sequence[Binary], message: str, remedy: str) -> Conflict:
    return Conflict("driver", "error", tuple(binary.path for binary in binaries), message, remedy)


def _is_trusted(path: str) -> bool:
    """Say whether a file is root's or this user's. Another user's code must not run here."""
    user = os.geteuid() if hasattr(os, "geteuid") else 0
    return os.stat(path).st_uid in (0, user)


def _start_in_child(path: str) -> int | None:
    """Return the result of cuInit in an empty child. That call makes no context."""
    plan = Plan(Candidate(path, "path"), (Open(path),))
    start = Check("cuInit", ("health", os.fsencode(path), ("status", "cuInit"), None, None))
    with Mirror() as mirror:
        verdict = probe(mirror, HostSnapshot([]), plan, [start], _INIT_SECONDS)
    match verdict.answers:
        case [[str(status), _]]:
            return int(status)
    return None
