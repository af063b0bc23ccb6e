"""NVIDIA's GPUs and drivers, as people name them, and the code that each can run."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import IntEnum

from ....base.record import Record
from ....base.text import numbers_in
from ....system.fatbin import GpuTarget
from .driver import RELEASES

# Patterns for a name in lower case, with spaces for any punctuation. The first match counts.
_CAPABILITIES = (
    (r"gb10|dgx spark", 121),
    (r"rtx ?pro ?\d+|(rtx ?)?50[5-9]0", 120),
    (r"thor", 110),
    (r"g?b300", 103),
    (r"b100|g?b200", 100),
    (r"h100|g?h200|h800|h20", 90),
    (r"ada|(rtx ?)?40[5-9]0d?|l4|l20|l40s?", 89),
    (r"orin", 87),
    (r"rtx ?a\d+|(rtx ?)?(30[5-9]0|2050)|a2|a10g?|a16|a40|a[2456]000", 86),
    (r"a30|a100|a800", 80),
    (r"quadro rtx|titan rtx|(rtx ?)?20[678]0|(gtx ?)?16[356]0|t4g?|t[46]00|t[12]000", 75),
    (r"xavier", 72),
    (r"v100s?|titan v|gv100", 70),
    (r"(gtx? ?)?10[35-8]0|titan xp|p4|p40|p[2456]000", 61),
    (r"g?p100", 60),
    (r"gtx ?9[5-8]0|m40|m60", 52),
    (r"k80", 37),
)
_CAPABILITY = re.compile(r"(?:sm|compute)? ?([3-9]|1[0-9]) ?([0-9])[af]?")

_OLDER_RELEASE = (10, 2)
_PTX_MAJOR_TO_CUDA = 4  # PTX 9 came with CUDA 13
FIRST_CUDA_FOR = {80: "11.0", 86: "11.1", 87: "11.4", 89: "11.8", 90: "11.8", 100: "12.8"}
FIRST_CUDA_FOR |= {103: "12.9", 110: "13.0", 120: "12.8", 121: "12.9"}
OLDEST_IN_CUDA_13 = 75


class Gpu(Record):
    """A GPU. The architecture is 86 for the capability 8.6."""

    name: str
    architecture: int

    def __str__(self) -> str:
        capability = capability_of(self.architecture)
        return self.name if self.name == capability else f"{self.name} ({capability})"


class Fit(IntEnum):
    """What a GPU can do with some code, from the worst to the best."""

    NONE = 0
    PTX_TOO_NEW = 1  # for the driver to compile
    PTX = 2  # which the driver compiles at the first call
    CUBIN = 3


def capability_of(architecture: int) -> str:
    """Write an architecture as a compute capability."""
    return "{}.{}".format(*divmod(architecture, 10))


def parse_gpu(text: str) -> Gpu:
    """Take a capability, or a name as people and nvidia-smi write them. Raises ValueError."""
    words = " ".join(re.findall(r"[a-z0-9]+", text.lower()))
    if capability := _CAPABILITY.fullmatch(words):
        architecture = int(capability[1] + capability[2])
        return Gpu(capability_of(architecture), architecture)
    # A list must not lose a GPU, and a cloud's "a2-highgpu-1g" has an A100.
    is_one_gpu = not re.search(r"[,;/+&]| and |large|gpu-\d", text)
    for pattern, architecture in _CAPABILITIES if is_one_gpu else ():
        if re.search(rf"\b({pattern})(ti|super)?\b", words):
            return Gpu(text.strip(), architecture)
    raise ValueError(
        f"the GPU {text!r} is unknown. Name one GPU at a time, or give the capability that this "
        "prints: nvidia-smi --query-gpu=compute_cap --format=csv"
    )


def newest_cuda_of(driver_version: str) -> tuple[int, ...]:
    """Return the newest CUDA of a driver such as "535.104.05". Raises ValueError."""
    if not re.fullmatch(r"[rR]?\d{3}(\.\d+){0,2}", driver_version):
        raise ValueError(f"{driver_version!r} is not a driver's version, such as 535 or 570.86.10")
    branch = numbers_in(driver_version)[0]
    return max((cuda for cuda in RELEASES if RELEASES[cuda][0] <= branch), default=_OLDER_RELEASE)


def _release_of(ptx: tuple[int, int]) -> tuple[int, ...]:
    """Return the first CUDA that has a version of PTX."""
    usual = ptx[0] + _PTX_MAJOR_TO_CUDA, ptx[1]
    return next((cuda for cuda, (_, version) in RELEASES.items() if version == ptx), usual)


def branch_for(ptx: tuple[int, int]) -> str:
    """Name the first driver that compiles a version of PTX."""
    cuda = _release_of(ptx)
    known = {release: f"branch {branch}" for release, (branch, _) in RELEASES.items()}
    return known.get((cuda[0], cuda[1]), "one for CUDA {}.{}".format(*cuda))


def cuda_major_of(targets: Iterable[GpuTarget]) -> int | None:
    """Return the CUDA major that the PTX shows, also of a file with a static runtime."""
    return max((_release_of(each.ptx)[0] for each in targets if each.ptx), default=None)


def fit_of(target: GpuTarget, gpu: Gpu, newest_cuda: tuple[int, ...] | None) -> Fit:
    """Apply the rules of NVIDIA's programming guide. An unknown driver compiles any PTX."""
    is_same_major = target.architecture // 10 == gpu.architecture // 10
    if target.suffix == "a":
        is_reached = target.architecture == gpu.architecture
    elif target.ptx and not target.suffix:
        is_reached = target.architecture <= gpu.architecture
    else:
        is_reached = is_same_major and target.architecture <= gpu.architecture
    if not is_reached:
        return Fit.NONE
    if target.ptx is None:
        return Fit.CUBIN
    is_too_new = newest_cuda is not None and _release_of(target.ptx) > newest_cuda
    return Fit.PTX_TOO_NEW if is_too_new else Fit.PTX
