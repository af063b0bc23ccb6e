"""Whether the driver can serve a set of libraries. This is only reported, and stops no load."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from .._util.versions import numbers_in
from ..binary import Binary
from ..loading.mirror import Mirror
from ..nvidia import catalog, driver
from ..nvidia.release import cuda_of, describe
from ..results import Conflict

_STUB, _MISMATCH = 34, 803  # from cuInit
_INIT_SECONDS = 30


def findings(binaries: Sequence[Binary], always_start: bool = False) -> Iterator[Conflict]:
    drivers = [b for b in binaries if catalog.entry_of(b) is catalog.by_name("cuda")]
    kernel = driver.kernel_version()
    for library in drivers:
        version = driver.version_of(library.path)
        # A real driver's file is named for its version. Any other has to be asked, in a child.
        status = _STUB if catalog.is_stub(library.path) else None
        if status is None and (always_start or not version) and _is_trusted(library.path):
            status = _start(library.path)
        if status == _STUB:
            yield _error(
                [library],
                f"{describe(library)} is a stub for linking against, not the driver",
                f"take {os.path.dirname(library.path)} off the library path, or remove the file",
            )
        # A newer library than the kernel's module is how forward compatibility works.
        elif status == _MISMATCH or (
            version and kernel and numbers_in(version) < numbers_in(kernel)
        ):
            yield _error(
                [library],
                f"{describe(library)} does not fit the kernel's driver ({kernel or 'unknown'})",
                "take a compatibility package off the library path, or reboot after an upgrade",
            )

    version = (driver.version_of(drivers[0].path) if drivers else None) or driver.version()
    first = {cuda_of(b): b for b in reversed(binaries) if catalog.entry_of(b)}
    for major, binary in first.items():
        if major and not driver.supports(version, major):
            branch = driver.BRANCHES.get(major, f"{max(driver.BRANCHES.values())} or later")
            yield _error(
                [binary, *drivers[:1]],
                f"{describe(binary)} is for CUDA {major}, which driver {version} cannot run",
                f"upgrade the driver to branch {branch}, or install packages for an older CUDA",
            )


def _error(binaries: Sequence[Binary], message: str, remedy: str) -> Conflict:
    return Conflict("driver", "error", tuple(binary.path for binary in binaries), message, remedy)


def _is_trusted(path: str) -> bool:
    """Looking into another user's process must not run that user's code as us."""
    return os.stat(path).st_uid in (0, getattr(os, "geteuid", int)())


def _start(path: str) -> int | None:
    """What cuInit gives in an empty child. It makes no context."""
    mirror, file = Mirror(), os.fsencode(path)
    try:
        steps = [("open", file, False, False), ("health", file, ("status", "cuInit"), None, None)]
        outcome = mirror.run([], steps, _INIT_SECONDS)
    finally:
        mirror.close()
    match outcome.values:
        case [_, [str(status), _]]:
            return int(status)
    return None
