"""The catalog entries of NVIDIA's libraries, and lookups that return only those."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .... import catalog
from ....system.binary import Binary


class NvidiaEntry(catalog.Entry):
    """An entry, with the facts that only NVIDIA's own rules use."""

    is_coupled: bool = True
    in_toolkit: bool = False
    numbered_as_cuda: bool = False  # libcublas.so.13 belongs to CUDA 13
    majors: tuple[tuple[int, int], ...] = ()  # otherwise, known (soname number, CUDA major) pairs
    interposes: bool = False  # in global scope it would capture other libraries' calls
    linux_only: bool = False
    is_optional: bool = False  # its package does not install everything that it needs


def _library(name: str, package: str, prefix: str = "", **facts: Any) -> NvidiaEntry:
    if "call" in facts:
        facts["version_call"] = facts.pop("call")
    return NvidiaEntry(name, package, symbol_prefix=prefix or name, **facts)


def _toolkit(name: str, package: str = "", **facts: Any) -> NvidiaEntry:
    facts.setdefault("numbered_as_cuda", True)
    return _library(name, package or name.lower(), in_toolkit=True, **facts)


def _math(name: str, package: str = "", **facts: Any) -> NvidiaEntry:
    """Describe a math library of the toolkit. Its soname number is not the CUDA major."""
    facts.setdefault("call", ("property", f"{name}GetProperty"))
    return _toolkit(name, package, numbered_as_cuda=False, **facts)


def _product(name: str, package: str, style: str = "", **facts: Any) -> NvidiaEntry:
    """Describe a library outside the toolkit. `package` is its wheel, without the "-cuNN"."""
    if style == "property":
        facts["call"] = style, f"{name}GetProperty"
    elif style:
        facts["call"] = style, f"{name}GetVersion"
    return _library(name, package, **facts)


def _part(name: str, package: str, family: str, **facts: Any) -> NvidiaEntry:
    return NvidiaEntry(name, package, family=family, is_part=True, **facts)


_CUFFT = ((10, 11), (11, 12), (12, 13))
# These take the place of cudnnOpsVersionCheck, which would make a context on the first GPU.
_CUDNN_STAMPS = (("cudnn_graph", "cudnn_graph_version"), ("cudnn_ops", "cudnn_ops_infer_version"))
_NPP = ("nppial", "nppicc", "nppidei", "nppif", "nppig", "nppim", "nppist", "nppisu", "nppitc")
_QUANTUM = ("cutensornet", "cudensitymat", "cupauliprop")

# fmt: off
TOOLKIT = (
    _toolkit("cudart", call=("thousands", "cudaRuntimeGetVersion"), prefix="cuda"),
    _toolkit("nvrtc", call=("pair", "nvrtcVersion"), family="nvrtc"),
    _toolkit("nvJitLink", call=("pair", "nvJitLinkVersion")),
    _toolkit("nvfatbin", call=("pair", "nvFatbinVersion")),
    _toolkit("nvvm", numbered_as_cuda=False, files=("nvvm", "nvvm70")),
    _toolkit("cublas", call=("property", "cublasGetProperty"), family="cublas"),
    _toolkit("cublasLt", "cublas", call=("property", "cublasLtGetProperty"), family="cublas"),
    _toolkit("nvblas", "cublas", prefix="dgemm", interposes=True),
    _math("cufft", majors=_CUFFT),
    _math("cufftw", "cufft", call=None, prefix="fftw", majors=_CUFFT),
    _math("curand"),
    _math("cusolver", majors=((12, 13),)),
    _math("cusolverMg", "cusolver", call=None, majors=((12, 13),)),
    _math("cusparse", late=("nvJitLink",), majors=((11, 11),)),
    _toolkit("nvjpeg", call=("property", "nvjpegGetProperty")),
    _math("cufile", call=("thousands", "cuFileGetVersion"), undeclared=("librt.so.1",),
          linux_only=True),
    _toolkit("cupti", family="cupti"),
    _toolkit("cudla", numbered_as_cuda=False, is_optional=True),
    _toolkit("nppc", "npp", call=("pointer", "nppGetLibVersion"), prefix="npp"),
    *[_toolkit(name, "npp", prefix="npp") for name in (*_NPP, "npps")],
)
_PRODUCTS = (
    _product("cudnn", "nvidia-cudnn", "property", cuda_call="cudnnGetCudartVersion",
             stamped_parts=_CUDNN_STAMPS, family="cudnn", variable="CUDNN_PATH"),
    _product("nccl", "nvidia-nccl", "packed", variable="NCCL_HOME", linux_only=True),
    _product("cutensor", "cutensor", "returned", cuda_call="cutensorGetCudartVersion"),
    _product("cutensorMg", "cutensor"),
    _product("cutensorMp", "cutensor", linux_only=True, is_optional=True),
    _product("cublasmp", "nvidia-cublasmp", linux_only=True),
    _product("cufftMp", "nvidia-cufftmp", call=("property", "cufftGetProperty"), prefix="cufft",
             late=("nvshmem_host",), deepbind=True, linux_only=True),
    _product("cusolverMp", "nvidia-cusolvermp", linux_only=True),
    _product("cudss", "nvidia-cudss"),  # its version call would start the driver
    _product("cusparseLt", "nvidia-cusparselt", "property"),
    _product("mathdx", "nvidia-libmathdx", call=("triple", "mathdxGetVersionEx")),
    _product("nvshmem_host", "nvidia-nvshmem", prefix="nvshmem", linux_only=True),
    _product("nvpl_fftw", "nvpl-fft", prefix="fftw", linux_only=True),
    _product("custatevec", "custatevec", "property", linux_only=True),
    _product("custabilizer", "custabilizer", linux_only=True),
    *[_product(name, name, "returned", linux_only=True) for name in _QUANTUM],
)
_DRIVER = (
    _library("cuda", "", prefix="cu", files=("cuda", "nvcuda"), is_driver=True),
    _library("nvml", "", files=("nvidia-ml", "nvml"), is_driver=True),
    _library("nvcudla", "", prefix="cudla", linux_only=True, is_driver=True),
)
LIBRARIES = (*TOOLKIT, *_PRODUCTS, *_DRIVER)

PARTS = (
    _part("nvrtc-builtins", "nvrtc", family="nvrtc", numbered_as_cuda=True),
    _part("nvperf_", "cupti", family="cupti"),
    _part("cudnn_graph", "nvidia-cudnn", family="cudnn", late=("cublasLt", "nvrtc")),
    _part("cudnn_", "nvidia-cudnn", family="cudnn"),
)
# fmt: on


def by_name(name: str) -> NvidiaEntry | None:
    """Look one of NVIDIA's libraries up by its catalog name."""
    return _if_nvidia(catalog.by_name(name))


def by_file_name(file_name: str) -> NvidiaEntry | None:
    """Look one of NVIDIA's libraries or parts up by the name of one of its files."""
    return _if_nvidia(catalog.by_file_name(file_name))


def entry_of(binary: Binary) -> NvidiaEntry | None:
    """Return a file's entry, if the file is NVIDIA's."""
    return _if_nvidia(catalog.entry_of(binary))


def named(binaries: Iterable[Binary], name: str) -> list[Binary]:
    """Return the binaries that are the library with this catalog name."""
    entry = by_name(name)
    return [binary for binary in binaries if entry_of(binary) is entry]


def _if_nvidia(entry: catalog.Entry | None) -> NvidiaEntry | None:
    return entry if isinstance(entry, NvidiaEntry) else None
