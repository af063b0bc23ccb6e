"""Reads the records of pip and similar installers: .dist-info and .egg-info folders.

`importlib.metadata` is not used. It is slow to import, makes a path object for each row, and
leaves out the files that are gone.
"""

from __future__ import annotations

import csv
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec

from ..base import files, paths
from ..base.modules import find_spec, module_path
from ..base.shadows import StandardLibraryFirst
from .packages import Owner, Package, RecordedFile, has_init, is_native, normalise, prefixes_of

_MAY_BE_NATIVE = re.compile(rb"\.so|\.dll|\.pyd", re.IGNORECASE)
_TOP_MODULE = re.compile(rb"^([^/\\,\n]+)(?:[/\\]__init__)?\.py,", re.MULTILINE)
_QUOTED_WORD = re.compile(rb"""['"](\w+)['"]""")


def installed(sites: Iterable[str] | None = None) -> list[Package]:
    """List the packages on the module path. Of two with one name, the earlier one counts."""
    found: dict[str, Package] = {}
    for site in dict.fromkeys(module_path() if sites is None else sites):
        by_key: dict[str, list[Package]] = {}
        for package in map(_package, _info_folders(site)):
            by_key.setdefault(package.key, []).append(package)
        for key, copies in by_key.items():
            # `pip install --target --upgrade` leaves the record of the old version behind.
            # The current record is the one that best matches the files on disk.
            found.setdefault(key, min(copies, key=_mismatch_count) if copies[1:] else copies[0])
    return list(found.values())


def owner_in(site: str, path: str, hint: str) -> Owner | None:
    """Return the wheel of a site-packages folder that installed a file.

    Reading every record is slow, so the wheels whose names contain `hint` go first.
    """
    infos, hint = _info_folders(site), normalise(hint)
    likely = [info for info in infos if hint in normalise(os.path.basename(info))]
    for group in (likely, [info for info in infos if info not in likely]):
        owners = [owner for info in group for owner in _owners_in_record(path, info)]
        if owners:
            return _best_owner(path, owners)
    return None


def data_roots(site: str, package: str) -> list[str]:
    """List the folders that may hold the data files of the wheel `package`, if `site` has it."""
    if not any(files.expand(site, f"{package.replace('-', '_')}-*.dist-info")):
        return []
    return prefixes_of(site) or [site]  # --target puts data files beside the packages


def _info_folders(site: str) -> list[str]:
    names = [name for name in files.listing(site) if name.endswith((".dist-info", ".egg-info"))]
    # pip renames a folder to start with "~" just before it deletes the folder.
    return [os.path.join(site, name) for name in sorted(names) if not name.startswith("~")]


def _mismatch_count(package: Package) -> int:
    return sum(file.is_as_recorded() is False for file in package.files)


def _owners_in_record(path: str, info: str) -> Iterator[Owner]:
    """Yield an Owner for each row of one record that names a file."""
    record = files.contents(os.path.join(info, "RECORD"))
    name = os.fsencode(os.path.basename(path)).replace(b'"', b'""')  # as CSV writes it
    lines = [line for line in record.splitlines() if name in line] if name in record else []
    for file in _parse_rows(lines, os.path.dirname(info)):
        if os.path.normcase(file.path) == os.path.normcase(path):
            yield Owner(_package(info), file)


def _best_owner(path: str, owners: list[Owner]) -> Owner:
    """Choose among the wheels that list a file, since one may have overwritten another's copy.

    The recorded size decides if it can, because hashing is slow. If no recorded size matches the
    file, the first wheel is returned with `is_intact` False.
    """
    size = os.path.getsize(path) if os.path.exists(path) else None
    matching = [owner for owner in owners if owner.file.size in (None, size)]
    if len(matching) > 1:
        matching = [owner for owner in matching if owner.file.is_as_recorded()] or matching
    return matching[0] if matching else owners[0]._replace(is_intact=False)


def _package(info: str) -> Package:
    return _read_package(info, files.change_time(os.path.join(info, "RECORD")))


@functools.lru_cache(maxsize=8192)
def _read_package(info: str, change_time: int | None) -> Package:
    """Read a .dist-info or .egg-info folder. `change_time` is only there to invalidate the cache.

    RECORD gives the native files and the top-level modules. An editable install does not list its
    files there, and an .egg-info has no RECORD. For those, the modules' folders are scanned.
    """
    site, folder_name = os.path.split(info)
    name, version, *_ = *folder_name.rpartition(".")[0].split("-"), ""
    record = files.contents(os.path.join(info, "RECORD"))
    rows = _parse_rows(filter(_MAY_BE_NATIVE.search, record.splitlines()), site)
    natives = [file for file in rows if is_native(file.name) or file.is_for_another_python]
    top_modules = [module.decode(errors="replace") for module in _TOP_MODULE.findall(record)]
    top_modules = [each for each in top_modules if each.isidentifier() and "_editable" not in each]

    direct_url = files.contents(os.path.join(info, "direct_url.json"))
    is_editable = b'"editable":true' in b"".join(direct_url.split())
    served = _modules_of_own_finder(site, record) if is_editable else []
    if is_editable or not record:
        guess = name.lower().partition(".")[0]
        exists = os.path.isdir(os.path.join(site, guess)) or _find_spec(guess, None)
        guesses = [*top_modules, guess] if exists else top_modules
        top_modules = list(dict.fromkeys(_declared_modules(info) or served or guesses))
        recorded = {file.path for file in natives}
        found = [file for module in top_modules for file in _files_on_disk(site, module, name)]
        natives += [file for file in found if file.path not in recorded]
    package = Package("wheel", name.replace("_", "-"), version, site, info, natives, top_modules)
    package.has_own_finder = bool(served)
    return package


