"""Which release a file belongs to, as far as that shows without running it. None is "unknown"."""

from __future__ import annotations

import os

from .._util.versions import numbers_in
from ..binary import BadBinary, Binary
from ..installed import owners
from ..installed.owners import Owner
from ..system import loader
from .entry import Entry
from .registry import by_file_name, entry_of, vendor_of, vendors

# Other projects' libraries whose file names have a number of 0 or 1, or none.
_OFTEN_BUNDLED = frozenset(
    {"z", "zlib", "zlib1", "bz2", "lz4", "zstd", "expat", "uuid", "sqlite3", "ssl", "crypto", "ffi"}
    | {"gomp", "omp", "gcc_s", "quadmath", "atomic", "numa", "openblas", "blas", "lapack", "uv"}
    | {"jpeg", "png", "png16", "tiff", "sndfile", "portaudio", "msvcp140", "vcruntime140"}
    | {"webp", "sdl2", "zmq", "curl", "xml2", "freetype", "opus", "ogg", "vorbis", "hdf5"}
)


def owner_of(binary: Binary) -> Owner | None:
    """Return the package that installed a library."""
    return owners.owner_of(binary) or _data_file_owner(binary.path)


def owner_of_path(path: str) -> Owner | None:
    """Return the package that installed a file, which may be damaged."""
    return owners.owner_of_path(path) or _data_file_owner(path)


def _data_file_owner(path: str) -> Owner | None:
    entry = by_file_name(os.path.basename(path))
    if entry and vendor_of(entry).layout.wheels_use_prefix:
        return owners.owner_of_data_file(path, entry.package)
    return None


def packaged_version(binary: Binary, entry: Entry | None = None) -> str | None:
    """Return the version of the package that installed a file, if that is the library's own."""
    entry = entry or entry_of(binary)
    owner = owner_of(binary)
    if owner is None:
        return vendor_of(entry).installation_version(binary, entry) if entry else None
    is_own = vendor_of(entry).ships(owner, entry) if entry else not _is_bundled(binary, owner)
    return owner.version if owner.intact and is_own else None


def _is_bundled(binary: Binary, owner: Owner) -> bool:
    """Say whether a wheel merely carries another project's library."""
    if owner.kind == "conda":
        return False
    file_name = os.path.basename(binary.path)
    if loader.is_private(file_name) or os.path.dirname(binary.path).endswith(".libs"):
        return True
    name, package = loader.parse_name(file_name), owner.name.lower().replace("-", "_")
    stems = [stem.lower() for stem in name.stems] if name else []
    if name is None or any(stem in (package, *package.split("_")) for stem in stems):
        return False
    # The name is not the wheel's. But libnvinfer.so.10 fits TensorRT 10, and libarrow.so.2100 fits
    # PyArrow 21.
    number, major = str(name.numbers[0] if name.numbers else 0), owner.version.partition(".")[0]
    has_other_number = number not in ("0", "1") and not number.startswith(major)
    return has_other_number or not _OFTEN_BUNDLED.isdisjoint(stems)


def version_of(binary: Binary, entry: Entry | None = None) -> str | None:
    """Return the packaged version, or else the version that the file shows by itself."""
    entry = entry or entry_of(binary)
    version = packaged_version(binary, entry)
    if version or entry is None:
        return version
    try:
        return vendor_of(entry).file_version(binary, entry)
    except BadBinary:  # a vendor may read symbols, and those may be damaged
        return None


def cuda_of(binary: Binary) -> int | None:
    """Return the CUDA major that a file was built for."""
    majors = (vendor.cuda_of(binary) for vendor in vendors)
    return next(filter(None, majors), None)


def release_order(file_name: str) -> tuple[int, ...]:
    """Return a key that sorts the files of one library, oldest first."""
    name = loader.parse_name(file_name)
    if name is None:
        return ()
    entry = by_file_name(file_name)
    return vendor_of(entry).release_order(entry, name.numbers) if entry else name.numbers


def is_part_of(file_name: str, binary: Binary) -> bool:
    """Say whether a library opens a file of this name, by this name, while it runs."""
    part = by_file_name(file_name)
    if part is None or not part.is_part:
        return False
    entry = entry_of(binary)
    if entry is None or entry.is_part or entry.family != part.family:
        return False
    # Release 12.9 of a library asks for part 12.9 by name, so part 12.1 does not concern it.
    release = numbers_in(version_of(binary) or "")[:2] or release_order(binary.soname or "")[:1]
    return all(a == b for a, b in zip(release, release_order(file_name), strict=False))
