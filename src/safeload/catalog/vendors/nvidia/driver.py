"""Finds the driver, and the newest CUDA that it runs. The driver itself runs only in a child."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ....base import files, paths
from ....base.text import numbers_in
from ....system import loader
from ....system.binary import Binary
from ... import AskDriver
from .layouts import LAYOUT

# For each release of CUDA: the first driver branch that has it, and its version of PTX.
RELEASES = {
    (11, 0): (450, (7, 0)),
    (11, 1): (455, (7, 1)),
    (11, 2): (460, (7, 2)),
    (11, 3): (465, (7, 3)),
    (11, 4): (470, (7, 4)),
    (11, 5): (495, (7, 5)),
    (11, 6): (510, (7, 6)),
    (11, 7): (515, (7, 7)),
    (11, 8): (520, (7, 8)),
    (12, 0): (525, (8, 0)),
    (12, 1): (530, (8, 1)),
    (12, 2): (535, (8, 2)),
    (12, 3): (545, (8, 3)),
    (12, 4): (550, (8, 4)),
    (12, 5): (555, (8, 5)),
    (12, 6): (560, (8, 5)),
    (12, 7): (565, (8, 6)),
    (12, 8): (570, (8, 7)),
    (12, 9): (575, (8, 8)),
    (13, 0): (580, (9, 0)),
    (13, 1): (590, (9, 1)),
    (13, 2): (595, (9, 2)),
    (13, 3): (610, (9, 3)),
    (13, 4): (615, (9, 4)),
}
SONAME = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
NEWEST_CUDA_CALL = "thousands", "cuDriverGetVersion"  # it gives "12.6", say, and opens no device


def library() -> str | None:
    """Return the driver that the system loader finds, or else one in a known driver folder."""
    in_folders = [os.path.join(folder, SONAME) for folder in LAYOUT.driver_folders]
    return loader.resolve(SONAME) or next(filter(os.path.isfile, in_folders), None)


def version() -> str | None:
    """Return the driver's version, if it is known."""
    # The library comes first, because a compatibility package is newer than the kernel's module.
    return version_of(library()) or kernel_version()


def version_of(path: str | None) -> str | None:
    """Return the version in the name of a driver library, such as libcuda.so.580.65.06."""
    if path is None:
        return None
    ending = paths.real(path).rpartition(".so.")[2]
    return ending if _is_version(ending) else None


def kernel_version() -> str | None:
    """Return the version of the kernel's module."""
    words = files.contents("/proc/driver/nvidia/version").decode(errors="replace").split()
    return next(filter(_is_version, words), None)


def _is_version(text: str) -> bool:
    return "." in text and text.replace(".", "").isdecimal() and numbers_in(text)[0] >= 100


def too_old_for(cuda: int, ask: AskDriver, path: str | None = None) -> str | None:
    """Describe the driver if it cannot run a CUDA major, and else return None.

    The driver's branch usually shows in its file name, and is compared with `RELEASES`. On WSL 2,
    Jetson and Windows the name has no version, so a child asks the driver for the newest CUDA that
    it runs. If that fails too, the kernel module's version is used. A driver whose version stays
    unknown is assumed to be new enough.
    """
    path = path or library()
    named = version_of(path)
    newest = ask(path, NEWEST_CUDA_CALL) if path and not named else None
    if newest:
        return f"the driver for CUDA {newest}" if numbers_in(newest)[0] < cuda else None
    return version_too_old_for(cuda, named or kernel_version())


def version_too_old_for(cuda: int, version: str | None) -> str | None:
    """Describe the driver of a version if it cannot run a CUDA major, and else return None."""
    return f"driver {version}" if version and numbers_in(version)[0] < first_branch(cuda) else None


def first_branch(cuda: int) -> int:
    """Return the first branch that runs a CUDA major. A future major needs the last known one."""
    firsts = [
        branch for (major, minor), (branch, _) in RELEASES.items() if major <= cuda and not minor
    ]
    return max(firsts, default=0)


def is_wsl_pair(copies: Sequence[Binary]) -> bool:
    """Say whether these are WSL's shim and the real driver, which the shim loads."""
    return len(copies) == 2 and any("/wsl/drivers/" in paths.real(each.path) for each in copies)
