"""The facts in a report: the machine, and each package's files. They name no user and no host."""

from __future__ import annotations

import os
import platform
import re
from typing import Any

import psutil

from ... import __version__
from ...binary import BadBinary
from ...installed.package import NativeFile, Package
from ...system import loader, processor
from ...vendors.nvidia import driver

# Whole names, because a prefix such as "LD_" could match a variable that holds a secret.
_VARIABLES = (
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "LD_BIND_NOW", "LD_AUDIT", "GLIBC_TUNABLES"),
    *("CUDA_PATH", "CUDA_HOME", "CUDNN_PATH", "NCCL_HOME", "CUDA_MODULE_LOADING"),
    *("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"),
    *(["PATH"] if os.name == "nt" else []),
)


def of_machine() -> dict[str, Any]:
    """Describe what native code depends on, outside the packages."""
    glibc, home = loader.glibc_version(), os.path.expanduser("~").rstrip(os.sep)
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return {
        "python": platform.python_version(),
        "safeload": __version__,
        "system": f"{platform.system()} {platform.release()}",
        "libc": f"glibc {glibc}" if glibc else None,
        "processor": platform.machine(),
        "features": processor.features(),
        "cores": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / (1 << 30)),
        "driver": driver.version(),
        "driver_cuda": driver.newest_cuda(driver.library()),
        "variables": {name: _without(home, value) for name, value in variables.items()},
    }


def _without(home: str, value: str) -> str:
    """Write the home folder as "~" in a list of paths. LD_PRELOAD may have blanks between them."""
    if not home:
        return value
    separators = re.escape(f"{os.pathsep} ")
    at_start_of_entry = (
        rf"(?<![^{separators}]){re.escape(home)}(?![^{separators}{re.escape(os.sep)}])"
    )
    return re.sub(at_start_of_entry, "~", value)


def of_package(package: Package) -> dict[str, Any]:
    """Describe a package, and its native files as they are on disk."""
    files = list(map(_of_file, package.files))
    return {"name": package.name, "version": package.version, "files": files}


def _of_file(file: NativeFile) -> dict[str, Any]:
    size = os.path.getsize(file.path) if os.path.isfile(file.path) else None
    try:
        build_id = loader.read(file.path).build_id()
    except BadBinary:
        build_id = None
    return {"path": file.relative, "size": size, "build_id": build_id}
