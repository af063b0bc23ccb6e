"""When a library cannot work with what it is bound to. Loads and conflict reports both ask here."""

from __future__ import annotations

import os

from .._util import files
from .._util.versions import numbers_in
from ..installed.owners import owner_of
from ..results import Conflict
from ..system import loader
from . import catalog
from .release import cuda_of, describe, version_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

    from ..binary import Binary

_FINGERPRINT = 1 << 20  # enough of a file to hold its build id and its symbols


def violations(bindings: Sequence[tuple[Binary, Binary]]) -> Iterator[Conflict]:
    """The errors among (user, provider) pairs. A finding's `paths` are such a pair."""
    for user, provider in bindings:
        entry = catalog.entry_of(provider)
        if entry and entry.kind != "driver" and not _shipped_together(user, provider):
            others = [other for same, other in bindings if same is user and other is not provider]
            found = (
                _mixed_major(user, provider)
                or _mixed_release(user, provider)
                or _too_old(user, provider, others)
            )
            if found:
                yield Conflict(found[0], "error", (user.path, provider.path), *found[1:])


def _shipped_together(user: Binary, provider: Binary) -> bool:
    owner = owner_of(user)
    return owner is not None and owner.intact and owner == owner_of(provider)


def _mixed_major(user: Binary, provider: Binary) -> tuple[str, str, str] | None:
    ours, theirs = cuda_of(user), cuda_of(provider)
    if ours is None or theirs is None or ours == theirs:
        return None
    return (
        "mixed-major",
        f"{describe(user)} is for CUDA {ours}, but is bound to {describe(provider)}, "
        f"which is for CUDA {theirs}",
        f"install both for one CUDA major: {_name(user)} for CUDA {theirs}, "
        f"or {_name(provider)} for CUDA {ours}",
    )


def _mixed_release(user: Binary, provider: Binary) -> tuple[str, str, str] | None:
    first, second = catalog.entry_of(user), catalog.entry_of(provider)
    if not (first and second and first.family and first.family == second.family):
        return None
    ours, theirs = version_of(user), version_of(provider)
    if ours and theirs:
        # Sources differ in length: a file may say 9.1.0 where its wheel says 9.1.0.70.
        pairs = zip(numbers_in(ours), numbers_in(theirs), strict=False)
        differ = any(a != b for a, b in pairs)
    else:  # then the copy that came with the user is the measure
        twin = loader.try_read(os.path.join(os.path.dirname(user.path), provider.soname or ""))
        differ = twin is not None and not _same_contents(twin, provider)
    if not differ:
        return None
    return (
        "mixed-release",
        f"{describe(user)} is bound to {describe(provider)}, and they must come from one release",
        f"keep a single copy of {first.family}, or call safeload.load({first.family!r}) "
        f"before whatever loads {provider.path}",
    )


def _same_contents(first: Binary, second: Binary) -> bool:
    return first.identity == second.identity or (
        first.size == second.size
        and files.contents(first.path, _FINGERPRINT) == files.contents(second.path, _FINGERPRINT)
    )


def _too_old(user: Binary, provider: Binary, others: list[Binary]) -> tuple[str, str, str] | None:
    key, entry = loader.name_key(provider.soname or ""), catalog.entry_of(provider)
    # An import with no version names no library. Between NVIDIA's own, its prefix does.
    guess = entry if catalog.entry_of(user) else None
    lacking = provider.lacking(
        symbol
        for library, symbol in user.imports()
        if (loader.name_key(library) == key if library else guess and guess.owns(symbol))
    )
    for other in others:
        lacking = other.lacking(lacking)
    if not lacking:
        return None
    return (
        "too-old",
        f"{describe(user)} needs {lacking[0]}, which {describe(provider)} lacks",
        f"upgrade {_name(provider)}, or load a newer copy before whatever loads {provider.path}",
    )


def _name(binary: Binary) -> str:
    owner, entry = owner_of(binary), catalog.entry_of(binary)
    return owner.name if owner else entry.name if entry else os.path.basename(binary.path)


def is_part_of(file_name: str, binary: Binary) -> bool:
    """Whether a library opens a file of this name, by this name, while it runs."""
    part = catalog.by_file_name(file_name)
    entry = catalog.entry_of(binary) if part and part.kind == "part" else None
    if not (entry and part) or entry.kind == "part" or part.family != entry.family:
        return False
    # nvrtc 12.9 asks for builtins 12.9 by name, so those of 12.1 do not concern it.
    ours = numbers_in(version_of(binary) or "")[:2]
    ours = ours or catalog.release_order(binary.soname or "")[:1]
    return all(a == b for a, b in zip(ours, catalog.release_order(file_name), strict=False))
