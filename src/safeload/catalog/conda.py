"""Reads conda's records: the JSON files in an environment's conda-meta folder."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from ..base import files
from ..base.modules import module_path
from ..base.shadows import import_module
from .packages import Owner, Package, RecordedFile, is_native, prefixes_of


def installed() -> list[Package]:
    """List the packages of each conda environment that this Python uses."""
    around_sites = [prefix for site in module_path() for prefix in prefixes_of(site)]
    prefixes = {files.identity(prefix): prefix for prefix in [*around_sites, sys.prefix]}
    return [package for prefix in prefixes.values() for package in installed_in(prefix)]


def installed_in(prefix: str) -> list[Package]:
    """List the packages of one conda environment."""
    return list(filter(None, map(_package, sorted(_records_in(prefix)))))


def owner_in(prefix: str, path: str) -> Owner | None:
    """Return the package of a conda environment that installed a file."""
    name, relative = os.path.basename(path), os.path.relpath(path, prefix).replace(os.sep, "/")

    def is_unlikely(record: str) -> bool:
        package = os.path.basename(record).rsplit("-", 2)[0]  # NAME-VERSION-BUILD.json
        return package.rpartition("-")[2] not in name.lower()

    # Parsing every record is slow, so only those that mention the file's name are parsed.
    for record in sorted(_records_in(prefix), key=is_unlikely):
        package = _package(record) if os.fsencode(name) + b'"' in files.contents(record) else None
        if package and relative in package.conda_files:
            natives = (file for file in package.files if file.relative == relative)
            return Owner(package, next(natives, None) or _recorded_file(prefix, relative, {}))
    return None


def _records_in(prefix: str) -> list[str]:
    return list(files.expand(prefix, "conda-meta/*.json"))


def _package(record: str) -> Package | None:
    """Return a record's package, unless pip has removed or replaced that package."""
    package = _parse(record, files.change_time(record))
    return None if package is None or _is_undone_by_pip(package) else package


@functools.lru_cache(maxsize=8192)
def _parse(record: str, change_time: int | None) -> Package | None:
    """Parse a record, unless it is damaged. One record is one `Package`, until it changes."""
    json = import_module("json")  # only a conda environment needs it
    prefix = os.path.dirname(os.path.dirname(record))
    try:
        fields = json.loads(files.contents(record))
        name, version = fields["name"], fields["version"]
        details = (fields.get("paths_data") or {}).get("paths") or []
        by_path = {row.get("_path", "").replace("\\", "/"): row for row in details}
        depends = dict([*each.split(), ""][:2] for each in fields.get("depends") or ())
        relatives = [each.replace("\\", "/") for each in fields["files"] or ()]
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    rows = {relative: by_path.get(relative, {}) for relative in relatives}

    infos = _info_folders(prefix, relatives)
    natives = [
        _recorded_file(prefix, relative, row)
        for relative, row in rows.items()
        if is_native(relative) and row.get("path_type") != "softlink"  # its target has a row too
    ]
    package = Package("conda", name, version, prefix, infos[0] if infos else None, natives)
    package.all_infos, package.conda_record = infos, record
    package.conda_files = {relative: row.get("sha256") for relative, row in rows.items()}
    package.conda_depends = {key: depends[key] for key in depends if key[:2] != "__"}  # as __glibc
    return package


def _recorded_file(prefix: str, relative: str, row: dict[str, Any]) -> RecordedFile:
    # conda writes the prefix into some files as it installs them, which changes their hash.
    sha256 = row.get("sha256_in_prefix") or row.get("sha256")
    above, in_site, _ = relative.rpartition("site-packages/")
    site = _join(prefix, above + in_site) if in_site else None
    return RecordedFile(_join(prefix, relative), relative, row.get("size_in_bytes"), sha256, site)


def _is_undone_by_pip(package: Package) -> bool:
    """Say whether pip has removed conda's package, or has installed the same version over it.

    Some conda packages ship an INSTALLER file that names pip, so the file's hash must differ from
    conda's record too.
    """
    if package.info is None:
        return False
    installer = os.path.join(package.info, "INSTALLER")
    if files.contents(installer).strip() not in (b"pip", b"uv"):
        return not os.path.exists(package.info)
    relative = os.path.relpath(installer, package.root).replace(os.sep, "/")
    return files.sha256(installer) != package.conda_files.get(relative)


def _info_folders(prefix: str, relatives: list[str]) -> list[str]:
    infos = []
    for relative in relatives:
        above, in_site, below = relative.partition("site-packages/")
        folder = below.partition("/")[0]
        if folder.endswith((".dist-info", ".egg-info")):
            infos.append(above + in_site + folder)
    return [_join(prefix, info) for info in dict.fromkeys(infos)]


def _join(prefix: str, relative: str) -> str:
    return os.path.normpath(os.path.join(prefix, relative))
