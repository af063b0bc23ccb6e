"""How vendors' rules, and the engine's messages, speak of a file."""

from __future__ import annotations

from collections.abc import Sequence

from ..binary import Binary
from ..results import Conflict
from .releases import owner_of, version_of


def describe(binary: Binary) -> str:
    """Return a file's path, with its version and its package where those are known."""
    owner, version = owner_of(binary), version_of(binary)
    facts = []
    if version and not (owner and owner.version == version):
        facts.append(version)
    if owner:
        facts.append(str(owner))
    return f"{binary.path} ({', '.join(facts)})" if facts else binary.path


def warning(kind: str, binaries: Sequence[Binary], problem: str, remedy: str) -> Conflict:
    """Make a warning whose message ends by describing the files."""
    listed = " and ".join(map(describe, binaries))
    paths = tuple(binary.path for binary in binaries)
    return Conflict(kind, "warning", paths, f"{problem}: {listed}", remedy)


def origin(path: str, importer: str | None) -> str:
    """Name what loads a library, in words that follow "before"."""
    return f"importing {importer}" if importer else f"whatever loads {path}"
