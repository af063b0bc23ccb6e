"""Whether the driver can serve a set of libraries. This is only reported, and stops no load."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence

from ..._util import files, paths
from ..._util.versions import numbers_in
from ...binary import Binary
from ...catalog import describe
from ...causes import CheckFailed, ChildDeath
from ...explain import explain
from ...results import Conflict
from ...search.folder import is_stub
from ...system import loader
from . import driver, driver_calls, libraries, release

_STUB, _NO_DEVICE, _MISMATCH, _NO_FORWARD_COMPATIBILITY = 34, 100, 803, 804
_REINSTALL = "install the driver again, and reboot"
_SEE_KERNEL_LOG = "look for NVRM in dmesg; then reload the nvidia_uvm module, or reboot"
# The other results of cuInit that machines give (cuda.h), each with its meaning and its fix.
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
_HIDDEN = ("sees no GPU, because CUDA_VISIBLE_DEVICES hides them", "unset it, if that is not meant")
_NVIDIA_ON_PCI, _DISPLAY_CLASS = b"0x10de", b"0x03"
_WSL_DEVICE, _WSL_DRIVER = "/dev/dxg", "/usr/lib/wsl/lib/libcuda.so.1"

Advice = tuple[str, str]  # what is wrong, in words that follow the driver's name; and the fix


def of_machine(binaries: Sequence[Binary] = ()) -> Iterator[Conflict]:
    """Start this machine's driver in a child, and say whether it can run some libraries."""
    path = driver.library()
    # Unlike the search, the system loader would take a stub.
    own = loader.try_read(path) if path else None
    others = [each for each in binaries if own is None or each.identity != own.identity]
    yield from conflicts([own, *others] if own else others, lambda library: True, always_start=True)

    for_linking = loader.resolve("libcuda.so")  # some programs open the driver by this name
    if for_linking and is_stub(for_linking) and not (path and is_stub(path)):
        problem, remedy = _stub(for_linking)
        yield Conflict("driver", "warning", (for_linking,), f"{for_linking} {problem}", remedy)


def conflicts(
    binaries: Sequence[Binary], may_run: Callable[[Binary], bool], always_start: bool = False
) -> Iterator[Conflict]:
    """Yield a conflict for a driver that cannot start, or that is too old.

    Without `always_start`, a driver is started only if its file's name leaves a doubt.
    """
    drivers = libraries.named(binaries, "cuda")
    for library in drivers[:1] if is_wsl_pair(drivers) else drivers:
        version, kernel = driver.version_of(library.path), driver.kernel_version()
        is_in_doubt = version is None or kernel not in (None, version)
        advice = _why_not(library, (always_start or is_in_doubt) and may_run(library))
        if advice:
            # A user who hides every GPU may mean to.
            severity = "warning" if advice is _HIDDEN else "error"
            message = f"{describe(library)} {advice[0]}"
            yield Conflict("driver", severity, (library.path,), message, advice[1])

    path = drivers[0].path if drivers else driver.library()
    for major, binary in release.first_of_each_major(binaries).items():
        too_old = driver.too_old_for(major, path, lambda: all(map(may_run, drivers[:1])))
        if too_old:
            branch = driver.BRANCHES.get(major, f"{max(driver.BRANCHES.values())} or later")
            yield Conflict(
                "driver",
                "error",
                tuple(each.path for each in (binary, *drivers[:1])),
                f"{describe(binary)} is for CUDA {major}, which driver {too_old} cannot run",
                f"upgrade the driver to branch {branch}, or install packages for an older CUDA",
            )


def is_wsl_pair(copies: Sequence[Binary]) -> bool:
    """Say whether these are WSL's shim and the real driver, which the shim loads."""
    return len(copies) == 2 and any("/wsl/drivers/" in paths.real(each.path) for each in copies)


def _why_not(library: Binary, starts: bool) -> Advice | None:
    """Say why a driver cannot start, if it cannot."""
    path = library.path
    if is_stub(path):
        return _stub(path)
    if not starts:
        # A library that is newer than the kernel's module may be forward compatibility.
        version, kernel = driver.version_of(path), driver.kernel_version()
        is_older = version and kernel and numbers_in(version) < numbers_in(kernel)
        return _mismatch(path) if is_older else None

    verdict = driver_calls.start(path)
    if isinstance(verdict.cause, ChildDeath):
        when = "in cuInit" if verdict.cause.check else "while loading it"
        return f"cannot start: the child {verdict.cause.fate} {when}", _REINSTALL
    if isinstance(verdict.cause, CheckFailed):  # on Windows, ctypes catches a crash in a call
        return f"cannot start: {verdict.cause.detail} in cuInit", _REINSTALL
    if not verdict.passed:
        return f"does not load: {explain(verdict).problem}", _REINSTALL
    result = int(driver_calls.answer_of(verdict) or 0)
    advice = _advice_for(result, path) if result else None
    if advice is None or advice is _HIDDEN:
        return advice
    return f"{advice[0]} (cuInit gives {result})", advice[1]


def _advice_for(result: int, path: str) -> Advice | None:
    if result == _STUB:
        return _stub(path)
    if result == _MISMATCH:
        return _mismatch(path)
    if result == _NO_FORWARD_COMPATIBILITY:
        return "is a compatibility package, and this GPU cannot use one", _take_off_path(path)
    if result == _NO_DEVICE:
        return _no_device(path)
    return _RESULTS.get(
        result, ("cannot start", "look that result up in cuda.h, and run nvidia-smi")
    )


def _stub(path: str) -> Advice:
    return "is a stub for linking against, not the driver", _take_off_path(path)


def _mismatch(path: str) -> Advice:
    problem = f"does not fit the kernel's driver ({driver.kernel_version() or 'unknown'})"
    if "compat" in os.path.dirname(paths.real(path)):
        return problem, _take_off_path(path)
    return problem, f"reboot if the driver has been upgraded; else {_take_off_path(path)}"


def _no_device(path: str) -> Advice | None:
    """Explain a driver that sees no GPU. On a machine that has none, that is no fault."""
    has_wsl_gpu = os.path.exists(_WSL_DEVICE) and os.path.exists(_WSL_DRIVER)
    if not has_wsl_gpu and not _has_gpu_on_bus():
        return None
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return _HIDDEN
    if has_wsl_gpu and files.identity(path) != files.identity(_WSL_DRIVER):
        remedy = "remove the Linux driver, or put /usr/lib/wsl/lib first on LD_LIBRARY_PATH"
        return "sees no GPU, and hides WSL's own driver", remedy
    remedy = "load the nvidia kernel module; in a container, also give it access to the GPU"
    return "sees no GPU, although this machine has one", remedy


def _has_gpu_on_bus() -> bool:
    for device in files.expand("/sys/bus/pci/devices", "*"):
        vendor, kind = (files.contents(os.path.join(device, name)) for name in ("vendor", "class"))
        if vendor.startswith(_NVIDIA_ON_PCI) and kind.startswith(_DISPLAY_CLASS):
            return True
    return bool(files.listing("/proc/driver/nvidia/gpus"))


def _take_off_path(path: str) -> str:
    return f"take {os.path.dirname(path)} off the library path, or remove the file"
