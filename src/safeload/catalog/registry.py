"""The registered vendors, and the lookup of their entries."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ..binary import Binary, Binding
from ..results import Conflict
from ..system import loader
from .entry import Entry
from .vendor import ImporterOf, MayRun, Vendor

vendors: list[Vendor] = []
_vendor_by_entry_name: dict[str, Vendor] = {}
_by_name: dict[str, Entry] = {}
_by_stem: dict[str, Entry] = {}
_parts: list[Entry] = []


def register(vendor: Vendor) -> None:
    """Add a vendor's libraries to the catalog."""
    vendors.append(vendor)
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
    searched = [vendor for vendor in vendors if vendor.is_searched_for_every_name]
    if entry is None or vendor_of(entry) in searched:
        return searched
    return [vendor_of(entry), *searched]


def binding_conflicts(
    bindings: Sequence[Binding], importer_of: ImporterOf = lambda path: None
) -> Iterator[Conflict]:
    """Apply every vendor's rules on which file may serve which dependent."""
    for vendor in vendors:
        yield from vendor.binding_conflicts(bindings, importer_of)


def process_conflicts(binaries: Sequence[Binary], may_run: MayRun) -> Iterator[Conflict]:
    """Apply every vendor's rules on which libraries may share a process."""
    for vendor in vendors:
        yield from vendor.process_conflicts(binaries, may_run)


def driver_too_old_for(cuda: int, may_ask: Callable[[], bool] = lambda: False) -> str | None:
    """Describe this machine's driver, if that cannot run a CUDA major."""
    versions = (vendor.driver_too_old_for(cuda, may_ask) for vendor in vendors)
    return next(filter(None, versions), None)


def is_driver(file_name: str) -> bool:
    """Say whether a file of this name is part of a driver."""
    entry = by_file_name(file_name)
    return entry is not None and entry.is_driver
