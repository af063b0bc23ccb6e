"""The names of NVIDIA's wheels, which differ by CUDA major."""

from __future__ import annotations

import re

from .... import catalog
from ....base.problems import Fix, Fixes, either
from ...packages import normalise
from . import release
from .libraries import NvidiaEntry

_FIRST_WITH_WHEELS, _FIRST_WITHOUT_SUFFIX = 11, 13
# The toolkit's components whose wheel is not "nvidia-" and the component's name.
_WHEELS = {"cudart": "cuda-runtime", "nvrtc": "cuda-nvrtc", "cupti": "cuda-cupti"}
_FOR_EVERY_MAJOR = ("nvpl-fft",)  # a CPU library
_NUMBERED_BY_RELEASE = ("cudnn", "cutensor")  # libcudnn.so.8 is in release 8 only


def install_advice(
    entry: catalog.Entry, name: str, cuda: int | None, add: catalog.AddWheel
) -> Fixes:
    """Say how to install the driver, a component of the toolkit, or a separate product.

    If `name` is a file name whose number implies a CUDA major, that major overrides `cuda`.
    """
    assert isinstance(entry, NvidiaEntry)
    if entry.is_driver:
        return either("install the NVIDIA driver; in a container, also give it access to the GPU")
    numbers = catalog.release_order(name)
    cuda_of_number = dict(entry.majors).get(numbers[0]) if numbers else None
    cuda = release.cuda_in_name(name) or cuda_of_number or cuda
    if _is_component(entry):
        advice = _component_advice(entry, cuda, add, is_numbered=bool(numbers))
        return either(advice, "set CUDA_PATH to a toolkit")

    is_pinned = numbers and entry.package.endswith(_NUMBERED_BY_RELEASE)
    pin = f"=={numbers[0]}.*" if is_pinned else ""
    advice = f"install the {entry.package}{pin} wheel for your CUDA"
    if entry.package in _FOR_EVERY_MAJOR:
        advice = add(entry.package)
    elif cuda and cuda >= _FIRST_WITH_WHEELS:
        advice = add(f"{entry.package}-cu{cuda}{pin}")
    return either(advice, "name its folder in SAFELOAD_PATH")


def _component_advice(
    entry: NvidiaEntry, cuda: int | None, add: catalog.AddWheel, is_numbered: bool
) -> str | Fix:
    if cuda is None and is_numbered:  # the newest wheel may have another number
        return f"install the {_wheel_name(entry)} wheel for your CUDA"
    if cuda is None:
        return add(f"cuda-toolkit[{entry.package}]")
    if cuda < _FIRST_WITH_WHEELS:
        return f"install CUDA {cuda}, which has no wheels"
    if cuda >= _FIRST_WITHOUT_SUFFIX:
        return add(f"cuda-toolkit[{entry.package}]=={cuda}.*")
    if entry.name == "cudla":
        return f"install cuDLA with CUDA {cuda}, which has no wheel for it"
    wheel = "nvidia-cuda-nvcc" if entry.name == "nvvm" else _wheel_name(entry)
    return add(f"{wheel}-cu{cuda}")


def is_wheel_of(package: str, entry: catalog.Entry) -> bool:
    """Say whether a distribution is a library's wheel, for any CUDA major."""
    name = re.sub(r"-cu\d+$", "", normalise(package))
    return isinstance(entry, NvidiaEntry) and name == _wheel_name(entry)


def _wheel_name(entry: NvidiaEntry) -> str:
    if _is_component(entry):
        return f"nvidia-{_WHEELS.get(entry.package, entry.package)}"
    return entry.package


def _is_component(entry: NvidiaEntry) -> bool:
    return entry.in_toolkit or (entry.is_part and not entry.package.startswith("nvidia-"))
