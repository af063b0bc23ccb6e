"""The host's libraries that a child has to do without. Each is named in a warning, once."""

from __future__ import annotations

from .._util.log import warn_once

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from .._util.files import Identity
    from ..already_loaded import LoadedLibrary

    File = tuple[str, Identity | None]

# Those that die or hang in a second process, such as the ones that take a lock. One that
# hung may only be slow, so each maps to the longest wait that it is known to outlast.
_left_out: dict[File, float] = {}


def file_of(resident: LoadedLibrary) -> File:
    """What a child would open for it. The same path may hold another file later."""
    return resident.path, resident.binary.identity if resident.binary else None


def warn(reason: str) -> None:
    warn_once(f"{reason}; the child no longer mirrors this process exactly")


def leave_out(resident: LoadedLibrary, fate: str, waited: float | None) -> None:
    _left_out[file_of(resident)] = waited or float("inf")
    warn(f"{resident.path} {fate} in a second process, so probes leave it out")


def split(
    host: Sequence[LoadedLibrary], patience: float
) -> tuple[list[LoadedLibrary], list[LoadedLibrary]]:
    """The libraries that a child can load in `patience` seconds each, and those that it cannot."""
    for resident in host:
        if resident.deleted or not resident.binary:
            fate = "use the new file" if resident.binary else "leave it out"
            warn(f"{resident.path} has changed on disk since it was loaded, so probes {fate}")
    gaps = {r.path: r for r in host if not r.binary or _left_out.get(file_of(r), 0) >= patience}
    while gaps:  # what needs one of those would bring it back, or find another copy
        keys = {r.key for r in gaps.values()} - {r.key for r in host if r.path not in gaps}
        more = {r.path: r for r in host if r.path not in gaps and not keys.isdisjoint(r.needs)}
        if not more:
            break
        gaps |= more
    return [r for r in host if r.path not in gaps], list(gaps.values())
