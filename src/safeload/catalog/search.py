"""Finds the files that may be the library that a caller asked for.

A `Target` is the caller's name, soname or path, and `in_search_order` yields its candidates. The
search loads nothing. It is lazy: a place is listed only when the caller has rejected every earlier
candidate.
"""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator

from .. import catalog
from ..base import files, paths
from ..base.modules import module_path
from ..base.record import Record
from ..base.results import Candidate
from ..system import headers, loader
from . import Entry, Layout, wheels
from .vendor import existing_folders

Place = tuple[str, str]  # a folder, and the `found_via` of the candidates in it
RootFinder = Callable[[Layout, Entry | None], Iterable[Place]]

_PREFIX_FOLDERS = ("Library/bin", "DLLs") if sys.platform == "win32" else ("lib", "lib64")
_SEARCHED_PREFIX_FOLDERS = (*_PREFIX_FOLDERS, "bin" if sys.platform == "win32" else "lib/*-linux-*")


class Target(Record):
    """A short name, a file name or a path, with its catalog entry if it has one."""

    name: str
    entry: Entry | None
    stems: tuple[str, ...] = ()  # a short name means any file with one of these stems
    file_name: str | None = None  # a soname means any file of this name
    file: Candidate | None = None  # a path or a pin means this very file

    @classmethod
    def for_name(cls, name: str) -> Target:
        """Make the target for a short name, which a variable may pin to one file."""
        entry = catalog.by_name(name)
        target = cls(entry.name, entry, entry.stems) if entry else cls.for_stem(name)
        pin = paths.tidy(os.environ.get(target.pin_variable, ""))
        if pin:
            return target._replace(file=Candidate(paths.absolute(pin), "pin"))
        return target

    @classmethod
    def for_stem(cls, stem: str) -> Target:
        """Make the target for any file with this short name, ignoring the catalog and pins."""
        return cls(stem, None, (stem,))

    @classmethod
    def for_file_name(cls, file_name: str) -> Target:
        """Make the target for a name such as libfoo.so.1."""
        return cls(file_name, catalog.by_file_name(file_name), (), file_name)

    @classmethod
    def for_path(cls, path: str) -> Target:
        """Make the target for an absolute path."""
        name = os.path.basename(path) or path
        return cls(name, catalog.by_file_name(name), (), None, Candidate(path, "path"))

    @property
    def pin_variable(self) -> str:
        """The environment variable that pins this name to one file."""
        name = self.name
        if not name.isalnum():
            name = "".join([character if character.isalnum() else "_" for character in name])
        return f"SAFELOAD_LIB_{name.upper()}"

    def matches(self, file_name: str) -> bool:
        """Say whether the name of a file, or of a loaded library, matches this target."""
        key = loader.name_key(file_name)
        if self.file_name:
            wanted = loader.name_key(self.file_name)
            return key == wanted or _has_more_version_numbers(key, wanted)
        for stem in map(loader.name_key, self.stems):
            # Parsing is slow, and the substring test rules out most names in a folder.
            name = loader.parse_name(file_name) if stem in key else None
            if name and stem in name.stems:
                return True
        return False


def _has_more_version_numbers(file_name: str, soname: str) -> bool:
    """Match libfoo.so.1.2.3 to libfoo.so.1, for an archive that was unpacked without its links."""
    if not soname[-1].isdecimal() or not file_name.startswith(f"{soname}."):
        return False
    return not file_name.removeprefix(soname).strip(".0123456789")


# The search order.


def in_search_order(
    target: Target, search: Iterable[str], in_any_package: bool = True
) -> Iterator[Candidate]:
    """Yield a target's candidates, best first.

    A path or a pin has at most one candidate. A name is looked up in `library_folders`, and then,
    if `in_any_package` is set, in `package_folders`.
    """
    if target.file is None:
        last = package_folders(target) if in_any_package else ()
        yield from in_folders(target, itertools.chain(library_folders(target, search), last))
    elif os.path.lexists(paths.long(target.file.path)):
        yield target.file


def library_folders(target: Target, search: Iterable[str]) -> Iterator[Place]:
    """Yield the folders in which to look for a target, in this order:

    1. The caller's `search`, then SAFELOAD_PATH. Each entry may also be a prefix.
    2. The vendors' wheels, under each entry of sys.path.
    3. The active conda environment.
    4. LD_LIBRARY_PATH, or PATH on Windows.
    5. The installations that variables such as CUDA_PATH name.
    6. The system loader's cache and default folders.
    7. The installation that holds the system's copy of a vendor's landmark, then the usual roots.

    Steps 2, 3, 5 and 7 find roots, and the vendor's `Layout` gives the folders in each root. A
    driver must match the kernel's module, which a copy in a wheel or a toolkit would not. So the
    search for a driver skips those steps, and ends with the vendor's `driver_folders`.
    """
    entry = target.entry
    is_driver = entry is not None and entry.is_driver
    layouts = [vendor.layout for vendor in catalog.vendors_searched_for(entry)]

    def inside(find_roots: RootFinder) -> Iterator[Place]:
        if is_driver:
            return
        for layout in layouts:
            for root, found_via in find_roots(layout, entry):
                yield from _via(layout.folders_in(root), found_via)

    for folder in (*search, *paths.from_variable("SAFELOAD_PATH")):
        yield from _via([folder, *existing_folders(folder, _SEARCHED_PREFIX_FOLDERS)], "search")
    yield from inside(wheel_roots)
    yield from inside(conda_roots)
    yield from _via(loader.library_path(), "library-path")
    yield from inside(variable_roots)
    yield from _via(loader.system_folders(target.matches), "system")
    if is_driver:
        yield from _via(layouts[0].driver_folders, "system")
    yield from inside(discovered_roots)


