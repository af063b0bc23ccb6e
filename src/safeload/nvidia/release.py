"""A file's version and CUDA major, as far as they show without running it. None is "unknown"."""

from __future__ import annotations

import os

from .._util import files, paths
from .._util.versions import numbers_in
from ..installed.owners import Owner, owner_of
from ..system import loader
from . import catalog, layouts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..binary import Binary
    from .catalog import Entry


def packaged_version(binary: Binary, entry: Entry | None = None) -> str | None:
    """The version of the package that owns the file, where that is the library's own."""
    entry = entry or catalog.entry_of(binary)
    if owner := owner_of(binary):
        return owner.version if owner.intact and (not entry or _ships(owner, entry)) else None
    if not entry or entry.kind not in ("toolkit", "part"):
        return None
    root = layouts.root_of(paths.real(binary.path))
    manifest = files.contents(os.path.join(root, "version.json")) if root else None
    return _from_manifest(manifest, entry) if manifest else None


def _ships(owner: Owner, entry: Entry) -> bool:
    """PyTorch's version is not that of the cuDNN that it bundles, nor is cudatoolkit's."""
    product = entry.package.removeprefix("nvidia-").removeprefix("lib")
    return owner.name.lower().startswith("nvidia-") or product in owner.name.lower()


def _from_manifest(manifest: bytes, entry: Entry) -> str | None:
    import json

    try:
        components = json.loads(manifest)
        component = components.get(f"cuda_{entry.package}") or components[f"lib{entry.package}"]
        return str(component["version"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def version_of(binary: Binary, entry: Entry | None = None) -> str | None:
    """The packaged version, or else one that the file itself spells out."""
    entry = entry or catalog.entry_of(binary)
    version = packaged_version(binary, entry)
    if version or not entry:
        return version
    numbers = _numbers(paths.real(binary.path))
    if entry.family == "cupti" or entry.name == "nvvm":  # their numbers are not versions
        return None
    if len(numbers) >= 3 and os.name == "posix":
        return paths.real(binary.path).rpartition(".so.")[2]
    if entry.name == "nvJitLink":  # each release adds an entry point named for itself
        levels = [numbers_in(s) for s in binary.exports() if "_nvJitLinkCreate_" in s]
        return ".".join(map(str, max(levels))) if levels else None
    return None


def _numbers(path: str) -> tuple[int, ...]:
    name = loader.parse_name(os.path.basename(path))
    return name.numbers if name else ()


def cuda_of(binary: Binary) -> int | None:
    entry = catalog.entry_of(binary)
    if entry and entry.kind == "driver":
        return None
    own_name = binary.soname or os.path.basename(binary.path)
    if major := _cuda_by_name(own_name):
        return major
    needed = {_cuda_by_name(name) for name in binary.needed} - {None}
    if needed or not entry:
        return needed.pop() if len(needed) == 1 else None
    if major := cuda_of_place(binary.path, owner_of(binary)):
        return major
    if entry.kind != "toolkit":
        return None
    return dict(entry.majors).get((*_numbers(own_name), 0)[0]) or _cuda_of_toolkit(binary.path)


def _cuda_by_name(file_name: str) -> int | None:
    entry = catalog.by_file_name(file_name)
    order = catalog.release_order(file_name) if entry and entry.numbered_as_cuda else ()
    return order[0] if order else None


def cuda_of_place(path: str, owner: Owner | None) -> int | None:
    """What a wheel's name, a folder such as nvidia/cu13, or a conda environment says."""
    words = path.split(os.sep)
    labels = words[len(words) - words[::-1].index("nvidia") :][:2] if "nvidia" in words else []
    if owner and owner.intact and owner.kind == "wheel":
        labels.insert(0, owner.name.rpartition("-")[2])
    if owner and owner.kind == "conda":
        for package in ("cuda-version-", "cudatoolkit-"):
            for found in files.expand(owner.root, f"conda-meta/{package}*.json"):
                return (*numbers_in(os.path.basename(found)), None)[0]
    return next((int(w[2:]) for w in labels if w.startswith("cu") and w[2:].isdecimal()), None)


def _cuda_of_toolkit(path: str) -> int | None:
    """The major of the cudart in the same installation, if there is just one."""
    root = layouts.root_of(paths.real(path))
    folders = layouts.folders(root) if root else [os.path.dirname(path)]
    names = [name for folder in folders for name in files.listing(folder) if "cudart" in name]
    majors = set(map(_cuda_by_name, names)) - {None}
    return majors.pop() if len(majors) == 1 else None


def describe(binary: Binary) -> str:
    """The path, with the version and the package where they are known."""
    owner, version = owner_of(binary), version_of(binary)
    facts = [version] if version and not (owner and owner.version == version) else []
    facts += [str(owner)] if owner else []
    return f"{binary.path} ({', '.join(facts)})" if facts else binary.path
