"""Whether the driver can serve a set of libraries. This is only reported, and stops no load."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence

from ..._util import paths
from ..._util.versions import numbers_in
from ...binary import BadBinary, Binary
from ...catalog import describe
from ...results import Conflict
from ...search.folder import is_stub
from ...system import loader
from . import driver, driver_advice, driver_calls, libraries, release
from .driver_advice import Advice

_NIXOS_FOLDER = "/run/opengl-driver/lib"  # programs there have it in their RUNPATH


def of_machine(binaries: Sequence[Binary] = ()) -> Iterator[Conflict]:
    """Start this machine's driver in a child, and say whether it can run some libraries."""
    path = driver.library()  # unlike the search, this would take a stub, as the system loader does
    if path is None:
        yield from conflicts(binaries, lambda library: True)
    else:
        yield from _of_driver_at(path, binaries)

    for_linking = loader.resolve("libcuda.so")  # some programs open the driver by this name
    if for_linking and is_stub(for_linking) and not (path and is_stub(path)):
        advice = driver_advice.for_stub(for_linking)._replace(severity="warning")
        yield _conflict(for_linking, for_linking, advice)


def _of_driver_at(path: str, binaries: Sequence[Binary]) -> Iterator[Conflict]:
    try:
        own = loader.read(path)
    except BadBinary as error:
        yield Conflict("driver", "error", (path,), str(error), driver_advice.REINSTALL)
        return
    others = [each for each in binaries if each.identity != own.identity]
    yield from conflicts([own, *others], lambda library: True, always_start=True)

    folder = os.path.dirname(path)
    if loader.resolve(driver.SONAME) is None and folder != _NIXOS_FOLDER:
        problem = "is not where the system loader looks, so opening it by name fails"
        yield _conflict(path, path, Advice(problem, loader.how_to_add(folder), "warning"))


def _conflict(path: str, description: str, advice: Advice) -> Conflict:
    message = f"{description} {advice.problem}"
    return Conflict("driver", advice.severity, (path,), message, advice.remedy)


def conflicts(
    binaries: Sequence[Binary], may_run: Callable[[Binary], bool], always_start: bool = False
) -> Iterator[Conflict]:
    """Yield a conflict for a driver that cannot start, or that is too old.

    Without `always_start`, a driver is started only if its file's name leaves a doubt.
    """
    drivers = libraries.named(binaries, "cuda")
    for library in drivers[:1] if is_wsl_pair(drivers) else drivers:
        advice = _startup_problem(library, may_run, always_start)
        if advice:
            yield _conflict(library.path, describe(library), advice)

    path = drivers[0].path if drivers else driver.library()
    for major, binary in release.first_of_each_major(binaries).items():
        too_old = driver.too_old_for(major, path, lambda: all(map(may_run, drivers[:1])))
        if too_old:
            branch = driver.BRANCHES.get(major, f"{max(driver.BRANCHES.values())} or later")
            yield Conflict(
                "driver",
                "error",
                tuple(each.path for each in (binary, *drivers[:1])),
                f"{describe(binary)} is for CUDA {major}, which {too_old} cannot run",
                f"upgrade the driver to branch {branch}, or install packages for an older CUDA",
            )


def is_wsl_pair(copies: Sequence[Binary]) -> bool:
    """Say whether these are WSL's shim and the real driver, which the shim loads."""
    return len(copies) == 2 and any("/wsl/drivers/" in paths.real(each.path) for each in copies)


def _startup_problem(
    library: Binary, may_run: Callable[[Binary], bool], always_start: bool
) -> Advice | None:
    path = library.path
    if is_stub(path):
        return driver_advice.for_stub(path)
    version, kernel = driver.version_of(path), driver.kernel_version()
    is_in_doubt = version is None or kernel not in (None, version)
    if (always_start or is_in_doubt) and may_run(library):
        return driver_advice.for_start(driver_calls.start(path), path)
    # A library that is newer than the kernel's module may be forward compatibility.
    is_older = version and kernel and numbers_in(version) < numbers_in(kernel)
    return driver_advice.for_mismatch(path) if is_older else None
