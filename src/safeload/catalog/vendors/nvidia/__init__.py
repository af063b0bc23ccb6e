"""NVIDIA's CUDA toolkit, the products built on it, and the driver."""

from __future__ import annotations

from ....system.binary import Binary
from ... import Entry, Vendor
from ...packages import Package
from . import driver, layouts, libraries, release, rules, wheels


class Nvidia(Vendor):
    """Connects the modules of this package to the catalog."""

    entries = (*libraries.LIBRARIES, *libraries.PARTS)
    layout = layouts.LAYOUT
    is_searched_for_every_name = True
    variable_prefixes = ("CUDA", "CUBLAS", "CUDNN", "CUFILE", "NCCL_", "NVIDIA_", "NVSHMEM_")

    install_advice = staticmethod(wheels.install_advice)
    is_wheel_of = staticmethod(wheels.is_wheel_of)
    binding_conflicts = staticmethod(rules.binding_conflicts)
    process_conflicts = staticmethod(rules.process_conflicts)
    installation_version = staticmethod(release.manifest_version)
    cuda_of = staticmethod(release.cuda_of)
    driver_too_old_for = staticmethod(driver.too_old_for)

    def driver(self) -> tuple[str | None, str | None]:
        """Return the version of the kernel's module, and the path of libcuda."""
        return driver.kernel_version(), driver.library()

    def ships(self, package: Package, entry: Entry) -> bool:
        """Accept only NVIDIA's own packages. PyTorch and conda's cudatoolkit bundle libraries."""
        product = entry.package.removeprefix("nvidia-").removeprefix("lib")
        return package.key.startswith("nvidia-") or (bool(product) and product in package.key)

    def file_version(self, binary: Binary, entry: Entry) -> str | None:
        """Read the file's name, except where NVIDIA's numbers are not versions."""
        if entry.family == "cupti" or entry.name == "nvvm":
            return None
        version = super().file_version(binary, entry)
        if version is None and entry.name == "nvJitLink":
            return release.nvjitlink_version(binary)
        return version

    def release_order(self, entry: Entry, numbers: tuple[int, ...]) -> tuple[int, ...]:
        """Put CUPTI's two numbering schemes in one order."""
        return release.cupti_order(numbers) if entry.name == "cupti" else numbers
