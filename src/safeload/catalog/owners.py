"""Finds the wheel or conda package that installed a file, from the file's place alone.

`importlib.metadata` is slow to import, and would see only this interpreter's environment.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator

from ..base import files, paths
from ..base.record import Record
from ..system.binary import Binary

_MAX_DEPTH = 10  # folders between a file and its site-packages or conda prefix
# Where an environment, and a user's own installation, have site-packages under their prefix.
if sys.platform == "win32":
    _SITES = ("Lib/site-packages", "Python*/site-packages")
else:
    _SITES = (
        "lib/python*/site-packages",
        "lib64/python*/site-packages",
        "lib/python*/dist-packages",
    )


class Owner(Record):
    """An installed package."""

    kind: str  # "wheel" or "conda"
    name: str
    version: str
    root: str  # site-packages, or the environment's prefix
    intact: bool = True  # the file is still the one that the package installed

    def __str__(self) -> str:
        return f"{self.kind} {self.name} {self.version}"


@functools.cache
def owner_of(binary: Binary) -> Owner | None:
    """Return the package that owns a library. The answer is kept until the file changes."""
    return owner_of_path(binary.path)


def owner_of_path(path: str) -> Owner | None:
    """Return the package that owns a file."""
    # Both spellings: a link may lead into a package, or from a package into an installer's cache.
    for file in dict.fromkeys([paths.real(path), path]):
        for root, relative in _ancestors(file):
            names = files.listing(root)
            if "conda-meta" in names:
                owner = _conda_owner(root, relative)
            else:
                wheels = [name for name in names if name.endswith(".dist-info")]
                owner = _wheel_owner(root, relative, wheels)
            if owner:
                return owner
    return None


def conda_owner_of(path: str) -> Owner | None:
    """Return the conda package that lists a file, even if a .dist-info folder lists it too."""
    for root, relative in _ancestors(paths.real(path)):
        if os.path.isdir(os.path.join(root, "conda-meta")):
            return _conda_owner(root, relative)
    return None


def owner_of_data_file(path: str, package: str) -> Owner | None:
    """Return the wheel `package` if it installed a file under a prefix, outside site-packages."""
    file_name = os.path.basename(path)
    for prefix, relative in _ancestors(path):
        if relative not in (f"lib/{file_name}", f"Library/bin/{file_name}"):
            continue
        for site in [prefix, *_sites_in(prefix)]:
            # RECORD spells such a file relative to site-packages, as in ../../libfoo.so.
            rows = [_record_row(site, wheel, f"/{file_name}") for wheel in _wheels(site, package)]
            claims = [row for row in rows if row]
            if claims:
                return _best_claim(site, path, claims)
    return None


def data_roots(site: str, package: str) -> list[str]:
    """List the folders that may hold the data files of the wheel `package`, if `site` has it."""
    if not _wheels(site, package):
        return []
    return prefixes_of(site) or [site]  # --target puts data files beside the packages


def prefixes_of(site: str) -> list[str]:
    """List the prefixes that have this folder as their site-packages."""
    if not site.endswith("-packages"):
        return []
    return [prefix for prefix, _ in _ancestors(site) if site in _sites_in(prefix)]


def _sites_in(prefix: str) -> list[str]:
    return [site for pattern in _SITES for site in files.expand(prefix, pattern)]


def _wheels(site: str, package: str) -> list[str]:
    found = files.expand(site, f"{package.replace('-', '_')}-*.dist-info")
    return [os.path.basename(path) for path in found]


def _ancestors(path: str) -> Iterator[tuple[str, str]]:
    """Yield each folder above a file, with the file's path relative to that folder."""
    root, relative = os.path.split(path)
    for _ in range(_MAX_DEPTH):
        yield root, relative
        root, name = os.path.split(root)
        if not name:
            return
        relative = f"{name}/{relative}"


def _wheel_owner(site: str, relative: str, wheels: list[str]) -> Owner | None:
    # Reading every RECORD is slow, so wheels named like the file's top folder go first.
    top_folder = relative.partition("/")[0].partition(".")[0].lower()
    likely = [wheel for wheel in wheels if top_folder in wheel.lower()]
    unlikely = [wheel for wheel in wheels if wheel not in likely]
    for group in (likely, unlikely):
        rows = [_record_row(site, wheel, f"\n{relative}") for wheel in group]
        claims = [row for row in rows if row]
        if claims:
            return _best_claim(site, os.path.join(site, relative), claims)
    return None


class _Claim(Record):
    """A wheel's RECORD row for one file. The hash and the size may be empty."""

    wheel: str
    digest: str
    size: str


def _record_row(site: str, wheel: str, ending: str) -> _Claim | None:
    """Find the row whose path has this ending. A line break stands for the start of the path."""
    record = b"\n" + files.contents(os.path.join(site, wheel, "RECORD"))
    if "," in ending:  # CSV puts such a path in quotes
        ending = ending.replace("\n", '\n"') + '"'
    _, found, rest = record.partition(os.fsencode(ending) + b",")
    if not found:
        return None
    row = rest.partition(b"\n")[0].strip().decode(errors="replace")
    digest, _, size = row.partition(",")
    return _Claim(wheel, digest, size)


def _best_claim(site: str, path: str, claims: list[_Claim]) -> Owner:
    """Choose the wheel whose row matches the file. Wheels can overwrite each other's files."""
    size = str(os.path.getsize(path)) if os.path.exists(path) else None
    matching = [claim for claim in claims if claim.size in ("", size)]
    if len(matching) > 1:
        digest = _digest(path)
        matching = [claim for claim in matching if claim.digest == digest] or matching
    best = (matching or claims)[0]
    name, _, version = best.wheel.removesuffix(".dist-info").rpartition("-")
    return Owner("wheel", name.replace("_", "-"), version, site, intact=bool(matching))


def _digest(path: str) -> str:
    import base64

    encoded = base64.urlsafe_b64encode(bytes.fromhex(files.sha256(path) or ""))
    return "sha256=" + encoded.decode().rstrip("=")


def _conda_owner(prefix: str, relative: str) -> Owner | None:
    folder = os.path.join(prefix, "conda-meta")
    file_name = relative.rpartition("/")[2].lower()

    def is_unlikely(record: str) -> bool:
        package = record.rsplit("-", 2)[0]
        return package.rpartition("-")[2] not in file_name

    # Each record is NAME-VERSION-BUILD.json, and lists the package's files as JSON strings.
    records = [name for name in files.listing(folder) if name.endswith(".json")]
    quoted_path = b'"%s"' % os.fsencode(relative)
    for record in sorted(records, key=is_unlikely):
        if record.count("-") >= 2 and quoted_path in files.contents(os.path.join(folder, record)):
            name, version, _ = record.rsplit("-", 2)
            return Owner("conda", name, version, prefix)
    return None
