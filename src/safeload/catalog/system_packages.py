"""Reads the records of the system's package manager."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from ..base import files, paths
from ..base.shadows import StandardLibraryFirst

_RPM = "/usr/bin/rpm"
_RPM_SECONDS = 10


def upstream_version(path: str) -> str | None:
    """Return the version of the project that dpkg or rpm has installed a file from."""
    name = debian_package_of(path)
    packaged = _debian_version(name) if name else _rpm_version(path)
    # As in 1:1.2.13.dfsg-1. To go back to an older release, Debian writes 2.0+really1.9.
    upstream = re.match(r"(?:\d+:)?(?:.*really)?(\d+(?:\.\d+)*)", packaged or "")
    return upstream[1] if upstream else None


def _debian_version(package: str) -> str | None:
    name = re.escape(package.partition(":")[0])  # an architecture may follow
    status = files.contents("/var/lib/dpkg/status").decode(errors="replace")
    found = re.search(rf"^Package: {name}\n(?:.+\n)*?Version: (.+)", status, re.MULTILINE)
    return found[1] if found else None


def _rpm_version(path: str) -> str | None:
    if not os.path.isfile(_RPM):
        return None
    with StandardLibraryFirst():  # rpm's database has several formats, so only rpm can read it
        import subprocess

    words = [_RPM, "--query", "--queryformat", "%{VERSION}", "--file", paths.real(path)]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            words, stderr=subprocess.DEVNULL, text=True, timeout=_RPM_SECONDS
        )
    return None


def debian_package_of(path: str) -> str | None:
    """Name the package of Debian or Ubuntu that has installed a file."""
    real_path = paths.real(path)
    if not real_path.startswith(("/usr/", "/lib")):
        return None
    # /lib is a link to /usr/lib, and a package may list either.
    lines = {b"\n%s\n" % os.fsencode(each) for each in (real_path, real_path.removeprefix("/usr"))}
    for listing in files.expand("/var/lib/dpkg/info", "*.list"):
        listed = files.contents(listing)
        if any(line in listed for line in lines):
            return os.path.basename(listing).removesuffix(".list")
    return None
