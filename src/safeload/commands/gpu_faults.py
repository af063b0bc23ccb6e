"""Finds the packages whose GPU code does not fit a machine, from the headers of their files.

A library may have kernels for single GPUs beside its general ones, and a package may have a file
for each GPU or each CUDA. So a file is usable if any of its kernels is, and a package is usable if
any of its files is. That can miss a fault, but it raises no false alarm.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from .. import catalog
from ..advice.packages import first_and_count
from ..base.problems import Fixes, Problem, either
from ..base.text import listed, numbers_in
from ..catalog import installers, requirements
from ..catalog.packages import Package
from ..catalog.vendors.nvidia import gpus, libraries, release
from ..catalog.vendors.nvidia.gpus import Fit, Gpu
from ..system import fatbin, headers
from ..system.binary import BadBinary, Binary
from ..system.fatbin import GpuTarget
from . import driver_faults
from .machines import Machine

_KERNEL_BYTES = 8192  # nvcc gives a source file with no kernel an entry of up to about 6,000
_DECIDING_FILES = ("libcudnn_ops", "cudnn_ops")  # cuDNN's other parts keep code that it dropped
_CELLS = {Fit.NONE: "no code", Fit.PTX_TOO_NEW: "PTX, too new", Fit.PTX: "PTX", Fit.CUBIN: "cubin"}


@dataclass(frozen=True)
class _Kernels:
    """The targets of one package's kernels, by file."""

    package: Package
    by_file: Mapping[Binary, frozenset[GpuTarget]]

    @classmethod
    def read(cls, package: Package, paths: Iterable[str]) -> _Kernels:
        by_file = {}
        for binary in filter(None, map(headers.try_read, paths)):
            try:
                real = [
                    container
                    for container in fatbin.containers(binary)
                    if any(size >= _KERNEL_BYTES for _, size in container)
                ]
            except BadBinary:  # that file may be the one that fits, so there is no verdict
                return cls(package, {})
            if real:
                by_file[binary] = frozenset(target for each in real for target, _ in each)
        deciding = {
            each: by_file[each] for each in by_file if each.name.startswith(_DECIDING_FILES)
        }
        return cls(package, deciding or by_file)

    @property
    def targets(self) -> set[GpuTarget]:
        return {target for targets in self.by_file.values() for target in targets}

    def describe(self) -> str:
        """Say which GPUs the package has code for."""

        def names(is_ptx: bool) -> list[str]:
            chosen = {each[:2] for each in self.targets if bool(each.ptx) == is_ptx}
            return [gpus.capability_of(number) + suffix for number, suffix in sorted(chosen)]

        parts = [
            f"{kind} for {' '.join(names(is_ptx))}"
            for kind, is_ptx in (("code", False), ("PTX", True))
            if names(is_ptx)
        ]
        return f"{self.package} has {', and '.join(parts)}"


