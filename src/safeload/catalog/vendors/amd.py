"""AMD's ROCm libraries."""

from __future__ import annotations

from .. import AddWheel, Entry, Layout, Vendor

_MATH = ("blas", "fft", "rand", "solver", "sparse")


class Amd(Vendor):
    """Finds ROCm's libraries under ROCM_PATH and /opt/rocm.

    No entry has a version call, because HIP's would start the GPU runtime.
    ROCm's file names carry the version.
    """

    entries = (
        Entry("amdhip64", package="hip-runtime-amd"),
        Entry("hiprtc", package="hip-runtime-amd"),
        Entry("hsa-runtime64", package="hsa-rocr"),
        Entry("amd_comgr", package="comgr"),
        Entry("hipblaslt", package="hipblaslt"),
        Entry("MIOpen", package="miopen-hip"),
        Entry("rccl", package="rccl"),
        *[Entry(f"roc{name}", package=f"roc{name}") for name in _MATH],
        *[Entry(f"hip{name}", package=f"hip{name}") for name in _MATH],
    )
    layout = Layout(
        folders=("lib", "lib64", "bin"),
        variables=("ROCM_PATH",),
        usual_roots=("opt/rocm", "opt/rocm-*"),
    )

    def install_advice(self, entry: Entry, name: str, cuda: int | None, add: AddWheel) -> str:
        """Name ROCm's package, and the variable for an existing installation."""
        return f"install ROCm's package {entry.package}, or set ROCM_PATH to an installation"
