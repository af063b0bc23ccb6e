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

# The first driver branch that runs each CUDA major (NVIDIA's "CUDA Compatibility").
BRANCHES = {11: 450, 12: 525, 13: 580}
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

    The driver's branch usually shows in its file name, and is compared with `BRANCHES`. On WSL 2,
    Jetson and Windows the name has no version, so a child asks the driver for the newest CUDA that
    it runs. If that fails too, the kernel module's version is used. A driver whose version stays
    unknown is assumed to be new enough.
    """
    path = path or library()
    named = version_of(path)
    newest = ask(path, NEWEST_CUDA_CALL) if path and not named else None
    if newest:
        return f"the driver for CUDA {newest}" if numbers_in(newest)[0] < cuda else None
    known = named or kernel_version()
    # A future major needs at least the last known branch.
    needed = max((branch for major, branch in BRANCHES.items() if major <= cuda), default=0)
    return f"driver {known}" if known and numbers_in(known)[0] < needed else None


def is_wsl_pair(copies: Sequence[Binary]) -> bool:
    """Say whether these are WSL's shim and the real driver, which the shim loads."""
    return len(copies) == 2 and any("/wsl/drivers/" in paths.real(each.path) for each in copies)
