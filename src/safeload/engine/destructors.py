"""Chooses the libraries whose destructors a child runs, when it must spare the host's."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

from ..base import paths
from ..base.causes import ChildDeath
from ..parent import Child
from ..system import headers, loader, native
from ..system.binary import Binary
from .host import dependencies_first
from .traces import split_names

Library = tuple[bytes, tuple[int, ...]]  # as `native.exit_normally` takes it


def in_order(files: Sequence[Binary]) -> list[Library]:
    """List those of some files that the host has not loaded, each before its dependencies."""
    new = [binary for binary in files if not native.runs_no_code(os.fsencode(binary.path), 0)]
    by_name = {loader.name_key(binary.name): binary for binary in new}

    def dependencies_of(binary: Binary) -> list[Binary]:
        return list(filter(None, map(by_name.get, map(loader.name_key, binary.needed))))

    ordered = reversed(dependencies_first(new, dependencies_of))
    return [(os.fsencode(binary.path), binary.destructors) for binary in ordered]


def exit_sparing_host(child: Child, replayed: Collection[str], seconds: float) -> ChildDeath | None:
    """Have a child exit, and finalise only its new libraries. Return how that failed, if it did."""
    if not child.is_reachable():
        return None
    values, failure = child.run([("libraries",)], seconds)
    if isinstance(failure, ChildDeath):
        return failure
    names = split_names(values[0]) if values and isinstance(values[0], bytes) else []
    library_paths = [paths.absolute(paths.short(name)) for name in names if os.path.dirname(name)]
    files = map(headers.try_read, [path for path in library_paths if path not in replayed])
    return child.exit(seconds, in_order(list(filter(None, files))))
