"""Reports an NVIDIA driver that cannot start, or that is too old for a set of libraries.

`check`, `doctor` and `conflicts` show these faults. A fault never stops a load. The driver's code
runs only in a child.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from ..advice.report import explain
from ..base import files, paths
from ..base.causes import CheckFailed, ChildDeath
from ..base.problems import Problem, either
from ..base.record import Record
from ..base.text import numbers_in
from ..catalog import describe
from ..catalog.search import is_stub
from ..catalog.vendors.nvidia import driver, libraries, release
from ..engine.choice import driver as driver_child
from ..engine.request import parse_timeout
from ..engine.verdict import Verdict
from ..steps.health import Status
from ..system import headers, loader
from ..system.binary import BadBinary, Binary
from .machines import Machine

MayRun = Callable[[Binary], bool]  # says whether it is safe to run a file's code in a child

_NIXOS_FOLDER = "/run/opengl-driver/lib"  # programs there have it in their RUNPATH

# The results of cuInit (cuda.h) whose explanation depends on the machine.
_STUB, _NO_DEVICE, _MISMATCH, _NO_FORWARD_COMPATIBILITY = 34, 100, 803, 804
_REINSTALL = "install the driver again, and reboot"
_SEE_KERNEL_LOG = "look for NVRM in dmesg; then reload the nvidia_uvm module, or reboot"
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


class _Fault(Record):
    """One fault of a driver."""

    problem: str  # in words that follow the driver's name
    remedy: str
    severity: str = "error"


def machine_conflicts(machine: Machine, binaries: Sequence[Binary]) -> Iterator[Problem]:
    """Check that a machine's driver starts, and that it can run `binaries`."""
    for major, binary in release.first_of_each_major(binaries).items():
        if too_old := machine.too_old_for(major):
            yield too_old_problem(too_old, major, binary, machine.driver_path)
    if machine.is_named:
        return
    path = machine.driver_path
    if path:
        yield from _installed_driver_conflicts(path, machine.start)

    for_linking = loader.resolve("libcuda.so")  # some programs open the driver by this name
    if for_linking and is_stub(for_linking) and not (path and is_stub(path)):
        fault = _stub_fault(for_linking)._replace(severity="warning")
        yield _conflict(for_linking, for_linking, fault)


def _installed_driver_conflicts(path: str, start: Verdict | None) -> Iterator[Problem]:
    try:
        own = headers.read(path)
    except BadBinary as error:
        yield Problem(
            "driver", "error", (path,), "the driver is damaged", (str(error),), either(_REINSTALL)
        )
        return
    if fault := _start_fault(start, path) if start else _stub_fault(path):
        yield _conflict(path, describe(own), fault)

    folder = os.path.dirname(path)
    if loader.resolve(driver.SONAME) is None and folder != _NIXOS_FOLDER:
        problem = "is not where the system loader looks, so opening it by name fails"
        yield _conflict(path, path, _Fault(problem, loader.how_to_add(folder), "warning"))


def conflicts(binaries: Sequence[Binary], may_run: MayRun) -> Iterator[Problem]:
    """Yield a conflict if a driver among `binaries` cannot start, or if the driver is too old.

    The driver must support the CUDA major of each of NVIDIA's libraries among `binaries`. If those
    include no driver, the machine's driver is used for that comparison.
    """
    drivers = libraries.named(binaries, "cuda")
    for library in drivers[:1] if driver.is_wsl_pair(drivers) else drivers:
        fault = _find_fault(library, may_run)
        if fault:
            yield _conflict(library.path, describe(library), fault)

    path = drivers[0].path if drivers else None
    ask = partial(driver_child.ask, is_worth_a_child=lambda: all(map(may_run, drivers[:1])))
    for major, binary in release.first_of_each_major(binaries).items():
        if too_old := driver.too_old_for(major, ask, path):
            yield too_old_problem(too_old, major, binary, path)


def too_old_problem(too_old: str, major: int, binary: Binary, path: str | None) -> Problem:
    """Describe a file whose CUDA major the driver at `path` cannot run."""
    branch = driver.BRANCHES.get(major, f"{max(driver.BRANCHES.values())} or later")
    return Problem(
        "driver",
        "error",
        (binary.path, path) if path else (binary.path,),
        f"{too_old} is too old for CUDA {major}",
        (f"{describe(binary)} is for CUDA {major}",),
        either(f"upgrade the driver to branch {branch}", "install packages for an older CUDA"),
    )


def _conflict(path: str, description: str, fault: _Fault) -> Problem:
    headline = f"the driver {fault.problem}"
    return Problem(
        "driver", fault.severity, (path,), headline, (description,), either(fault.remedy)
    )


