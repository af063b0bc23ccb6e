"""Finds the driver, and the newest CUDA that it runs. The driver itself runs only in a child."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from ....base import files, paths
from ....base.errors import ProbeUnavailableError
from ....base.text import numbers_in
from ....system import headers, loader
from ....system.binary import Binary
from .layouts import LAYOUT

# The first driver branch that runs each CUDA major (NVIDIA's "CUDA Compatibility").
BRANCHES = {11: 450, 12: 525, 13: 580}
SONAME = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"

_answers: dict[Binary, str | None] = {}  # of cuDriverGetVersion, such as "12.6"


def library() -> str | None:
    """Return the file that the system loader would take, or else one that a load would find."""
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


def newest_cuda(path: str | None, may_ask: Callable[[], bool] = lambda: True) -> str | None:
    """Return what cuDriverGetVersion says. A child is asked once, and does not start the GPU."""
    binary = headers.try_read(path) if path else None
    if binary is None:
        return None
    if binary not in _answers and may_ask():
        from ....engine.driver_calls import ask_version

        with suppress(ProbeUnavailableError):  # the load that asks will say so itself
            _answers[binary] = ask_version(binary.path)
    return _answers.get(binary)


def too_old_for(cuda: int, path: str | None, may_ask: Callable[[], bool]) -> str | None:
    """Describe a driver that cannot run a CUDA major. An unknown driver counts as able to."""
    named = version_of(path)
    newest = None if named else newest_cuda(path, may_ask)  # as on WSL 2, Jetson and Windows
    if newest:
        return f"the driver for CUDA {newest}" if numbers_in(newest)[0] < cuda else None
    known = named or kernel_version()
    # A major that is still to come needs at least the last known branch.
    needed = max((branch for major, branch in BRANCHES.items() if major <= cuda), default=0)
    return f"driver {known}" if known and numbers_in(known)[0] < needed else None
