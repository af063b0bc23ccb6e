"""Where NVIDIA's wheels, installers and archives put libraries, headers and tools."""

from __future__ import annotations

import os
import sys

from ... import Layout

_WINDOWS = sys.platform == "win32"

# Numbered folders sort first, so nvidia/cu13 comes before CUDA 12's nvidia/cublas.
_WHEEL_ROOTS = (
    "nvidia/*",
    "nvidia/cublasmp/cu*",
    "nvidia/cufftmp/cu*",
    "cutensor",
    "cuquantum",
    "cusparselt",
    "nvpl",
    "cutlass_library/source",
)

FOLDERS: dict[str, tuple[str, ...]]  # under a root, by the kind of file
SYSTEM_ROOTS: tuple[str, ...]  # where a distribution's packages put headers and tools
_USUAL_ROOTS: tuple[str, ...]
_DRIVER_FOLDERS: tuple[str, ...]

if sys.platform == "win32":
    _ARCH, _WHEEL_ARCH = ("arm64", "arm64") if "(ARM64)" in sys.version else ("x64", "x86_64")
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
    SYSTEM_ROOTS = ()
    _USUAL_ROOTS = (
        "NVIDIA GPU Computing Toolkit/CUDA/v*",
        "NVIDIA/CUDNN/v*",
        "NVIDIA Corporation/Nsight *",
    )
    _DRIVER_FOLDERS = ()
else:
    _MACHINE = os.uname().machine
    _MULTIARCH = f"{_MACHINE}-linux-gnu"
    _TARGETS = [f"targets/{_MACHINE}-linux"]
    if _MACHINE == "aarch64":
        _TARGETS.append("targets/sbsa-linux")
    _LIB = ("lib64", "lib", *[f"{target}/lib" for target in _TARGETS], "build/lib")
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
    SYSTEM_ROOTS = ("/usr", "/usr/local")
    _USUAL_ROOTS = ("usr/local/cuda", "usr/local/cuda-*", "opt/cuda")
    _DRIVER_FOLDERS = ("/usr/lib/wsl/lib", "/usr/local/nvidia/lib64", "/run/opengl-driver/lib")

LAYOUT = Layout(
    folders=FOLDERS["library"],
    variables=("CUDA_PATH", "CUDA_HOME"),
    wheel_roots=_WHEEL_ROOTS,
    usual_roots=_USUAL_ROOTS,
    landmark="cudart",
    driver_folders=_DRIVER_FOLDERS,
)


# What NVIDIA ships besides shared libraries. Each name maps to the file to look for.


def _named_alike(*names: str) -> dict[str, str]:
    return {name: f"{name}.h" for name in names}


TOOLKIT_HEADERS = {
    **_named_alike("cublas", "cufft", "curand", "cusparse", "npp", "nvjpeg", "nvrtc", "nvvm"),
    **({} if _WINDOWS else _named_alike("cufile", "cudla")),
    "cccl": "cuda/std/version",
    "cudart": "cuda_runtime.h",
    "cusolver": "cusolverDn.h",
    "nvcc": "fatbinary_section.h",
    "nvfatbin": "nvFatbin.h",
    "nvjitlink": "nvJitLink.h",
    "profiler": "cuda_profiler_api.h",
}
_OTHER_HEADERS = {
    **_named_alike("cupti", "cudnn", "nccl", "nvshmem", "cutensor", "cudss", "cublasmp"),
    **_named_alike("cusolverMp", "cusparseLt", "cufftMp", "cutensornet", "cudensitymat"),
    **_named_alike("cupauliprop", "custabilizer", "custatevec", "cufile", "cudla"),
    "cute": "cute/tensor.hpp",
    "cutlass": "cutlass/cutlass.h",
    "mathdx": "libmathdx.h",
}
_BINARIES = (
    *("nvcc", "ptxas", "nvdisasm", "cuobjdump", "nvprune", "fatbinary", "bin2c", "nvlink"),
    *("cuda-gdb", "cuda-gdbserver", "compute-sanitizer"),
    *("nvprof", "nsys", "nsight-sys", "ncu", "nsight-compute"),
)
_STATIC = ("cudadevrt", "cudart_static", *(() if _WINDOWS else ("cufft_static",)))
_DEVICE_CODE = () if _WINDOWS else ("nccl_device", "nvshmem_device")

# By kind, then by name: the file names to try, as patterns for `files.expand`.
FILES: dict[str, dict[str, tuple[str, ...]]] = {
    "headers": {name: (file,) for name, file in (TOOLKIT_HEADERS | _OTHER_HEADERS).items()},
    "binary": {name: (f"{name}.bat", f"{name}.exe") if _WINDOWS else (name,) for name in _BINARIES},
    "static": {name: (f"{name}.lib" if _WINDOWS else f"lib{name}.a",) for name in _STATIC},
    "bitcode": {"device": ("libdevice.*.bc",), **{n: (f"lib{n}.bc",) for n in _DEVICE_CODE}},
}

_LIBRARY_NAMES = {"nvshmem": "nvshmem_host", "npp": "nppc"}


def library_of(name: str) -> str:
    """Return the catalog name of the library that a header or a static library comes with."""
    product = name.removesuffix("_device").removesuffix("_static")
    return _LIBRARY_NAMES.get(product, product)
