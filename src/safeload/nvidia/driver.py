"""The driver's version, read without running it."""

from __future__ import annotations

from .._util import files, paths
from .._util.versions import numbers_in
from ..system import loader

# The first driver branch that runs each CUDA major (NVIDIA's "CUDA Compatibility").
BRANCHES = {11: 450, 12: 525, 13: 580}


def version_of(path: str | None) -> str | None:
    """What the name of a driver library says: libcuda.so.580.65.06."""
    version = paths.real(path).rpartition(".so.")[2] if path else ""
    return version if _is_version(version) else None


def kernel_version() -> str | None:
    words = files.contents("/proc/driver/nvidia/version").decode(errors="replace").split()
    return next(filter(_is_version, words), None)


def _is_version(text: str) -> bool:
    return "." in text and text.replace(".", "").isdecimal() and numbers_in(text)[0] >= 100


def library() -> str | None:
    """The file that the system loader would give a library that needs the driver."""
    return loader.resolve("libcuda.so.1") or loader.resolve("nvcuda.dll")


def version() -> str | None:
    """The library comes first: a compatibility package is newer than the kernel's module."""
    return version_of(library()) or kernel_version()


def supports(driver: str | None, cuda: int) -> bool:
    """False only if it is known not to. A major to come needs at least the last known branch."""
    needed = max((branch for major, branch in BRANCHES.items() if major <= cuda), default=0)
    return driver is None or numbers_in(driver)[0] >= needed
