"""Chooses the file for a dependency that no loaded library serves yet."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator

from ... import catalog
from ...base import files, paths
from ...base.causes import Unusable
from ...base.record import Record
from ...catalog import search
from ...catalog.search import Target, is_stub
from ...system import headers, loader
from ...system.binary import BadBinary, Binary


class DependencyFinder(Record):
    """Looks in the dependent's own installation first, and then wherever a load would search."""

    search: tuple[str, ...] = ()  # the caller's folders
    avoided: frozenset[str] = frozenset()  # files that must not be preloaded
    in_any_package: bool = False  # look through every installed package, as the last resort
    preloads_all: bool = False  # even the files that the system loader should find by itself

    def choose(self, name: str, dependent: Binary, loader_choice: str | None) -> Binary | None:
        """Return the file for a name, given the file that the system loader would take.

        A pinned file wins. Otherwise the first usable file of `_options` is taken, preferring one
        for the dependent's CUDA major. With no usable file, the loader's own choice stands even if
        it is bad, since the host would open that file. Other packages' files are the last resort.

        Raises Unusable if the only file that could serve is bad.
        """
        target, key = Target.for_file_name(name), loader.name_key(name)
        pinned = _pinned_file(target.entry.name) if target.entry else None
        if pinned and _serves(pinned, key):  # else the pin is for another major
            return pinned

        of_another_major = None
        for path in self._options(target, dependent, loader_choice):
            binary = headers.try_read(path)
            if binary is None or path in self.avoided:
                continue
            if path != loader_choice and not _serves(binary, key):
                continue
            if target.entry is None:
                return binary
            if is_stub(path):
                continue
            if _same_major(dependent, binary):
                return binary
            of_another_major = of_another_major or binary
        if of_another_major:
            return of_another_major
        if loader_choice:
            return headers.read(loader_choice)
        self._raise_if_sibling_is_bad(name, dependent)
        if self.in_any_package and name in dependent.needed:
            return self._nearest_in_packages(target, dependent)
        return None

    def copies(self, name: str, dependent: Binary | None) -> Iterator[Binary]:
        """Yield every usable file of a name, best first, wherever the file is installed."""
        target, seen = Target.for_file_name(name), set()
        near = self._options(target, dependent, None) if dependent else ()
        by_loader = loader.resolve_all(name, [dependent] if dependent else [])
        anywhere = (each.path for each in search.in_search_order(target, self.search))
        for binary in filter(
            None, map(headers.try_read, itertools.chain(near, by_loader, anywhere))
        ):
            is_fit = not is_stub(binary.path) and (not dependent or _same_major(dependent, binary))
            if is_fit and binary.identity not in seen:
                seen.add(binary.identity)
                yield binary

    def may_preload(self, path: str) -> bool:
        """Say whether a plan may open a dependency by its path."""
        return path not in self.avoided

    def late_names(self, dependent: Binary, loaded_names: Iterable[str]) -> list[str]:
        """List the files that a library will ask for by name while it runs."""
        names = [name for name in dependent.delayed if _comes_with_dependent(name)]
        entry = catalog.entry_of(dependent)
        if entry is None:
            return names
        if catalog.has_parts(entry):
            names += _parts_beside(dependent)
            names += [name for name in loaded_names if catalog.is_part_of(name, dependent)]
        for late in entry.late:
            soname = self._soname_for(Target.for_name(late), dependent)
            if soname:
                names.append(soname)
        return list(dict.fromkeys(names))

    def _options(
        self, target: Target, dependent: Binary, loader_choice: str | None
    ) -> Iterator[str]:
        """Yield the files that might serve, best first."""
        is_coupled = target.entry is not None and target.entry.is_coupled
        loaders_folder = os.path.dirname(loader_choice or "")
        own_folders = map(files.identity, loader.with_variants(loader.own_folders(dependent)))
        if loader_choice and files.identity(loaders_folder) in own_folders:
            yield loader_choice
        for folder in loader.with_variants(_folders_of(dependent)):
            sibling = os.path.join(folder, target.name)
            if not os.path.exists(sibling):
                continue
            # Between system libraries, LD_LIBRARY_PATH and the cache still decide.
            if is_coupled or folder == loaders_folder or not loader.is_system(folder):
                yield sibling
        if _comes_with_dependent(target.name):
            yield from _in_installation(target, dependent)
        else:
            yield from _in_sibling_wheels(target, dependent)
            if loader_choice:
                yield loader_choice
        yield from self._searched(target)

    def _searched(self, target: Target) -> Iterator[str]:
        found = search.in_search_order(target, self.search, in_any_package=False)
        return (each.path for each in found)

    def _nearest_in_packages(self, target: Target, dependent: Binary) -> Binary | None:
        """Find a copy among the installed packages' files, as near the dependent as can be."""
        found = [each.path for each in search.in_folders(target, search.package_folders(target))]
        folders = set(dependent.path.split(os.sep))
        found.sort(key=lambda path: len(folders.intersection(path.split(os.sep))), reverse=True)
        for binary in filter(None, map(headers.try_read, found)):
            is_fit = _serves(binary, loader.name_key(target.name)) and _same_major(
                dependent, binary
            )
            if is_fit and binary.path not in self.avoided:
                return binary
        return None

    def _raise_if_sibling_is_bad(self, name: str, dependent: Binary) -> None:
        """Report a bad file beside the dependent as a fault, and not as an absence."""
        for folder in _folders_of(dependent):
            sibling = os.path.join(folder, name)
            if os.path.lexists(sibling):
                headers.read(sibling)
                if sibling in self.avoided:
                    raise BadBinary(sibling, "does not load", "ruled-out")
                return

    def _soname_for(self, target: Target, dependent: Binary) -> str | None:
        """Return the soname that a catalog library has in the dependent's CUDA major."""
        for path in self._copies_near(target, dependent):
            binary = headers.try_read(path)
            if binary and binary.soname and _same_major(dependent, binary):
                return binary.soname
        return None

    def _copies_near(self, target: Target, dependent: Binary) -> Iterator[str]:
        yield from _in_folders(target, _folders_of(dependent))
        yield from _in_installation(target, dependent)
        if catalog.cuda_of(dependent):  # else a copy from elsewhere might be of any major
            yield from self._searched(target)


