"""Intel's oneMKL, oneTBB and OpenMP runtime."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence

from ... import catalog
from ...base.problems import Fixes, Problem, either
from ...system import loader
from ...system.binary import Binary
from .. import AddWheel, Entry, Layout, Vendor

_INTEL_OPENMP = ("iomp5", "iomp5md")
_LLVM_OPENMP = ("omp", "omp140", "omp140.x86_64", "omp140.aarch64")

# Before oneAPI 2024, each product had folders of its own, for one processor and one compiler.
if sys.platform == "win32":
    _FOLDERS = ("bin", "Library/bin", "redist/intel64")
    _OLD_FOLDERS = ("redist/intel64/vc14", "windows/redist/intel64_win/compiler")
else:
    _FOLDERS = ("lib", "lib/intel64")
    _OLD_FOLDERS = ("lib/intel64/gcc*", "linux/compiler/lib/intel64_lin")


class Intel(Vendor):
    """Finds Intel's libraries in pip's wheels, in conda and in oneAPI installations."""

    entries = (
        Entry(
            "mkl",
            package="mkl",
            files=("mkl_rt", "mkl_rt.2", "mkl_rt.3"),  # a DLL has its number in its stem
            version_call=("text-buffer", "MKL_Get_Version_String"),
        ),
        Entry(
            "tbb",
            package="tbb",
            files=("tbb", "tbb12"),
            variable="TBBROOT",
            version_call=("text", "TBB_runtime_version"),
        ),
        Entry("iomp5", package="intel-openmp", files=_INTEL_OPENMP, variable="CMPLR_ROOT"),
    )
    layout = Layout((*_FOLDERS, *_OLD_FOLDERS), variables=("MKLROOT",), wheels_use_prefix=True)
    variable_prefixes = ("MKL_", "KMP_", "TBB_")

    def install_advice(self, entry: Entry, name: str, cuda: int | None, add: AddWheel) -> Fixes:
        """Name the wheel, and the variable for an existing installation."""
        variable = entry.variable or "MKLROOT"
        return either(add(entry.package), f"set {variable} to an installation")

    def process_conflicts(self, binaries: Sequence[Binary]) -> Iterator[Problem]:
        """Warn if Intel's and LLVM's OpenMP runtimes are both loaded."""
        intel, llvm = _first_named(binaries, _INTEL_OPENMP), _first_named(binaries, _LLVM_OPENMP)
        if intel and llvm:
            yield catalog.warning(
                "openmp",
                [intel, llvm],
                "Intel's and LLVM's OpenMP runtimes are both loaded, "
                "and the second to start may abort",
                "install packages that agree on one runtime",
                "for MKL, set MKL_THREADING_LAYER=GNU",
            )


def _first_named(binaries: Sequence[Binary], stems: Sequence[str]) -> Binary | None:
    for binary in binaries:
        name = loader.parse_name(os.path.basename(binary.path))
        if name and any(stem in stems for stem in name.stems):
            return binary
    return None
