"""Where NVIDIA's files lie: the roots of installations, and the folders inside a root.

One set of folders serves wheels, conda, installers and archives. Patterns are `files.expand`'s.
"""

from __future__ import annotations

import os
import sys

from .._util import files, paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

TOOLKIT_VARIABLES = ("CUDA_PATH", "CUDA_HOME")
# Under an entry of sys.path. Numbered folders sort first, so nvidia/cu13 precedes CUDA 12's.
WHEEL_ROOTS = (
    "nvidia/*",
    "nvidia/cublasmp/cu*",
    "nvidia/cufftmp/cu*",
    "cutensor",
    "cuquantum",
    "cusparselt",
    "nvpl",
    "cutlass_library/source",
)

if sys.platform == "win32":
    _ARCH, _WHEEL_ARCH = ("arm64", "arm64") if "(ARM64)" in sys.version else ("x64", "x86_64")
    CONDA_ROOT = "Library"
    FOLDERS = {
        "library": (
            *(f"bin/{_ARCH}", f"bin/{_WHEEL_ARCH}", "bin", f"bin/1*/{_ARCH}", "bin/1*"),
            *(f"nvvm/bin/{_ARCH}", "nvvm/bin", f"extras/CUPTI/lib/{_ARCH}", "extras/CUPTI/lib64"),
            *(f"lib/{_ARCH}", "lib", "lib/1*"),
        ),
        "headers": (
            *(f"include/targets/{_ARCH}/cccl", f"include/targets/{_ARCH}", "include/cccl"),
            *("include", "include/1*", "nvvm/include", "extras/CUPTI/include"),
        ),
        "binary": (
            *("bin", f"bin/{_ARCH}", f"bin/{_WHEEL_ARCH}", "compute-sanitizer"),
            *("", "target-windows-*", "host-windows-*"),  # Nsight's own installers
        ),
        "static": (f"lib/{_ARCH}", "lib"),
        "bitcode": ("nvvm/libdevice", "lib"),
    }
    DRIVER_FOLDERS: tuple[str, ...] = ()
    SYSTEM_ROOTS: tuple[str, ...] = ()

    def _usual_places() -> tuple[str, tuple[str, ...]]:
        products = ("NVIDIA/CUDNN/v*", "NVIDIA Corporation/Nsight *")
        root = os.environ.get("PROGRAMFILES", "C:\\Program Files")
        return root, ("NVIDIA GPU Computing Toolkit/CUDA/v*", *products)

else:
    _MACHINE = os.uname().machine
    _TARGETS = [f"targets/{_MACHINE}-linux", *["targets/sbsa-linux"] * (_MACHINE == "aarch64")]
    _LIB = ("lib64", "lib", *[f"{target}/lib" for target in _TARGETS], "build/lib")
    _MULTIARCH = f"{_MACHINE}-linux-gnu"
    CONDA_ROOT = ""
    FOLDERS = {
        "library": (*_LIB, "nvvm/lib64", "extras/CUPTI/lib64", f"lib/{_MULTIARCH}"),
        "headers": (
            *[f"{target}/include{sub}" for target in _TARGETS for sub in ("/cccl", "")],
            *("include/cccl", "include", "nvvm/include", "extras/CUPTI/include", "build/include"),
            *(f"include/{_MULTIARCH}", "include/nvshmem_*"),
        ),
        "binary": ("bin",),
        "static": (*_LIB, f"lib/{_MULTIARCH}"),
        "bitcode": ("nvvm/libdevice", *_LIB),
    }
    DRIVER_FOLDERS = ("/usr/lib/wsl/lib",)
    SYSTEM_ROOTS = ("/usr", "/usr/local")

    def _usual_places() -> tuple[str, tuple[str, ...]]:
        return "/", ("usr/local/cuda", "usr/local/cuda-*", "opt/cuda")


def _existing(root: str, patterns: tuple[str, ...]) -> Iterator[str]:
    return (path for p in patterns for path in files.expand(root, p) if os.path.isdir(path))


def usual_roots() -> Iterator[str]:
    return _existing(*_usual_places())


def wheel_roots(site: str) -> Iterator[str]:
    return _existing(site, WHEEL_ROOTS)


def folders(root: str, kind: str = "library") -> Iterator[str]:
    return _existing(root, FOLDERS[kind])


def root_of(library: str) -> str | None:
    """The root of the installation that holds a library, if its folder is a known one."""
    folder = os.path.dirname(library)
    return min(_parents(folder, FOLDERS["library"]), key=len, default=None)


def site_of(root: str) -> str | None:
    """The site-packages that holds a root, if it is a wheel's."""
    # An unpacked archive may be called "cutensor" too, so ask for a sign of an installer.
    sites = _parents(root, WHEEL_ROOTS)
    is_nvidia = "nvidia" in root.split(os.sep)[-3:-1]
    return next((s for s in sites if is_nvidia or any(files.expand(s, "*.dist-info"))), None)


def roots_around(library: str) -> list[str]:
    """The roots of a library's installation: its own, then the other wheels beside it."""
    root = root_of(library) or root_of(paths.real(library))
    if root is None:
        return []
    site = site_of(root)
    return list(dict.fromkeys([root, *(wheel_roots(site) if site else ())]))


def _parents(path: str, patterns: tuple[str, ...]) -> Iterator[str]:
    """`path` without its ending, for each pattern that fits the ending."""
    for pattern in patterns:
        parent = path
        for part in reversed(os.path.normcase(pattern).replace(os.sep, "/").split("/")):
            parent, name = os.path.split(parent)
            name = os.path.normcase(name)
            if name != part and not (part.endswith("*") and name.startswith(part[:-1])):
                break
        else:
            yield parent
