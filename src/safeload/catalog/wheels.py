"""The packages that pip and its like have installed.

A failed search reads every package's record, so this is written for speed.
`importlib.metadata` makes a path object for each row, and leaves out the files that are gone.
"""

from __future__ import annotations

import binascii
import functools
import os
from collections.abc import Iterable, Iterator

from ..base import files, paths
from ..base.modules import find_spec, module_path
from . import owners
from .packages import Holding, NativeFile, Package, has_init, is_native, normalise

_INFO_ENDINGS = (".dist-info", ".egg-info")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def installed(sites: Iterable[str] | None = None) -> list[Package]:
    """List the packages of the module path. As for an import, the first of each name counts."""
    found: dict[str, Package] = {}
    for site in dict.fromkeys(module_path() if sites is None else sites):
        for package in _in_site(site):
            found.setdefault(package.key, package)
    return list(found.values())


def holding(path: str) -> Holding | None:
    """Return the wheel that installed a native file, and its record of that file."""
    owner = owners.owner_of_path(path)
    identity = files.identity(path)
    for package in installed([owner.root] if owner else None):
        if owner is None or package.key == normalise(owner.name):
            for file in package.files:
                if file.path == path or (owner and identity == files.identity(file.path)):
                    return Holding(package, file)
    return None


def _in_site(site: str) -> list[Package]:
    names = [name for name in sorted(files.listing(site)) if name.endswith(_INFO_ENDINGS)]
    infos = [name for name in names if not name.startswith("~")]  # what pip was about to delete
    by_key: dict[str, list[Package]] = {}
    for info in [os.path.join(site, name) for name in infos]:
        package = _read(info, _change_time(os.path.join(info, "RECORD")))
        by_key.setdefault(package.key, []).append(package)
    # `pip install --target --upgrade` leaves the record of the old version behind.
    return [min(each, key=_mismatches) if len(each) > 1 else each[0] for each in by_key.values()]


def _mismatches(package: Package) -> int:
    return sum(file.is_as_recorded() is False for file in package.files)


def _change_time(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None


@functools.lru_cache(maxsize=8192)
def _read(info: str, change_time: int | None) -> Package:
    site, folder_name = os.path.split(info)
    name, version, *_ = *folder_name.rpartition(".")[0].split("-"), ""
    rows = files.contents(os.path.join(info, "RECORD")).splitlines()
    natives = list(_native_rows(site, rows))
    top_modules = _top_modules(info, rows)

    direct_url = files.contents(os.path.join(info, "direct_url.json"))
    is_editable = b'"editable":true' in b"".join(direct_url.split())
    if is_editable or not rows:  # then the record does not have the package's files
        top_modules = _declared_modules(info) or [*top_modules, name.lower().partition(".")[0]]
        top_modules = list(dict.fromkeys(top_modules))
        recorded = {file.path for file in natives}
        found = [file for module in top_modules for file in _files_on_disk(site, module, name)]
        natives += [file for file in found if file.path not in recorded]

    package = Package("wheel", name.replace("_", "-"), version, info, natives)
    package.top_modules = top_modules
    return package


def _native_rows(site: str, rows: list[bytes]) -> Iterator[NativeFile]:
    for row in rows:
        lowered = row.lower()
        if row.count(b",") < 2 or not (b".so" in row or b".dll" in lowered or b".pyd" in lowered):
            continue
        # RECORD is CSV, and only its first column can have a comma or a quote.
        spelled, digest, size = row.rsplit(b",", 2)
        if spelled.startswith(b'"'):
            spelled = spelled[1:-1].replace(b'""', b'"')
        relative = spelled.decode("utf-8", "surrogateescape").replace("\\", "/")
        path = _place_of(site, relative) if is_native(relative.rpartition("/")[2]) else None
        if path:
            known_size = int(size) if size.strip().isdigit() else None
            in_site = site if path.startswith(os.path.join(site, "")) else None
            yield NativeFile(path, relative, known_size, _hex_of(digest), in_site)


def _place_of(site: str, relative: str) -> str | None:
    """Return the path of a recorded file. None means that the installer has dropped the file."""
    path = os.path.normpath(os.path.join(site, relative))
    if not relative.startswith("../") or os.path.lexists(path) or owners.prefixes_of(site):
        return path
    # `--target` moves a data file into the target, or drops it, and leaves the row as it was.
    moved = os.path.normpath(os.path.join(site, relative.replace("../", "")))
    return moved if os.path.lexists(moved) else None


def _hex_of(digest: bytes) -> str | None:
    algorithm, _, encoded = digest.partition(b"=")
    if algorithm != b"sha256":
        return None
    if len(encoded) == 64:  # some build tools write hex, against the standard
        return encoded.decode("ascii", "replace").lower()
    try:
        return binascii.a2b_base64(encoded.translate(_FROM_URL_SAFE) + b"==").hex()
    except ValueError:
        return None


def _top_modules(info: str, rows: list[bytes]) -> list[str]:
    starts = [row.partition(b"/__init__.py,")[0] for row in rows if b"/__init__.py," in row]
    starts += [row.partition(b".py,")[0] for row in rows if b"/" not in row.partition(b",")[0]]
    names = [start.decode("utf-8", "replace") for start in starts]
    return [name for name in names if name.isidentifier() and "_editable" not in name]


def _declared_modules(info: str) -> list[str]:
    text = files.contents(os.path.join(info, "top_level.txt")).decode("utf-8", "replace")
    return [name for name in text.split() if name.isidentifier()]


def _files_on_disk(site: str, module: str, package: str) -> Iterator[NativeFile]:
    """Yield the native files of a top-level module, wherever the import system finds it."""
    places = [os.path.join(site, module)]
    if not os.path.isdir(places[0]):
        spec = find_spec(module) if module.isidentifier() else None
        places = list(spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    for place in [paths.absolute(each) for each in places if os.path.exists(each)]:
        parent = os.path.dirname(place)
        # Packages that share a namespace are named for their own part of it, as zope.interface is.
        own_part = os.path.join(parent, *normalise(package).split("-"))
        if own_part.startswith(place) and os.path.isdir(own_part) and not has_init(place):
            place = own_part
        for path in filter(is_native, files.under(place)):
            yield NativeFile(path, os.path.relpath(path, parent).replace(os.sep, "/"), site=parent)
