"""How glibc varies a search folder by machine: glibc-hwcaps, $LIB and $PLATFORM.

Only the loader knows its values for these. It is asked, once, when a folder first needs them.
"""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Iterable

assert sys.platform != "win32"

from .. import process
from ..native.linux import loader_path
from .linux_environment import loader_variables

_SECONDS = 10


def with_variants(folders: Iterable[str]) -> list[str]:
    """Put before each folder its subfolders for this processor, as the loader does."""
    expanded: list[str] = []
    for folder in folders:
        parent = os.path.join(folder, "glibc-hwcaps")
        if os.path.isdir(parent):
            expanded += filter(os.path.isdir, [f"{parent}/{name}" for name in _active_hwcaps()])
        expanded.append(folder)
    return expanded


def expand_tokens(path: str, origin: str | None = None) -> str:
    """Replace $ORIGIN, $LIB and $PLATFORM. A token whose value is unknown stays as it is."""
    if "$" not in path:
        return path
    if origin is not None:
        path = _replace(path, "ORIGIN", origin)
    for token, key in (("LIB", "dl_dst_lib"), ("PLATFORM", "dl_platform")):
        if _replace(path, token, "") != path and key in _diagnostics():
            path = _replace(path, token, _diagnostics()[key])
    return path


def _replace(path: str, token: str, value: str) -> str:
    expanded, *pieces = path.replace(f"${{{token}}}", value).split(f"${token}")
    for piece in pieces:
        is_longer_name = piece[:1].isalnum() or piece.startswith("_")  # as in $LIBRARY
        expanded += (f"${token}" if is_longer_name else value) + piece
    return expanded


def _active_hwcaps() -> list[str]:
    names = _diagnostics().get("dl_hwcaps_subdirs", "").split(":")
    active = int(_diagnostics().get("dl_hwcaps_subdirs_active", "0"), 16)
    return [name for bit, name in enumerate(names) if active >> bit & 1]


@functools.cache
def _diagnostics() -> dict[str, str]:
    """Run `ld.so --list-diagnostics`. It prints nothing of use before glibc 2.34, or on musl."""
    output = b""
    loader = process.Process()
    try:
        loader.start([loader_path(), "--list-diagnostics"], loader_variables())
        deadline = time.monotonic() + _SECONDS
        while time.monotonic() < deadline:
            has_ended = loader.ending()
            _, more, _ = loader.receive(0 if has_ended else 0.01)
            output += more
            if has_ended and not more:
                break
    finally:
        loader.close()
    lines = [line.partition("=") for line in os.fsdecode(output).splitlines()]
    return {key: value.strip('"') for key, _, value in lines}
