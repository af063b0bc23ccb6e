"""Reports an NVIDIA driver that cannot start, or that is too old for a set of libraries.

`check`, `doctor` and `conflicts` show these faults. A fault never stops a load. The driver's code
runs only in a child.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from ..advice.report import explain
from ..base import files
from ..base.causes import CheckFailed, ChildDeath
from ..base.paths import real as real_path
from ..base.problems import Problem, either
from ..base.text import numbers_in
from ..catalog import describe
from ..catalog.search import is_stub
from ..catalog.vendors.nvidia import driver, libraries, release
from ..engine.choice import driver as driver_child
from ..engine.request import parse_timeout
from ..engine.verdict import Verdict
from ..steps.health import DriverStatus
from ..system import headers, loader
from ..system.binary import BadBinary, Binary
from .machines import Machine

MayRun = Callable[[Binary], bool]  # says whether it is safe to run a file's code in a child

_NIXOS_FOLDER = "/run/opengl-driver/lib"  # programs there have it in their RUNPATH

# The results of cuInit (cuda.h) whose explanation depends on the machine.
_STUB, _NO_DEVICE, _MISMATCH, _NO_FORWARD_COMPATIBILITY = 34, 100, 803, 804
_REINSTALL = "install the driver again, and reboot"
_SEE_KERNEL_LOG = "look for NVRM in dmesg; then reload the nvidia_uvm module, or reboot"
_IF_IT_HANGS = f"if nvidia-smi answers, raise the timeout; else {_SEE_KERNEL_LOG}"
# The other results that occur in practice, each with its meaning and its fix.
_RESULTS = {
    2: ("is out of memory", "free some memory, or raise the limit on the address space"),
    3: ("cannot initialise", _SEE_KERNEL_LOG),
    46: (
        "finds the GPU busy or unavailable",
        "check the compute mode, and other users, in nvidia-smi",
    ),
    101: ("is given a GPU that does not exist", "correct CUDA_VISIBLE_DEVICES"),
    304: ("is refused a system call", "let this sandbox or container use /dev/nvidia* and /proc"),
    802: ("finds the system not ready", "start nvidia-fabricmanager, in the driver's own version"),
    805: ("cannot reach the MPS daemon", "start that daemon, or unset CUDA_MPS_PIPE_DIRECTORY"),
    999: ("meets an unknown error", _SEE_KERNEL_LOG),
}
_NVIDIA_ON_PCI, _DISPLAY_CLASS = b"0x10de", b"0x03"
_WSL_DEVICE, _WSL_DRIVER = "/dev/dxg", "/usr/lib/wsl/lib/libcuda.so.1"


def of_machine(machine: Machine, binaries: Sequence[Binary]) -> Iterator[Problem]:
    """Check that a machine's driver starts, and that it can run `binaries`."""
    yield from too_old(machine, release.first_of_each_major(binaries))
    path = machine.driver_path
    if path:
        yield from filter(None, [_installed_drivers_fault(path, machine.start)])
    if path and loader.resolve(driver.SONAME) is None and os.path.dirname(path) != _NIXOS_FOLDER:
        fault = "is not where the system loader looks, so opening it by name fails"
        yield _problem(path, fault, loader.how_to_add(os.path.dirname(path)), "warning")

    # Some programs open the driver by the name that is meant for linking.
    for_linking = None if machine.is_named else loader.resolve("libcuda.so")
    if for_linking and is_stub(for_linking) and not (path and is_stub(path)):
        yield _stub_fault(for_linking)._replace(severity="warning")


def _installed_drivers_fault(path: str, start: Verdict | None) -> Problem | None:
    try:
        headers.read(path)
    except BadBinary as error:
        return _problem(path, error.cause.detail, _REINSTALL)
    return _start_fault(start, path) if start else _stub_fault(path)


def of_process(machine: Machine, binaries: Sequence[Binary], may_run: MayRun) -> Iterator[Problem]:
    """Check that each driver among `binaries` starts, and that it can run the other libraries.

    If there is no driver among them, or if the machine is a named one, the machine's driver counts.
    """
    drivers = [] if machine.is_named else libraries.named(binaries, "cuda")
    for library in drivers[:1] if driver.is_wsl_pair(drivers) else drivers:
        # The only sure test is cuInit in a child, which is slow. So a driver is started only if its
        # file's name has no version, or has another version than the kernel's module.
        version = driver.version_of(library.path)
        may_mismatch = version is None or driver.kernel_version() not in (None, version)
        if is_stub(library.path):
            yield _stub_fault(library.path)
        elif may_mismatch and may_run(library):
            start = driver_child.start(library.path, parse_timeout(machine.timeout))
            yield from filter(None, [_start_fault(start, library.path)])
        # A newer library may be a forward compatibility package, so only an older one is a fault.
        elif version and numbers_in(version) < numbers_in(driver.kernel_version() or ""):
            yield from filter(None, [_result_fault(_MISMATCH, library.path)])
    loaded = drivers[0].path if drivers else None
    may_ask = all(map(may_run, drivers[:1]))
    yield from too_old(machine, release.first_of_each_major(binaries), loaded, may_ask)