def _find_fault(library: Binary, may_run: MayRun) -> _Fault | None:
    """Find out whether a driver library can start.

    The only sure test is to call cuInit in a child, which is slow. So
    that call is made only if the file's name has no version, or has another version than the
    kernel's module. If the file may not run, the two versions alone decide.
    """
    path = library.path
    if is_stub(path):
        return _stub_fault(path)
    version, kernel = driver.version_of(path), driver.kernel_version()
    may_mismatch = version is None or kernel not in (None, version)
    if may_mismatch and may_run(library):
        return _start_fault(driver_child.start(path, parse_timeout(None)), path)
    # A newer library may be a forward compatibility package, so only an older one is a fault.
    is_older = version and kernel and numbers_in(version) < numbers_in(kernel)
    return _mismatch_fault(path) if is_older else None


# The meaning and the remedy of each way in which a driver fails to start.


def _start_fault(verdict: Verdict, path: str) -> _Fault | None:
    """Explain the verdict on a child's call of cuInit. Return None if nothing is wrong."""
    cause = verdict.cause
    if isinstance(cause, ChildDeath):
        when = "in cuInit" if cause.check else "while loading it"
        problem = f"cannot start: the child {cause.ending} {when}"
        if cause.status == "timeout":
            slow = "if nvidia-smi answers, the driver may only be slow, so raise SAFELOAD_TIMEOUT"
            return _Fault(problem, f"{slow}; else {_SEE_KERNEL_LOG}")
        return _Fault(problem, _REINSTALL)
    if isinstance(cause, CheckFailed):  # on Windows, ctypes catches a crash in a call
        return _Fault(f"cannot start: {cause.detail} in cuInit", _REINSTALL)
    if cause:
        return _Fault(f"does not load: {explain(verdict).problem}", _REINSTALL)
    result = (verdict.reply(Status) or Status()).result
    fault = _result_fault(result, path) if result else None
    if fault is None:
        return None
    return fault._replace(problem=f"{fault.problem} (cuInit gives {result})")


def _result_fault(result: int, path: str) -> _Fault | None:
    if result == _STUB:
        return _stub_fault(path)
    if result == _MISMATCH:
        return _mismatch_fault(path)
    if result == _NO_FORWARD_COMPATIBILITY:
        problem = "is a compatibility package, and this GPU cannot use one"
        return _Fault(problem, _take_off_path(path))
    if result == _NO_DEVICE:
        return _no_device_fault(path)
    unknown = "cannot start", "look that result up in cuda.h, and run nvidia-smi"
    return _Fault(*_RESULTS.get(result, unknown))


def _stub_fault(path: str) -> _Fault:
    """Explain a stub that the loader finds instead of the driver."""
    return _Fault("is only a stub for linking against", _take_off_path(path))


def _mismatch_fault(path: str) -> _Fault:
    """Explain a driver library of another version than the kernel's module."""
    problem = f"does not fit the kernel's module ({driver.kernel_version() or 'unknown'})"
    folders = os.path.dirname(paths.real(path)).split(os.sep)
    if any(folder.endswith("compat") for folder in folders):
        return _Fault(problem, _take_off_path(path))
    return _Fault(problem, f"reboot if the driver has been upgraded; else {_take_off_path(path)}")


def _no_device_fault(path: str) -> _Fault | None:
    """Explain a driver that sees no GPU. On a machine that has none, that is no fault."""
    has_wsl_gpu = os.path.exists(_WSL_DEVICE) and os.path.exists(_WSL_DRIVER)
    if not has_wsl_gpu and not _has_gpu_on_bus():
        return None
    if has_wsl_gpu and files.identity(path) != files.identity(_WSL_DRIVER):
        remedy = "put /usr/lib/wsl/lib first on LD_LIBRARY_PATH"
        return _Fault("sees no GPU, and hides WSL's own driver", remedy)
    # CUDA reads the list up to its first invalid entry, and any working machine has a GPU 0.
    first_visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if first_visible != "0":
        problem = "sees no GPU, because CUDA_VISIBLE_DEVICES hides them"
        return _Fault(problem, "unset it, if that is not meant", "warning")
    remedy = "load the nvidia kernel module; in a container, also give it access to the GPU"
    return _Fault("sees no GPU, although this machine has one", remedy)


def _has_gpu_on_bus() -> bool:
    for device in files.expand("/sys/bus/pci/devices", "*"):
        vendor, kind = (files.contents(os.path.join(device, name)) for name in ("vendor", "class"))
        if vendor.startswith(_NVIDIA_ON_PCI) and kind.startswith(_DISPLAY_CLASS):
            return True
    return bool(files.listing("/proc/driver/nvidia/gpus"))


def _take_off_path(path: str) -> str:
    return f"take {os.path.dirname(path)} off the library path"