def _parse_rows(lines: Iterable[bytes], site: str) -> Iterator[RecordedFile]:
    """Parse lines of a RECORD one by one, so that a damaged line affects no other line."""
    for line in lines:
        with suppress(csv.Error, ValueError):
            [(spelled, digest, size)] = csv.reader([line.decode("utf-8", "surrogateescape")])
            relative = spelled.replace("\\", "/")
            path = _installed_path(site, relative)
            if path and "\0" not in path:
                known_size = int(size) if size.strip().isdecimal() else None
                sha256 = digest.removeprefix("sha256=") if digest.startswith("sha256=") else None
                yield RecordedFile(path, relative, known_size, sha256, _site_above(path, site))


def _site_above(path: str, site: str) -> str | None:
    """Return the folder of the module path that holds a file. A .pth file may add an inner one."""
    above, name, _ = path.rpartition(f"site-packages{os.sep}")
    innermost = os.path.dirname(above + name)
    if len(innermost) > len(site) and innermost in module_path():
        return innermost
    return site if path.startswith(os.path.join(site, "")) else None


def _installed_path(site: str, relative: str) -> str | None:
    """Return the path of a recorded file. None means that the installer has dropped the file."""
    path = os.path.normpath(os.path.join(site, relative))
    if not relative.startswith("../") or os.path.lexists(path) or prefixes_of(site):
        return path
    # `--target` moves a data file into the target, or drops it, and leaves the row as it was.
    moved = os.path.normpath(os.path.join(site, relative.replace("../", "")))
    return moved if os.path.lexists(moved) else None


def _declared_modules(info: str) -> list[str]:
    text = files.contents(os.path.join(info, "top_level.txt")).decode("utf-8", "replace")
    return [name for name in text.split() if name.isidentifier()]


def _modules_of_own_finder(site: str, record: bytes) -> list[str]:
    """List the top-level modules of an editable that has put a finder on `sys.meta_path`.

    A finder cannot be asked for a list. But its source file spells out the modules' names, so the
    finder is asked for each word that is quoted there.
    """
    recorded = [module.decode(errors="replace") for module in _TOP_MODULE.findall(record)]
    served = []
    for finder in sys.meta_path:
        if getattr(finder, "__module__", None) in recorded:
            source = files.contents(os.path.join(site, f"{finder.__module__}.py"))
            words = sorted({word.decode() for word in _QUOTED_WORD.findall(source)})
            with suppress(ImportError):  # meson-python rebuilds the project now, which may fail
                served += [word for word in words if finder.find_spec(word, None)]
    return served


def _files_on_disk(site: str, module: str, package: str) -> Iterator[RecordedFile]:
    """Yield the native files of a top-level module, wherever the import system finds it."""
    places = [os.path.join(site, module)]
    if not os.path.isdir(places[0]):
        spec = _find_spec(module, None)
        places = list(spec.submodule_search_locations or [spec.origin or ""]) if spec else []
        if spec and not any(map(os.path.exists, places)):
            yield from _files_of_finder(spec)
    for place in [paths.absolute(each) for each in places if os.path.exists(each)]:
        parent = os.path.dirname(place)
        # In a shared namespace, scan only this package's folder, such as zope/interface.
        own_part = os.path.join(parent, *normalise(package).split("-"))
        if own_part.startswith(place) and os.path.isdir(own_part) and not has_init(place):
            place = own_part
        for path in filter(is_native, files.under(place)):
            yield RecordedFile(
                path, os.path.relpath(path, parent).replace(os.sep, "/"), site=parent
            )


def _files_of_finder(spec: ModuleSpec) -> Iterator[RecordedFile]:
    """Yield the extension modules of a package whose folder exists only for its finder."""
    with StandardLibraryFirst():  # only such an editable needs it
        import pkgutil

    if spec.origin and is_native(os.path.basename(spec.origin)):
        folders = spec.name.split(".")[: None if spec.submodule_search_locations else -1]
        yield RecordedFile(spec.origin, "/".join([*folders, os.path.basename(spec.origin)]))
    locations = list(spec.submodule_search_locations or ())
    for module in pkgutil.iter_modules(locations, f"{spec.name}."):
        if inner := _find_spec(module.name, locations):
            yield from _files_of_finder(inner)


def _find_spec(name: str, folders: list[str] | None) -> ModuleSpec | None:
    try:
        return find_spec(name, folders) if name.replace(".", "_").isidentifier() else None
    except (ImportError, KeyError):  # a rebuild has failed, or the finder needs a parent imported
        return None
