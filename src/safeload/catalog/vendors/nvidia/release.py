"""Reads the CUDA major and the version of a file without running it. None means unknown."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence

from .... import catalog
from ....base import files, paths
from ....base.shadows import StandardLibraryFirst
from ....base.text import numbers_in
from ....system.binary import Binary
from ...packages import Owner
from . import libraries
from .layouts import LAYOUT
from .libraries import NvidiaEntry


def cuda_of(binary: Binary) -> int | None:
    """Return the CUDA major that a file was built for. The file may be any vendor's.

    No field of a binary states the major, so it is inferred. The most reliable source comes first:

    1. The file's own name, if the library is numbered as CUDA is: libcublas.so.13.
    2. The names of its dependencies that are so numbered. If they disagree, the major is unknown.
       For a file that is not NVIDIA's, the search ends here.
    3. The conda environment, wheel or folder that holds the file.
    4. For a toolkit library with its own numbering, the catalog: libcufft.so.11 is for CUDA 12.
    5. For a toolkit library, the cudart in the same installation.

    The driver serves every major, so it has none.
    """
    entry = libraries.entry_of(binary)
    if entry and entry.is_driver:
        return None
    own_name = binary.name
    major = cuda_in_name(own_name)
    if major:
        return major
    needed_majors = _majors_in_names(binary.needed)
    if needed_majors or entry is None:
        return _only(needed_majors)
    major = cuda_of_place(binary.path, catalog.owner_of_path(binary.path))
    if major or not entry.in_toolkit:
        return major
    numbers = catalog.release_order(own_name)
    for number, major in entry.majors:
        if numbers[:1] == (number,):
            return major
    return _cuda_of_toolkit(binary.path)


def first_of_each_major(binaries: Sequence[Binary]) -> dict[int, Binary]:
    """Map each CUDA major among NVIDIA's files to the first file that was built for it."""
    first: dict[int, Binary] = {}
    for binary in binaries:
        major = cuda_of(binary) if libraries.entry_of(binary) else None
        if major:
            first.setdefault(major, binary)
    return first


def cuda_of_place(path: str, owner: Owner | None) -> int | None:
    """Return the major that a conda environment, a wheel's name or a folder's name gives."""
    if owner and owner.package.kind == "conda":
        for package in ("cuda-version", "cudatoolkit"):
            for record in files.expand(owner.package.root, f"conda-meta/{package}-*.json"):
                return next(iter(numbers_in(os.path.basename(record))), None)

    labels = []
    if owner and owner.package.kind == "wheel" and owner.is_intact:
        labels.append(owner.package.key.rpartition("-")[2])  # nvidia-cublas-cu12
    _, is_in_wheel, below = path.rpartition(f"{os.sep}nvidia{os.sep}")
    if is_in_wheel:
        labels += below.split(os.sep)[:2]  # nvidia/cu13, or nvidia/cublasmp/cu13
    for label in labels:
        if label.startswith("cu") and label[2:].isdecimal():
            return int(label[2:])
    return None


def _cuda_of_toolkit(path: str) -> int | None:
    """Return the major of the cudart in the same installation, if there is just one."""
    root = LAYOUT.root_of(paths.real(path))
    folders = LAYOUT.folders_in(root) if root else [os.path.dirname(path)]
    names = [name for folder in folders for name in files.listing(folder) if "cudart" in name]
    return _only(_majors_in_names(names))


def cuda_in_name(file_name: str) -> int | None:
    """Return the major that a name such as libcublas.so.13 gives."""
    entry = libraries.by_file_name(file_name)
    if entry is None or not entry.numbered_as_cuda:
        return None
    return next(iter(catalog.release_order(file_name)), None)


def _majors_in_names(file_names: Iterable[str]) -> set[int]:
    return {major for major in map(cuda_in_name, file_names) if major is not None}


def _only(majors: set[int]) -> int | None:
    return min(majors) if len(majors) == 1 else None


# Versions that a file's name does not give, or gives in an unusual form.


def manifest_version(binary: Binary, entry: catalog.Entry) -> str | None:
    """Return the version that a toolkit's version.json gives for the library's component."""
    if not isinstance(entry, NvidiaEntry) or not (entry.in_toolkit or entry.is_part):
        return None
    root = LAYOUT.root_of(paths.real(binary.path))
    manifest = files.contents(os.path.join(root, "version.json")) if root else b""
    if not manifest:
        return None

    with StandardLibraryFirst():
        import json

    try:
        components = json.loads(manifest)
        component = components.get(f"cuda_{entry.package}") or components[f"lib{entry.package}"]
        return str(component["version"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def nvjitlink_version(binary: Binary) -> str | None:
    """Read nvJitLink's version from its exports. Each release adds __nvJitLinkCreate_X_Y."""
    releases = [numbers_in(name) for name in binary.exports() if "_nvJitLinkCreate_" in name]
    return ".".join(map(str, max(releases))) if releases else None


def cupti_order(numbers: tuple[int, ...]) -> tuple[int, ...]:
    """Return a key that starts with the CUDA major, and sorts CUPTI's files oldest first.

    CUPTI's files were numbered by year until CUDA 13.4, and by CUDA's major since.
    """
    if not numbers:
        return ()
    if numbers[0] < 2000:
        return numbers[0], 1, *numbers[1:]
    if numbers >= (2025, 3):
        major = 13
    elif numbers >= (2022, 4):
        major = 12
    else:
        major = 11
    return major, 0, *numbers
