"""The packages that conda has installed."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from ..base import files
from ..base.modules import module_path
from . import owners
from .packages import Holding, NativeFile, Package, is_native


def installed() -> list[Package]:
    """List the packages of each conda environment that this Python uses."""
    records = [(prefix, record) for prefix in _prefixes() for record in _records(prefix, "*")]
    return list(filter(None, [_package(prefix, record) for prefix, record in records]))


def holding(path: str) -> Holding | None:
    """Return the conda package that installed a native file, and its record of that file."""
    owner = owners.conda_owner_of(path)
    if owner is None:
        return None
    identity = files.identity(path)
    for record in _records(owner.root, f"{owner.name}-{owner.version}-*"):
        package = _package(owner.root, record)
        if package is None:
            continue
        for file in package.files:
            if files.identity(file.path) == identity:
                return Holding(package, file)
    return None


def _prefixes() -> list[str]:
    around_sites = [prefix for site in module_path() for prefix in owners.prefixes_of(site)]
    prefixes = {files.identity(prefix): prefix for prefix in [*around_sites, sys.prefix]}
    return [each for each in prefixes.values() if os.path.isdir(os.path.join(each, "conda-meta"))]


def _records(prefix: str, pattern: str) -> Iterator[dict[str, Any]]:
    for path in sorted(files.expand(prefix, f"conda-meta/{pattern}.json")):
        try:
            record = json.loads(files.contents(path))
        except ValueError:
            continue
        if isinstance(record, dict) and {"name", "version", "files"} <= record.keys():
            yield record


def _package(prefix: str, record: dict[str, Any]) -> Package | None:
    """Return a record's package, or None if pip has since removed or replaced that package."""
    relatives = [each.replace("\\", "/") for each in record["files"] or ()]
    info = _info_folder(prefix, relatives)
    if info and not os.path.exists(info):
        return None
    if info and _is_pips_now(prefix, info, record):
        return None

    details = _details(record)
    natives = []
    for relative in filter(is_native, relatives):
        detail = details.get(relative, {})
        if detail.get("path_type") == "softlink":  # its target has a row of its own
            continue
        # conda writes the prefix into some files as it installs them.
        sha256 = detail.get("sha256_in_prefix") or detail.get("sha256")
        above, in_site, _ = relative.rpartition("site-packages/")
        site = _join(prefix, above + in_site) if in_site else None
        path = _join(prefix, relative)
        natives.append(NativeFile(path, relative, detail.get("size_in_bytes"), sha256, site))
    return Package("conda", record["name"], record["version"], info, natives)


def _is_pips_now(prefix: str, info: str, record: dict[str, Any]) -> bool:
    """Say whether pip has installed the same version over conda's. Some of conda's name pip too."""
    installer = os.path.join(info, "INSTALLER")
    if files.contents(installer).strip() not in (b"pip", b"uv"):
        return False
    relative = os.path.relpath(installer, prefix).replace(os.sep, "/")
    return files.sha256(installer) != _details(record).get(relative, {}).get("sha256")


def _details(record: dict[str, Any]) -> dict[str, dict[str, Any]]:
    rows = (record.get("paths_data") or {}).get("paths") or []
    return {row.get("_path", "").replace("\\", "/"): row for row in rows}


def _info_folder(prefix: str, relatives: list[str]) -> str | None:
    for relative in relatives:
        above, in_site, below = relative.partition("site-packages/")
        folder = below.partition("/")[0]
        if folder.endswith((".dist-info", ".egg-info")):
            return _join(prefix, above + in_site + folder)
    return None


def _join(prefix: str, relative: str) -> str:
    return os.path.normpath(os.path.join(prefix, relative))
