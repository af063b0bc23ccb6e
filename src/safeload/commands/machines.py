"""The machine that an environment is judged for: this one, or one that the user has named."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from ..catalog.search import is_stub
from ..catalog.vendors.nvidia import driver, gpus
from ..catalog.vendors.nvidia.gpus import Gpu
from ..engine.choice import driver as driver_child
from ..engine.request import parse_timeout
from ..engine.verdict import Verdict
from ..steps.health import DriverStatus
from ..system import headers


class Machine:
    """A driver and some GPUs. Raises ValueError for a name that is unknown.

    With either argument, nothing of this machine counts, and what is not named is unknown.
    """

    def __init__(
        self,
        gpu_names: Sequence[str] = (),
        driver_version: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self.timeout = timeout  # for the start of a driver. None is the default
        self.is_named = bool(gpu_names) or driver_version is not None
        self._named_gpus = list(map(gpus.parse_gpu, gpu_names))
        self._named_driver = None if driver_version is None else str(driver_version).strip()
        self._named_cuda = (
            None if self._named_driver is None else gpus.newest_cuda_of(self._named_driver)
        )

    @cached_property
    def driver_path(self) -> str | None:
        """The driver that the system loader finds, which may be a stub."""
        return None if self.is_named else driver.library()

    @cached_property
    def driver_version(self) -> str | None:
        """The driver's version, if it is known."""
        return self._named_driver if self.is_named else driver.version()

    @cached_property
    def newest_cuda(self) -> str | None:
        """The newest CUDA that the driver runs, such as "12.6"."""
        if self.driver_path:
            return driver_child.ask(self.driver_path, driver.NEWEST_CUDA_CALL)
        return ".".join(map(str, self._named_cuda)) if self._named_cuda else None

    @cached_property
    def start(self) -> Verdict | None:
        """The verdict on starting this machine's driver in a child."""
        path = self.driver_path
        if path is None or is_stub(path) or headers.try_read(path) is None:
            return None
        return driver_child.start(path, parse_timeout(self.timeout))

    @cached_property
    def gpus(self) -> list[Gpu]:
        """The GPUs, with those of one model once."""
        status = (self.start.reply(DriverStatus) if self.start else None) or DriverStatus()
        seen = [Gpu(each.name, each.major * 10 + each.minor) for each in status.devices]
        return list(dict.fromkeys([*self._named_gpus, *seen]))

    def gpu_facts(self) -> list[dict[str, str]]:
        """Return the GPUs as a report has them."""
        return [
            {"name": each.name, "capability": gpus.capability_of(each.architecture)}
            for each in self.gpus
        ]
