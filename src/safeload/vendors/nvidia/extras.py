"""What NVIDIA ships besides shared libraries. Each name maps to the file that marks it."""

from __future__ import annotations

import sys

_WINDOWS = sys.platform == "win32"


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