class GpuCheck:
    """Compares some files of some packages with a machine."""

    def __init__(self, machine: Machine, paths: Mapping[Package, Sequence[str]]) -> None:
        self._machine, self._paths = machine, paths

    @classmethod
    def of_packages(cls, machine: Machine, packages: Iterable[Package]) -> GpuCheck:
        """Return the check of all the files of some packages."""
        return cls(machine, {each: [file.path for file in each.files] for each in packages})

    @classmethod
    def of_files(cls, machine: Machine, paths: Iterable[str]) -> GpuCheck:
        """Return the check of the files that a process has loaded."""
        by_package = defaultdict(list)
        for path in paths:
            if owner := catalog.owner_of_path(path):
                by_package[owner.package].append(path)
        return cls(machine, by_package)

    @cached_property
    def _kernels(self) -> list[_Kernels]:
        """The packages that have kernels. NVIDIA's come last, since others have brought them in."""
        read = [_Kernels.read(package, paths) for package, paths in self._paths.items()]
        with_kernels = [each for each in read if each.by_file]
        return sorted(with_kernels, key=lambda each: each.package.key.startswith("nvidia-"))

    def problems(self) -> Iterator[Problem]:
        """Yield at most one problem of each kind for each GPU. No driver starts without a need."""
        if not (self._machine.is_named or self._machine.driver_path):
            return
        yield from self._static_runtimes()
        cpu_builds = [each for each in self._paths if requirements.build_of(each) == "cpu"]
        if not (self._kernels or cpu_builds):
            return
        for gpu in self._machine.gpus:
            yield from self._problems_for(gpu)
        if cpu_builds and self._machine.gpus:
            headline = f"a build for the CPU does not use the {self._machine.gpus[0]}"
            facts, names = (listed(cpu_builds),), tuple(each.name for each in cpu_builds)
            yield Problem("gpu-code", "note", (), headline, facts, (), names)

    def table(self) -> list[list[str]]:
        """Return a heading and a row for each package, if there are several GPUs."""
        if len(self._machine.gpus) < 2 or not self._kernels:
            return []
        rows = [
            [
                str(each.package),
                *[_CELLS[self._fit(each.targets, gpu)] for gpu in self._machine.gpus],
            ]
            for each in self._kernels
        ]
        return [["PACKAGE", *map(str, self._machine.gpus)], *rows]

    def _fit(self, targets: Iterable[GpuTarget], gpu: Gpu) -> Fit:
        newest_cuda = numbers_in(self._machine.newest_cuda or "") or None
        return max(gpus.fit_of(target, gpu, newest_cuda) for target in targets)

    def _static_runtimes(self) -> Iterator[Problem]:
        """Report a package whose every file is for a CUDA major that the driver cannot run."""
        for kernels in self._kernels:
            majors = {
                binary: release.cuda_of(binary) or gpus.cuda_major_of(targets) or 0
                for binary, targets in kernels.by_file.items()
            }
            oldest = min(majors, key=majors.__getitem__)
            if majors[oldest] and not libraries.entry_of(oldest):  # those are judged by name
                for problem in driver_faults.too_old(self._machine, {majors[oldest]: oldest}):
                    yield problem._replace(packages=(kernels.package.name,))

    def _problems_for(self, gpu: Gpu) -> Iterator[Problem]:
        fits = [(each, self._fit(each.targets, gpu)) for each in self._kernels]
        if lacking := [each for each, fit in fits if fit == Fit.NONE]:
            facts = [each.describe() for each in lacking]
            yield _problem("error", lacking, "no code", gpu, facts, _other_builds(lacking, gpu))

        for is_whole_package in (True, False):
            blocked = [
                _Kernels(each.package, files)
                for each, fit in fits
                if (fit == Fit.PTX_TOO_NEW) == is_whole_package
                and (files := self._files_with(Fit.PTX_TOO_NEW, each, gpu))
            ]
            if blocked:
                yield self._ptx_too_new("error" if is_whole_package else "warning", blocked, gpu)

        if compiled := [each for each, fit in fits if fit == Fit.PTX]:
            facts = ["The driver compiles PTX at the first call, which can take minutes"]
            yield _problem("note", compiled, "only PTX", gpu, facts, ())

    def _files_with(
        self, fit: Fit, kernels: _Kernels, gpu: Gpu
    ) -> dict[Binary, frozenset[GpuTarget]]:
        return {file: each for file, each in kernels.by_file.items() if self._fit(each, gpu) == fit}

    def _ptx_too_new(self, severity: str, blocked: Sequence[_Kernels], gpu: Gpu) -> Problem:
        files = {file: targets for each in blocked for file, targets in each.by_file.items()}
        needed = max(
            min(each.ptx for each in targets if each.ptx and self._fit([each], gpu))
            for targets in files.values()
        )
        fact = "The PTX is version {}.{}, ".format(*needed)
        fact += f"and the driver is for CUDA {self._machine.newest_cuda}"
        facts = [fact, f"That concerns {listed(file.path for file in files)}"]
        fixes = either(f"upgrade the driver to {gpus.branch_for(needed)}")
        return _problem(severity, blocked, "PTX that is too new", gpu, facts, fixes)


def _problem(
    severity: str,
    kernels: Sequence[_Kernels],
    lack: str,
    gpu: Gpu,
    facts: Sequence[str],
    fixes: Fixes,
) -> Problem:
    subject = first_and_count([str(each.package) for each in kernels])
    headline = f"{subject} {'have' if kernels[1:] else 'has'} {lack} for the GPU {gpu}"
    paths = tuple(file.path for each in kernels for file in each.by_file)
    names = tuple(each.package.name for each in kernels)
    how = f"{lack} for {gpus.capability_of(gpu.architecture)}"  # so another GPU's fault is new
    return Problem("gpu-code", severity, paths, headline, tuple(facts), fixes, names, how)


def _other_builds(lacking: Sequence[_Kernels], gpu: Gpu) -> Fixes:
    """Say what to get instead. The first package stands for those that it has brought in."""
    name, number = lacking[0].package.name, gpu.architecture
    from_source = f"build {name} from source for sm_{number}, if its source is public"
    if number < min(target.architecture for target in lacking[0].targets):
        is_dropped = number < gpus.OLDEST_IN_CUDA_13
        cuda = ", for CUDA 12 or older" if is_dropped else ""
        return either(f"install an older release or build of {name}{cuda}", from_source)
    first_cuda = gpus.FIRST_CUDA_FOR.get(number)
    cuda = f", built for CUDA {first_cuda} or later" if first_cuda else ""
    return either(f"install a release of {name} that has code for this GPU{cuda}", from_source)


def compiler_mismatches(installed: Sequence[Package]) -> Iterator[Problem]:
    """Warn if nvvm is newer than the ptxas beside it, which then refuses nvvm's PTX."""
    by_key = {package.key: package for package in installed}
    nvvm, nvcc = by_key.get("nvidia-nvvm"), by_key.get("nvidia-cuda-nvcc")
    if nvvm and nvcc and numbers_in(nvvm.version)[:2] > numbers_in(nvcc.version)[:2]:
        wanted = "=={}.{}.*".format(*numbers_in(nvcc.version))
        yield Problem(
            "mixed-release",
            "warning",
            tuple(file.path for file in nvvm.files),
            f"{nvvm} is newer than the ptxas of {nvcc}",
            ("ptxas refuses the PTX of a newer nvvm, so nvcc cannot compile a kernel",),
            either(installers.change_version(nvvm, wanted)),
            (nvvm.name, nvcc.name),
        )
