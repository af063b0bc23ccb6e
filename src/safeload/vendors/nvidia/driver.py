"""Finds the driver's version without running the driver."""

from __future__ import annotations

from ..._util import files, paths
from ..._util.versions import numbers_in
from ...system import loader

# The first driver branch that runs each CUDA major (NVIDIA's "CUDA Compatibility").
BRANCHES = {11: 450, 12: 525, 13: 580}


def library() -> str | None:
    """Return the file that the system loader would give to a library that needs the driver."""
    return loader.resolve("libcuda.so.1") or loader.resolve("nvcuda.dll")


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


def supports(driver: str | None, cuda: int) -> bool:
    """Say whether a driver version can run a CUDA major. An unknown driver counts as able to."""
    if driver is None:
        return True
    # A major that is still to come needs at least the last known branch.
    needed = max((branch for major, branch in BRANCHES.items() if major <= cuda), default=0)
    return numbers_in(driver)[0] >= needed
