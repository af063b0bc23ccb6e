"""The wheel or conda package that installed a file, told from the file's place alone.

`importlib.metadata` is slow to import, and would see only this interpreter's environment.
"""

from __future__ import annotations

import os

from . import paths
from .record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from .binary import Binary

_MAX_DEPTH = 10


class Owner(Record):
    kind: str  # "wheel" or "conda"
    name: str
    version: str
    root: str  # site-packages, or the environment's prefix
    intact: bool = True  # the file is still the one that the package installed

    def __str__(self) -> str:
        return f"{self.kind} {self.name} {self.version}"


_owners: dict[Binary, Owner | None] = {}


def owner_of(binary: Binary) -> Owner | None:
    if binary not in _owners:
        _owners[binary] = owner_of_path(binary.path)
    return _owners[binary]


def owner_of_path(path: str) -> Owner | None:
    # Both spellings: a link may lead into a package, or from one into an installer's cache.
    for file in dict.fromkeys([paths.real(path), path]):
        for root, relative in _ancestors(file):
            names = paths.listing(root)
            if "conda-meta" in names:
                owner = _conda_package(root, relative)
            elif wheels := [name for name in names if name.endswith(".dist-info")]:
                owner = _wheel(root, relative, wheels)
            else:
                continue
            if owner:
                return owner
    return None


def _ancestors(path: str) -> Iterator[tuple[str, str]]:
    root, relative = os.path.split(path)
    for _ in range(_MAX_DEPTH):
        yield root, relative
        root, name = os.path.split(root)
        if not name:
            return
        relative = f"{name}/{relative}"


def _wheel(root: str, relative: str, wheels: list[str]) -> Owner | None:
    """Reading every RECORD is slow, so those named like the file's top folder go first."""
    top = relative.partition("/")[0].partition(".")[0].lower()
    likely = [wheel for wheel in wheels if top in wheel.lower()]
    path = os.path.join(root, relative)
    for group in (likely, [wheel for wheel in wheels if wheel not in likely]):
        claims = {wheel: claim for wheel in group if (claim := _claim(root, wheel, relative))}
        if not claims:
            continue
        # Wheels for two CUDA majors overwrite each other's files. The last installed fits.
        size = str(os.path.getsize(path)) if os.path.exists(path) else None
        fitting = [wheel for wheel, claim in claims.items() if claim[1] in ("", size)]
        if len(fitting) > 1:
            digest = _digest(path)
            fitting = [wheel for wheel in fitting if claims[wheel][0] == digest] or fitting
        name, _, version = (fitting or list(claims))[0].removesuffix(".dist-info").rpartition("-")
        return Owner("wheel", name.replace("_", "-"), version, root, bool(fitting))
    return None


def _claim(root: str, wheel: str, relative: str) -> tuple[str, str] | None:
    """The hash and size that a wheel's RECORD gives for a file."""
    record = b"\n" + paths.contents(os.path.join(root, wheel, "RECORD"))
    _, found, rest = record.partition(b"\n" + os.fsencode(relative) + b",")
    digest, _, size = rest.partition(b"\n")[0].strip().decode(errors="replace").partition(",")
    return (digest, size) if found else None


def _digest(path: str) -> str:
    import base64
    import hashlib

    encoded = base64.urlsafe_b64encode(hashlib.sha256(paths.contents(path)).digest())
    return "sha256=" + encoded.decode().rstrip("=")


def _conda_package(root: str, relative: str) -> Owner | None:
    folder = os.path.join(root, "conda-meta")
    file_name = relative.rpartition("/")[2].lower()
    packages = [name.rsplit("-", 2) for name in paths.listing(folder) if name.endswith(".json")]
    packages.sort(key=lambda parts: parts[0].rpartition("-")[2] not in file_name)
    quoted = b'"%s"' % os.fsencode(relative)
    for parts in packages:
        if len(parts) == 3 and quoted in paths.contents(os.path.join(folder, "-".join(parts))):
            return Owner("conda", parts[0], parts[1], root)
    return None
