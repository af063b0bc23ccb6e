"""The catalog: what safeload knows about a library without running it.

This file is the registry of vendors, and the engine's only way to query them. `vendor` defines what
a vendor provides, and `vendors` has the implementations. `search` finds a library's files.
`packages`, `wheels`, `conda`, `owners` and `requirements` read the records of installed packages.

A "part" is a library that only its own family opens, at run time, as nvrtc opens nvrtc-builtins.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence

from ..base import files
from ..base.problems import Problem, either
from ..base.text import numbers_in
from ..system import loader
from ..system.binary import BadBinary, Binary, Binding
from . import owners
from .packages import Owner, Package
from .vendor import AddWheel as AddWheel
from .vendor import AskDriver as AskDriver
from .vendor import Entry as Entry
from .vendor import ImporterOf as ImporterOf
from .vendor import Layout as Layout
from .vendor import Vendor as Vendor

_vendors: list[Vendor] = []
_vendor_by_entry_name: dict[str, Vendor] = {}
_by_name: dict[str, Entry] = {}
_by_stem: dict[str, Entry] = {}
_parts: list[Entry] = []


def register(vendor: Vendor) -> None:
    """Add a vendor's libraries to the catalog."""
    _vendors.append(vendor)
    for entry in vendor.entries:
        _vendor_by_entry_name[entry.name] = vendor
        if entry.is_part:
            _parts.append(entry)
            continue
        _by_name[entry.name.lower()] = entry
        for stem in entry.stems:
            _by_stem[loader.name_key(stem)] = entry


def entries() -> list[Entry]:
    """List every library that can be asked for by name."""
    return list(_by_name.values())


def by_name(name: str) -> Entry | None:
    """Look a library up by its catalog name, in any letter case."""
    return _by_name.get(name.lower())


def by_file_name(file_name: str) -> Entry | None:
    """Look a library or a part up by the name of one of its files."""
    name = loader.parse_name(file_name)
    if name is None:
        return None
    for stem in name.stems:
        if stem in _by_stem:
            return _by_stem[stem]
        for part in _parts:
            # A dot marks a variant that the library does not open, as in libfoo-part.alt.so.
            if stem.startswith(part.name) and "." not in stem:
                return part
    return None


def entry_of(binary: Binary) -> Entry | None:
    """Look a file up by its soname, or else by its file name."""
    return by_file_name(binary.name)


def has_parts(entry: Entry) -> bool:
    """Say whether a library opens parts of its own while it runs."""
    return not entry.is_part and any(part.family == entry.family for part in _parts)


def vendor_of(entry: Entry) -> Vendor:
    """Return the vendor that registered an entry."""
    return _vendor_by_entry_name[entry.name]


def vendors_searched_for(entry: Entry | None) -> list[Vendor]:
    """List the vendors whose folders are searched for a library, its own vendor first."""
    searched = [vendor for vendor in _vendors if vendor.is_searched_for_every_name]
    if entry is None or vendor_of(entry) in searched:
        return searched
    return [vendor_of(entry), *searched]


def is_private(path: str) -> bool:
    """Say whether a wheel has renamed a library for its own use, as auditwheel does."""
    name = loader.parse_name(os.path.basename(path))
    return name is not None and name.is_private


def is_driver(file_name: str) -> bool:
    """Say whether a file of this name is part of a driver."""
    entry = by_file_name(file_name)
    return entry is not None and entry.is_driver


def drivers() -> list[tuple[str | None, str | None]]:
    """List what each vendor's `driver` method finds on this machine."""
    return [vendor.driver() for vendor in _vendors]


def variable_prefixes() -> list[str]:
    """List the prefixes of the variables that the vendors' libraries read."""
    return [prefix for vendor in _vendors for prefix in vendor.variable_prefixes]


# Rules that every vendor applies.


def binding_conflicts(
    bindings: Sequence[Binding], importer_of: ImporterOf = lambda path: None
) -> Iterator[Problem]:
    """Apply every vendor's rules on which provider a dependent may be bound to."""
    for vendor in _vendors:
        yield from vendor.binding_conflicts(bindings, importer_of)


def process_conflicts(binaries: Sequence[Binary]) -> Iterator[Problem]:
    """Apply every vendor's rules on which libraries may share a process."""
    for vendor in _vendors:
        yield from vendor.process_conflicts(binaries)


def driver_too_old_for(cuda: int, ask: AskDriver) -> str | None:
    """Describe this machine's driver if it cannot run a CUDA major, and else return None."""
    versions = (vendor.driver_too_old_for(cuda, ask) for vendor in _vendors)
    return next(filter(None, versions), None)


