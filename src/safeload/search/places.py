"""The search order. A place is worked out only when the places before it have failed."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator

from .. import catalog
from .._util import paths
from .._util.modules import module_path
from ..catalog import Entry, Layout
from ..catalog.layout import existing_folders
from ..installed import owners
from ..system import loader
from .folder import files_in, is_stub
from .target import Target

Place = tuple[str, str]  # a folder, and its `found_via`
RootFinder = Callable[[Layout, Entry | None], Iterable[Place]]

_PREFIX_FOLDERS = ("Library/bin", "DLLs") if sys.platform == "win32" else ("lib", "lib64")


def library_folders(target: Target, search: Iterable[str]) -> Iterator[Place]:
    """Yield every folder in which a target is looked for, in order."""
    entry = target.entry
    # A driver comes with the machine. A copy in a wheel or a toolkit would not fit the kernel.
    is_driver = entry is not None and entry.is_driver
    layouts = [vendor.layout for vendor in catalog.vendors_searched_for(entry)]

    def inside(find_roots: RootFinder) -> Iterator[Place]:
        if is_driver:
            return
        for layout in layouts:
            for root, found_via in find_roots(layout, entry):
                yield from _via(layout.folders_in(root), found_via)

    yield from _via([*search, *paths.from_variable("SAFELOAD_PATH")], "search")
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
    from ..installed import wheels

    recorded = [file for package in wheels.installed() for file in package.files]
    matching = [file.path for file in recorded if target.matches(os.path.basename(file.path))]
    # A copy that a wheel has renamed for its own use comes last.
    matching.sort(key=loader.is_private)
    yield from _via([os.path.dirname(path) for path in matching if not is_stub(path)], "wheel")

    is_conda = os.path.isdir(os.path.join(sys.prefix, "conda-meta"))
    folders = existing_folders(sys.prefix, _PREFIX_FOLDERS)
    yield from _via(folders, "conda" if is_conda else "wheel")


def wheel_roots(layout: Layout, entry: Entry | None) -> Iterator[Place]:
    """Yield the roots of a vendor's wheels, for each entry of sys.path."""
    for site in module_path():
        yield from _via(layout.roots_in_site(site), "wheel")
        if entry and layout.wheels_use_prefix:
            yield from _via(owners.data_roots(site, entry.package), "wheel")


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
    """Yield the root around the system's copy of the vendor's landmark, then the usual roots."""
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
