"""NVIDIA's CUDA toolkit, the products built on it, and the driver."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ....base.results import Conflict
from ....system.binary import Binary, Binding
from ... import Entry, ImporterOf, MayRun, Vendor
from ...packages import Package
from . import driver, layouts, libraries, release


class Nvidia(Vendor):
    """Connects the modules of this package to the catalog."""

    entries = (*libraries.LIBRARIES, *libraries.PARTS)
    layout = layouts.LAYOUT
    is_searched_for_every_name = True

    def install_advice(self, entry: Entry, name: str, cuda: int | None) -> str:
        """Name the driver, the toolkit's component or the product's wheel."""
        from . import wheels

        return wheels.install_advice(entry, name, cuda)

    def is_wheel_of(self, package: str, entry: Entry) -> bool:
        """Compare the names, whatever the CUDA major."""
        from . import wheels

        return wheels.is_wheel_of(package, entry)

    def binding_conflicts(
        self, bindings: Sequence[Binding], importer_of: ImporterOf
    ) -> Iterable[Conflict]:
        """Find dependencies of another major, of another release, or too old."""
        if not any(libraries.entry_of(provider) for _, provider in bindings):
            return ()
        from . import rules

        return rules.binding_conflicts(bindings, importer_of)

    def process_conflicts(self, binaries: Sequence[Binary], may_run: MayRun) -> Iterable[Conflict]:
        """Find a driver that does not fit, and libraries that may not work together."""
        from . import rules

        return rules.process_conflicts(binaries, may_run)

    def are_companions(self, copies: Sequence[Binary]) -> bool:
        """Accept the two files that make up the driver under WSL."""
        from ....commands import driver_faults

        return driver_faults.is_wsl_pair(copies)

    def ships(self, package: Package, entry: Entry) -> bool:
        """Accept NVIDIA's own packages. PyTorch and conda's cudatoolkit only bundle libraries."""
        product = entry.package.removeprefix("nvidia-").removeprefix("lib")
        return package.key.startswith("nvidia-") or (bool(product) and product in package.key)

    def installation_version(self, binary: Binary, entry: Entry) -> str | None:
        """Read a toolkit's version.json."""
        return release.manifest_version(binary, entry)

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

    def cuda_of(self, binary: Binary) -> int | None:
        """Read the major from a file's name, dependencies, package or toolkit."""
        return release.cuda_of(binary)

    def driver_too_old_for(self, cuda: int, may_ask: Callable[[], bool]) -> str | None:
        """Go by the driver's file name, or else by what the driver says in a child."""
        return driver.too_old_for(cuda, driver.library(), may_ask)