def too_old(
    machine: Machine,
    by_major: Mapping[int, Binary],
    loaded: str | None = None,
    may_ask: bool = True,
) -> Iterator[Problem]:
    """Report each file whose CUDA major is too new for a `loaded` driver, or for the machine's."""
    ask = partial(driver_child.ask, is_worth_a_child=lambda: may_ask)
    for major, binary in by_major.items():
        path = loaded or machine.driver_path
        if machine.is_named:
            old_driver = driver.version_too_old_for(major, machine.driver_version)
        else:
            old_driver = driver.too_old_for(major, ask, path)
        if old_driver:
            paths = (binary.path, path) if path else (binary.path,)
            headline = f"{old_driver} is too old for CUDA {major}"
            fact = f"{describe(binary)} is for CUDA {major}"
            upgrade = f"upgrade the driver to branch {driver.first_branch(major)} or later"
            fixes = either(upgrade, "install packages for an older CUDA")
            yield Problem("driver", "error", paths, headline, (fact,), fixes)


def _problem(path: str, fault: str, advice: str, severity: str = "error") -> Problem:
    return Problem(
        "driver", severity, (path,), f"the driver {fault}", (real_path(path),), either(advice)
    )


# The meaning and the fix of each way in which a driver fails to start.


def _start_fault(verdict: Verdict, path: str) -> Problem | None:
    """Explain the verdict on a child's call of cuInit. Return None if nothing is wrong."""
    cause = verdict.cause
    if isinstance(cause, ChildDeath):
        when = "in cuInit" if cause.check else "while loading it"
        advice = _IF_IT_HANGS if cause.status == "timeout" else _REINSTALL
        return _problem(path, f"cannot start: the child {cause.ending} {when}", advice)
    if isinstance(cause, CheckFailed):  # on Windows, ctypes catches a crash in a call
        return _problem(path, f"cannot start: {cause.detail} in cuInit", _REINSTALL)
    if cause:
        return _problem(path, f"does not load: {explain(verdict).headline}", _REINSTALL)
    result = (verdict.reply(DriverStatus) or DriverStatus()).result
    problem = _result_fault(result, path) if result else None
    return problem.with_facts(f"cuInit gives {result}") if problem else None


def _result_fault(result: int, path: str) -> Problem | None:
    if result == _STUB:
        return _stub_fault(path)
    if result == _MISMATCH:
        fault = f"does not fit the kernel's module ({driver.kernel_version() or 'unknown'})"
        is_compatibility_package = f"compat{os.sep}" in real_path(path)
        reboot = "" if is_compatibility_package else "reboot if the driver has been upgraded; else "
        return _problem(path, fault, reboot + _take_off_path(path))
    if result == _NO_FORWARD_COMPATIBILITY:
        fault = "is a compatibility package, and this GPU cannot use one"
        return _problem(path, fault, _take_off_path(path))
    if result == _NO_DEVICE:
        return _no_device_fault(path)
    unknown = "cannot start", "look that result up in cuda.h, and run nvidia-smi"
    return _problem(path, *_RESULTS.get(result, unknown))


def _stub_fault(path: str) -> Problem:
    """Explain a stub that the loader finds instead of the driver."""
    return _problem(path, "is only a stub for linking against", _take_off_path(path))


def _no_device_fault(path: str) -> Problem | None:
    """Explain a driver that sees no GPU. On a machine that has none, that is no fault."""
    has_wsl_gpu = os.path.exists(_WSL_DEVICE) and os.path.exists(_WSL_DRIVER)
    if not has_wsl_gpu and not _has_gpu_on_bus():
        return None
    if has_wsl_gpu and files.identity(path) != files.identity(_WSL_DRIVER):
        advice = "put /usr/lib/wsl/lib first on LD_LIBRARY_PATH"
        return _problem(path, "sees no GPU, and hides WSL's own driver", advice)
    # CUDA reads the list up to its first invalid entry, and any working machine has a GPU 0.
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if first_visible != "0":
        fault = "sees no GPU, because CUDA_VISIBLE_DEVICES hides them"
        return _problem(path, fault, "unset it, if that is not meant", "warning")
    advice = "load the nvidia kernel module; in a container, also give it access to the GPU"
    return _problem(path, "sees no GPU, although this machine has one", advice)


def _has_gpu_on_bus() -> bool:
    for device in files.expand("/sys/bus/pci/devices", "*"):
        vendor, kind = (files.contents(os.path.join(device, name)) for name in ("vendor", "class"))
        if vendor.startswith(_NVIDIA_ON_PCI) and kind.startswith(_DISPLAY_CLASS):
            return True
    return bool(files.listing("/proc/driver/nvidia/gpus"))


def _take_off_path(path: str) -> str:
    return f"take {os.path.dirname(path)} off the library path"
