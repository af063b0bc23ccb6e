"""A target's files within one folder."""

from __future__ import annotations

import os

from .. import catalog
from .._util import files, paths
from ..system import loader
from .target import Target


def files_in(folder: str, target: Target) -> list[str]:
    """List the target's files in a folder, newest first, and each file under one name."""
    names = sorted(filter(target.matches, files.listing(folder)))
    names.sort(key=catalog.release_order, reverse=True)
    if target.entry and target.entry.is_driver:
        # The link that has the soname says which file fits the kernel. Any other is a leftover.
        names = [name for name in names if name.endswith(".so.1")] or names
    spellings: dict[object, list[str]] = {}
    for name in names:
        path = os.path.join(folder, name)
        spellings.setdefault(files.identity(path) or path, []).append(path)
    found = [_usual_spelling(links) for links in spellings.values()]
    if len(found) > 1:
        _move_soname_copy_first(folder, found)
    return found


def _usual_spelling(links: list[str]) -> str:
    """Choose libfoo.so.1 over libfoo.so and libfoo.so.1.2.3, as the loader would."""
    return min(links, key=lambda path: (path.endswith(".so"), len(path)))


def _move_soname_copy_first(folder: str, found: list[str]) -> None:
    """Prefer the copy that dependents will open. A wheel holds copies where links should be."""
    newest = loader.try_read(found[0])
    if newest is None or newest.soname is None:
        return
    named = os.path.join(folder, newest.soname)
    copy = loader.try_read(named) if named in found else None
    if copy and copy.size == newest.size:
        found.remove(named)
        found.insert(0, named)


def is_stub(path: str) -> bool:
    """Say whether a file is only for linking against. A stub has the real name and exports."""
    return os.path.basename(os.path.dirname(paths.real(path))) == "stubs"
