"""NVIDIA's libraries.

File names follow from the name, on both systems and for releases to come: "cublas" is
libcublas.so.N and cublas64_N.dll. Dependencies are read from the files, so only those that a
file does not declare stand here.
"""

from __future__ import annotations

import os

from .._util import paths
from .._util.record import Record
from ..system import loader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..binary import Binary


class Entry(Record):
    name: str
    kind: str  # "toolkit", "product", "driver", or "part" of another library
    package: str  # the toolkit's component, or the product's wheel without its "-cuNN"
    call: tuple[str, str] | None = None  # a style from `health`, and the version function
    cuda_call: str | None = None  # returns the CUDA version that it was built with
    self_check: str | None = None  # returns 0 if its parts fit together
    prefix: str = ""  # of its exports, if that is not its name
    files: tuple[str, ...] = ()  # the stems of its files, if that is not its name
    numbered_as_cuda: bool = False  # libcublas.so.13 belongs to CUDA 13
    majors: tuple[tuple[int, int], ...] = ()  # else, known pairs of its number and CUDA's
    family: str | None = None  # files of one family must come from one release
    late: tuple[str, ...] = ()  # catalog libraries that it opens while running
    undeclared: tuple[str, ...] = ()  # system libraries that it uses without saying so
    variable: str | None = None  # names its installation
    deepbind: bool = False
    interposes: bool = False  # in global scope it would capture other libraries' calls
    linux_only: bool = False
    is_optional: bool = False  # its package does not install what it needs

    @property
    def stems(self) -> tuple[str, ...]:
        return self.files or (self.name,)

    def owns(self, symbol: str) -> bool:
        return symbol.lstrip("_").lower().startswith((self.prefix or self.name).lower())


def _toolkit(name: str, package: str = "", **facts: Any) -> Entry:
    facts.setdefault("numbered_as_cuda", True)
    return Entry(name, "toolkit", package or name.lower(), **facts)


def _math(name: str, package: str = "", **facts: Any) -> Entry:
    """These number their files in their own way."""
    facts.setdefault("call", ("property", f"{name}GetProperty"))
    return _toolkit(name, package, numbered_as_cuda=False, **facts)


def _product(name: str, package: str, style: str = "", **facts: Any) -> Entry:
    if style:
        facts["call"] = style, name + ("GetProperty" if style == "property" else "GetVersion")
    return Entry(name, "product", package, **facts)


_CUFFT = ((10, 11), (11, 12), (12, 13))
_NPP = ("nppial", "nppicc", "nppidei", "nppif", "nppig", "nppim", "nppist", "nppisu", "nppitc")
_QUANTUM = ("cutensornet", "cudensitymat", "cupauliprop")

# fmt: off
LIBRARIES = (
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
    _toolkit("nppc", "npp", call=("npp", "nppGetLibVersion"), prefix="npp"),
    *[_toolkit(name, "npp", prefix="npp") for name in (*_NPP, "npps")],

    _product("cudnn", "nvidia-cudnn", "property", cuda_call="cudnnGetCudartVersion",
             self_check="cudnnOpsVersionCheck", family="cudnn", variable="CUDNN_PATH"),
    _product("nccl", "nvidia-nccl", "packed", variable="NCCL_HOME", linux_only=True),
    _product("cutensor", "cutensor", "returned", cuda_call="cutensorGetCudartVersion"),
    _product("cutensorMg", "cutensor"),
    _product("cutensorMp", "cutensor", linux_only=True, is_optional=True),
    _product("cublasmp", "nvidia-cublasmp", linux_only=True),
    _product("cufftMp", "nvidia-cufftmp", call=("property", "cufftGetProperty"), prefix="cufft",
             late=("nvshmem_host",), deepbind=True, linux_only=True),
    _product("cusolverMp", "nvidia-cusolvermp", linux_only=True),
    _product("cudss", "nvidia-cudss", "property"),
    _product("cusparseLt", "nvidia-cusparselt", "property"),
    _product("mathdx", "nvidia-libmathdx", call=("triple", "mathdxGetVersionEx")),
    _product("nvshmem_host", "nvidia-nvshmem", prefix="nvshmem", linux_only=True),
    _product("nvpl_fftw", "nvpl-fft", prefix="fftw", linux_only=True),
    _product("custatevec", "custatevec", "property", linux_only=True),
    _product("custabilizer", "custabilizer", linux_only=True),
    *[_product(name, name, "returned", linux_only=True) for name in _QUANTUM],

    Entry("cuda", "driver", "", prefix="cu", files=("cuda", "nvcuda")),
    Entry("nvml", "driver", "", files=("nvidia-ml", "nvml")),
    Entry("nvcudla", "driver", "", prefix="cudla", linux_only=True),
)

# Files that a library opens while running, each named by the start of its stem.
PARTS = (
    Entry("nvrtc-builtins", "part", "nvrtc", family="nvrtc", numbered_as_cuda=True),
    Entry("nvperf_", "part", "cupti", family="cupti"),
    Entry("cudnn_graph", "part", "nvidia-cudnn", family="cudnn", late=("cublasLt", "nvrtc")),
    Entry("cudnn_", "part", "nvidia-cudnn", family="cudnn"),
)
# fmt: on

_BY_NAME = {entry.name.lower(): entry for entry in LIBRARIES}
_BY_STEM = {loader.name_key(stem): entry for entry in LIBRARIES for stem in entry.stems}


def by_name(name: str) -> Entry | None:
    return _BY_NAME.get(name.lower())


def by_file_name(file_name: str) -> Entry | None:
    name = loader.parse_name(file_name)
    for stem in name.stems if name else ():
        if stem in _BY_STEM:
            return _BY_STEM[stem]
        for part in PARTS:
            if stem.startswith(part.name) and "." not in stem:  # not libnvrtc-builtins.alt.so
                return part
    return None


def entry_of(binary: Binary) -> Entry | None:
    return by_file_name(binary.soname or os.path.basename(binary.path))


def release_order(file_name: str) -> tuple[int, ...]:
    """Sorts the files of one library, oldest first."""
    name = loader.parse_name(file_name)
    if not name or "cupti" not in name.stems or not name.numbers:
        return name.numbers if name else ()
    # CUPTI went by year until CUDA 13.4, and by CUDA's major since. 2022.4 came with CUDA 12.
    first = name.numbers[0]
    if first < 2000:
        return first, 1, *name.numbers[1:]
    return 11 + (name.numbers >= (2022, 4)) + (name.numbers >= (2025, 3)), 0, *name.numbers


def is_stub(path: str) -> bool:
    """A stub has the real library's name and exports, and is only for linking against."""
    return os.path.basename(os.path.dirname(paths.real(path))) == "stubs"


def impostor(binary: Binary, entry: Entry) -> str | None:
    """Why a file cannot be the library that it is named for, if it cannot."""
    if entry.kind == "part":
        return None
    renamed = binary.soname not in (None, os.path.basename(binary.path))
    if renamed and entry_of(binary) is not entry:
        return f"is not {entry.name}: it calls itself {binary.soname}"
    if not any(map(entry.owns, binary.exports())):
        return f"is not {entry.name}: it exports no {entry.prefix or entry.name}* function"
    return None