class LoaderChoice(DependencyFinder):
    """Takes the system loader's own choice, as imports, ctypes and cffi do, with no preloading.

    `search` has the DLL directories that the loading process had, and this one lacks.
    """

    def choose(self, name: str, dependent: Binary, loader_choice: str | None) -> Binary | None:
        """Return the loader's file. Raises Unusable if that is bad."""
        in_folders = filter(os.path.isfile, [os.path.join(each, name) for each in self.search])
        path = loader_choice or next(in_folders, None)
        return headers.read(path) if path else None

    def may_preload(self, path: str) -> bool:
        """Return False, since only the call itself is made."""
        return False

    def late_names(self, dependent: Binary, loaded_names: Iterable[str]) -> list[str]:
        """Return no names, since the load itself opens none of those."""
        return []


def _serves(binary: Binary, key: str) -> bool:
    """Say whether a file, once it is preloaded, answers to a dependency's name."""
    return loader.name_key(binary.soname or "") == key


def _comes_with_dependent(file_name: str) -> bool:
    entry = catalog.by_file_name(file_name)
    return entry is not None and entry.is_coupled and not entry.is_driver


def _same_major(dependent: Binary, provider: Binary) -> bool:
    wanted, found = catalog.cuda_of(dependent), catalog.cuda_of(provider)
    return wanted is None or found is None or wanted == found


def _pinned_file(name: str) -> Binary | None:
    target = Target.for_name(name)
    if target.file is None:
        return None
    try:
        return headers.read(target.file.path)
    except BadBinary as error:
        raise Unusable(error.cause._replace(pin_variable=target.pin_variable)) from None


def _folders_of(binary: Binary) -> list[str]:
    """List the folder that a file is spelled in, and the folder that it really is in."""
    spellings = (binary.path, paths.real(binary.path))
    return list(dict.fromkeys(map(os.path.dirname, spellings)))


def _parts_beside(library: Binary) -> list[str]:
    sonames = []
    for folder in _folders_of(library):
        for name in sorted(files.listing(folder)):
            if catalog.is_part_of(name, library):
                part = headers.try_read(os.path.join(folder, name))
                sonames.append(part.soname if part and part.soname else name)
    return sonames


def _in_installation(target: Target, dependent: Binary) -> Iterator[str]:
    if target.entry:
        layout = catalog.vendor_of(target.entry).layout
        yield from _in_roots(target, layout, layout.roots_around(dependent.path))


def _in_sibling_wheels(target: Target, dependent: Binary) -> Iterator[str]:
    """Yield the copies in a vendor's other wheels, if the dependent is in one of those wheels."""
    if target.entry and not target.entry.is_driver:
        layout = catalog.vendor_of(target.entry).layout
        if root := layout.root_of(dependent.path):
            yield from _in_roots(target, layout, layout.sibling_wheels(root))


def _in_roots(target: Target, layout: catalog.Layout, roots: Iterable[str]) -> Iterator[str]:
    return _in_folders(target, (folder for root in roots for folder in layout.folders_in(root)))


def _in_folders(target: Target, folders: Iterable[str]) -> Iterator[str]:
    places = ((folder, "") for folder in folders)
    return (found.path for found in search.in_folders(target, places))
