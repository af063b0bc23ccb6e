"""Describes the environment, the machine and the packages. It names no user and no host."""

from __future__ import annotations

import os
import platform
import re
import sys
from typing import Any

import psutil

from ..base import __version__
from ..catalog.packages import Package, RecordedFile
from ..system import headers, loader, machine
from ..system.binary import BadBinary
from .machines import Machine

# The variables that a report includes. They are listed in full, because a prefix such as "LD_"
# could match a variable that holds a secret.
_VARIABLES = (
    *("LD_LIBRARY_PATH", "LD_PRELOAD", "LD_BIND_NOW", "LD_AUDIT", "GLIBC_TUNABLES"),
    *("CUDA_PATH", "CUDA_HOME", "CUDNN_PATH", "NCCL_HOME", "CUDA_MODULE_LOADING"),
    *("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES"),
    *(["PATH"] if os.name == "nt" else []),
)


def describe_environment() -> str:
    """Name the environment whose packages a fresh process imports."""
    return f"{_abbreviate_home(sys.prefix)} (Python {platform.python_version()})"


def machine_facts(target: Machine, starts_driver: bool = True) -> dict[str, Any]:
    """Describe what native code depends on, outside the packages."""
    glibc = loader.glibc_version()
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    return {
        "python": platform.python_version(),
        "safeload": __version__,
        "system": f"{platform.system()} {platform.release()}",
        "libc": f"glibc {glibc}" if glibc else None,
        "processor": platform.machine(),
        "features": machine.processor_features(),
        "cores": psutil.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / (1 << 30)),
        "driver": target.driver_version,
        "driver_cuda": target.newest_cuda,
        "gpus": target.gpu_facts() if starts_driver else None,
        "variables": {name: _abbreviate_home(value) for name, value in variables.items()},
    }


def _abbreviate_home(value: str) -> str:
    """Write the home folder as "~" in a list of paths. LD_PRELOAD may separate them by spaces."""
    home = os.path.expanduser("~").rstrip(os.sep)
    if not home:
        return value
    separators = re.escape(f"{os.pathsep} ")
    at_start_of_entry = (
        rf"(?<![^{separators}]){re.escape(home)}(?![^{separators}{re.escape(os.sep)}])"
    )
    return re.sub(at_start_of_entry, "~", value)


def package_facts(package: Package) -> dict[str, Any]:
    """Describe a package, and its native files as they are on disk."""
    files = list(map(_file_facts, package.files))
    return {"name": package.name, "version": package.version, "files": files}


def _file_facts(file: RecordedFile) -> dict[str, Any]:
    size = os.path.getsize(file.path) if os.path.isfile(file.path) else None
    try:
        build_id = headers.read(file.path).build_id()
    except BadBinary:
        build_id = None
    return {"path": file.relative, "size": size, "build_id": build_id}