# A file's package and release, found without running the file. None means unknown.


def owner_of_path(path: str) -> Owner | None:
    """Return the package that installed a file. The result is cached until the file changes."""
    return _find_owner(path, files.change_time(path))


@functools.lru_cache(maxsize=8192)
def _find_owner(path: str, change_time: int | None) -> Owner | None:
    owner, entry = owners.nearest_owner(path), by_file_name(os.path.basename(path))
    if owner is None and entry and vendor_of(entry).layout.wheels_use_prefix:
        return owners.owner_of_data_file(path, entry.package)
    return owner


def packaged_version(binary: Binary, entry: Entry | None = None) -> str | None:
    """Return the library's version as its installer recorded it.

    A package's version counts only if the package is that library's own: PyTorch 2.5 may bundle
    cuDNN 9. It does not count if something has overwritten the file since. For a file with no
    package, the vendor's installer may have left a manifest.
    """
    entry = entry or entry_of(binary)
    owner = owner_of_path(binary.path)
    if owner is None:
        return vendor_of(entry).installation_version(binary, entry) if entry else None
    package = owner.package
    is_own = vendor_of(entry).ships(package, entry) if entry else not _is_bundled(binary, package)
    return package.version if owner.is_intact and is_own else None


def _is_bundled(binary: Binary, package: Package) -> bool:
    """Guess whether a wheel bundles a library from another project.

    This is for libraries outside the catalog. The first rule that applies decides:

    1. conda gives each project its own package, so a conda package's file is not bundled.
    2. A file that auditwheel or delvewheel has renamed, or put into `*.libs`, is bundled.
    3. A file that is named after the wheel, or after a word of the wheel's name, is not bundled.
    4. Any other file is bundled, unless its number starts with the wheel's major version. So
       libnvinfer.so.10 belongs to TensorRT 10, and libarrow.so.2100 to PyArrow 21. The majors 0 and
       1 are too common to show anything.
    """
    if package.kind == "conda":
        return False
    file_name = os.path.basename(binary.path)
    if is_private(file_name) or os.path.dirname(binary.path).endswith(".libs"):
        return True
    name = loader.parse_name(file_name)
    if name is None:
        return False
    stems = {stem.lower() for stem in name.stems}
    if stems & {package.key.replace("-", "_"), *package.key.split("-")}:
        return False
    number, major = str(name.numbers[0] if name.numbers else 0), package.version.partition(".")[0]
    return major in ("0", "1") or not (number == major or (major[1:] and number.startswith(major)))


def version_of(binary: Binary, entry: Entry | None = None) -> str | None:
    """Return the packaged version, or else the version in the file's name or symbols."""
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
    majors = (vendor.cuda_of(binary) for vendor in _vendors)
    return next(filter(None, majors), None)


def release_order(file_name: str) -> tuple[int, ...]:
    """Return a key that sorts the files of one library, oldest first."""
    name = loader.parse_name(file_name)
    if name is None:
        return ()
    entry = by_file_name(file_name)
    return vendor_of(entry).release_order(entry, name.numbers) if entry else name.numbers


def is_part_of(file_name: str, binary: Binary) -> bool:
    """Say whether `binary` opens a part named `file_name` at run time."""
    part = by_file_name(file_name)
    if part is None or not part.is_part:
        return False
    entry = entry_of(binary)
    if entry is None or entry.is_part or entry.family != part.family:
        return False
    # Release 12.9 of a library asks for part 12.9 by name, so it never opens part 12.1.
    release = numbers_in(version_of(binary) or "")[:2] or release_order(binary.soname or "")[:1]
    return all(a == b for a, b in zip(release, release_order(file_name), strict=False))


# Message fragments, for the vendors' rules and for `advice`.


def describe(binary: Binary) -> str:
    """Return a file's path, with its version and its package where those are known."""
    owner, version = owner_of_path(binary.path), version_of(binary)
    facts = []
    if version and not (owner and owner.package.version == version):
        facts.append(version)
    if owner:
        facts.append(f"{owner.package.kind} {owner.package}")
    return f"{binary.path} ({', '.join(facts)})" if facts else binary.path


def warning(kind: str, binaries: Sequence[Binary], headline: str, *fixes: str) -> Problem:
    """Make a warning whose facts describe the files."""
    paths, facts = tuple([each.path for each in binaries]), tuple(map(describe, binaries))
    return Problem(kind, "warning", paths, headline, facts, either(*fixes))


def origin(path: str, importer: str | None) -> str:
    """Name the code that loads a library, as the end of "do this before ..."."""
    return f"importing {importer}" if importer else f"whatever loads {path}"
