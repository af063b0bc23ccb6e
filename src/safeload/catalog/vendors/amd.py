"""AMD's ROCm libraries, as TheRock builds them: in wheels, in system packages and in archives."""

from __future__ import annotations

import sys

from ...base import files
from ...base.problems import Fixes, either
from .. import AddWheel, Entry, Layout, Vendor

# By the wheel, and then by the system package.
_LIBRARIES = {
    "rocm-sdk-core": {
        "amdrocm-runtime": ("amdhip64", "hiprtc", "hsa-runtime64", "amd_comgr"),
        "amdrocm-amdsmi": ("amd_smi",),
        "amdrocm-base": ("rocm_smi64",),
        "amdrocm-profiler-base": ("roctx64",),
        "amdrocm-decode": ("rocdecode",),
        "amdrocm-jpeg": ("rocjpeg",),
    },
    "rocm-sdk-libraries": {
        "amdrocm-blas": ("rocblas", "hipblas", "hipblaslt", "hipsparselt"),
        "amdrocm-fft": ("rocfft", "hipfft"),
        "amdrocm-rand": ("rocrand", "hiprand"),
        "amdrocm-solver": ("rocsolver", "hipsolver"),
        "amdrocm-sparse": ("rocsparse", "hipsparse"),
        "amdrocm-dnn": ("MIOpen",),
        "amdrocm-rccl": ("rccl",),
    },
}
_WHEELS = {package: wheel for wheel, packages in _LIBRARIES.items() for package in packages}


class Amd(Vendor):
    """Finds ROCm's libraries in the rocm-sdk wheels, under ROCM_PATH, and where ROCm installs.

    No entry has a version call, because HIP's would start the GPU runtime. A wheel's version is
    ROCm's, and not a library's. So only a file's name gives a version.
    """

    entries = tuple(
        Entry(name, package)
        for packages in _LIBRARIES.values()
        for package, names in packages.items()
        for name in names
    )
    layout = Layout(
        folders=("lib", "lib64", "bin"),
        variables=("ROCM_PATH", "HIP_PATH"),
        wheel_roots=("_rocm_sdk_core*", "_rocm_sdk_libraries*"),  # a GPU family may follow
        usual_roots=("opt/rocm", "opt/rocm/core", "opt/rocm/core-*", "opt/rocm-*", "AMD/ROCm/*"),
    )
    variable_prefixes = ("AMD_", "HIP_", "HIPBLAS", "HSA_", "MIOPEN_", "ROCBLAS_", "ROCM_", "ROCR_")

    def install_advice(self, entry: Entry, name: str, cuda: int | None, add: AddWheel) -> Fixes:
        """Name the wheel and the package. There is no command, since only AMD hosts those."""
        source = f"the wheel {_WHEELS[entry.package]}"
        if sys.platform != "win32":
            source += f" or the package {entry.package}"
        return either(f"install {source} from AMD", "set ROCM_PATH to an installation")

    def is_wheel_of(self, package: str, entry: Entry) -> bool:
        """Accept a wheel for any GPU family."""
        return package.lower().replace("_", "-").startswith(_WHEELS[entry.package])

    def driver(self) -> tuple[str | None, str | None]:
        """Return the version of amdgpu. The kernel's own copy of that module has none."""
        return files.contents("/sys/module/amdgpu/version").decode(errors="replace") or None, None