def package_folders(target: Target) -> Iterator[Place]:
    """Yield the folders in which any installed package has the target, and then Python's own.

    These come after `library_folders`, since reading every package's record is slow.
    """
    if target.entry and target.entry.is_driver:
        return
    recorded = [file for package in wheels.installed() for file in package.files]
    matching = [file.path for file in recorded if target.matches(os.path.basename(file.path))]
    # A copy that a wheel has renamed for its own use comes last.
    matching.sort(key=catalog.is_private)
    yield from _via([os.path.dirname(path) for path in matching if not is_stub(path)], "wheel")

    is_conda = os.path.isdir(os.path.join(sys.prefix, "conda-meta"))
    folders = existing_folders(sys.prefix, _PREFIX_FOLDERS)
    yield from _via(folders, "conda" if is_conda else "wheel")


def wheel_roots(layout: Layout, entry: Entry | None) -> Iterator[Place]:
    """Yield the roots of a vendor's wheels, for each entry of sys.path."""
    for site in module_path():
        yield from _via(layout.roots_in_site(site), "wheel")
        if entry and layout.wheels_use_prefix:
            yield from _via(wheels.data_roots(site, entry.package), "wheel")


def conda_roots(layout: Layout, entry: Entry | None) -> Iterator[Place]:
    """Yield the root of the active conda environment."""
    for prefix in paths.from_variable("CONDA_PREFIX"):
        yield os.path.join(prefix, "Library") if sys.platform == "win32" else prefix, "conda"


def variable_roots(layout: Layout, entry: Entry | None) -> Iterator[Place]:
    """Yield the roots that the library's own variable names, and then the vendor's variables."""
    if entry and entry.variable:
        yield from _via(paths.from_variable(entry.variable), "toolkit")
    for variable in layout.variables:
        yield from _via(paths.from_variable(variable), "toolkit")


def discovered_roots(layout: Layout, entry: Entry | None) -> Iterator[Place]:
    """Yield the root of the system's copy of the vendor's landmark, then the usual roots."""
    if layout.landmark:
        root = _root_around_system_copy(layout.landmark, layout)
        if root:
            yield root, "toolkit"
    yield from _via(layout.roots_in_usual_places(), "toolkit")


def _root_around_system_copy(name: str, layout: Layout) -> str | None:
    target = Target.for_stem(name)
    for folder in [*loader.library_path(), *loader.system_folders(target.matches)]:
        for newest in files_in(folder, target)[:1]:
            root = layout.root_of(paths.real(newest)) or layout.root_of(newest)
            if root and not is_stub(newest):
                return root
    return None


def _via(folders: Iterable[str], found_via: str) -> Iterator[Place]:
    return ((folder, found_via) for folder in folders)


# From folders to candidates.


def in_folders(target: Target, folders: Iterable[Place]) -> Iterator[Candidate]:
    """Yield the candidates in some folders, each file once, however many links lead to it.

    The stubs of catalog libraries are skipped.
    """
    seen: set[object] = set()
    for folder, found_via in folders:
        identity = files.identity(folder)
        if identity is None or identity in seen:
            continue
        seen.add(identity)
        for path in files_in(folder, target):
            file = files.identity(path) or path  # a dangling link has no identity
            if file not in seen and not (target.entry and is_stub(path)):
                seen.add(file)
                yield Candidate(path, found_via)


def files_in(folder: str, target: Target) -> list[str]:
    """List the target's files in a folder, newest first, and each file under one name."""
    names = sorted(filter(target.matches, files.listing(folder)))
    names.sort(key=catalog.release_order, reverse=True)
    if target.entry and target.entry.is_driver:
        # The soname's link points to the installed driver. Other files are left from older drivers.
        names = [name for name in names if name.endswith(".so.1")] or names
    links_by_file: dict[object, list[str]] = {}
    for name in names:
        path = os.path.join(folder, name)
        links_by_file.setdefault(files.identity(path) or path, []).append(path)
    found = [_preferred_link(links) for links in links_by_file.values()]
    if len(found) > 1:
        _move_soname_copy_first(folder, found)
    return found


def _preferred_link(links: list[str]) -> str:
    """Choose libfoo.so.1 over libfoo.so and libfoo.so.1.2.3, as the loader would."""
    return min(links, key=lambda path: (path.endswith(".so"), len(path)))


def _move_soname_copy_first(folder: str, found: list[str]) -> None:
    """Move the file that is named as the soname to the front, because dependents open that file.

    A wheel cannot hold links, so libfoo.so.1 and libfoo.so.1.2.3 may be two equal files.
    """
    newest = headers.try_read(found[0])
    if newest is None or newest.soname is None:
        return
    named = os.path.join(folder, newest.soname)
    copy = headers.try_read(named) if named in found else None
    if copy and copy.size == newest.size:
        found.remove(named)
        found.insert(0, named)


def is_stub(path: str) -> bool:
    """Say whether a file is only for linking against. A stub has the real name and exports."""
    return os.path.basename(os.path.dirname(paths.real(path))) == "stubs"


def cuda_of_path(path: str) -> int | None:
    """Return the CUDA major of the file at a path, if that is known."""
    binary = headers.try_read(path)
    return catalog.cuda_of(binary) if binary else None
