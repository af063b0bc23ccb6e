"""Finding headers, tools, and static and bitcode libraries."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator

from .. import already_loaded
from .._util import files
from .._util.text import printable
from .._util.wording import near_name
from ..binary import Binary
from ..errors import NotFoundError
from ..installed.owners import owner_of_path
from ..nvidia import catalog, layouts, release
from ..nvidia.extras import FILES
from ..results import Candidate
from . import places


def locate(kind: str, name: str, cuda: int | None) -> list[Candidate]:
    """Every copy, best first. Raises NotFoundError if there is none."""
    name = _canonical(kind, name)
    entry = catalog.by_name(name.removesuffix("_device").removesuffix("_static"))
    roots = [
        *places.environment_roots(),
        *places.variable_roots(entry.variable if entry else None),
        *places.discovered_roots(),
        *[(root, "system") for root in layouts.SYSTEM_ROOTS],
    ]
    guides = _guides(entry)
    via = {files.identity(root): via for root, via in reversed(roots)}
    near = [root for guide in guides for root in layouts.roots_around(guide.path)]
    roots[:0] = [(root, via.get(files.identity(root), "loaded")) for root in near]

    found: dict[object, tuple[Candidate, int | None]] = {}
    for file, candidate in _matches(kind, name, roots):
        major = release.cuda_of_place(file, owner_of_path(file)) if cuda or guides else None
        if not cuda or major in (None, cuda):
            found.setdefault(files.identity(file), (candidate, major))
    if not found:
        wanted = " or ".join(FILES[kind][name]) + (f" for CUDA {cuda}" if cuda else "")
        lines = [f"cannot find the {kind} {name!r}: no {wanted} is under any of these places"]
        lines += places.describe(roots)
        lines.append("  Fix: install the wheel that has it, or set CUDA_PATH to a toolkit.")
        raise NotFoundError("\n".join(map(printable, lines)))
    # One site-packages can hold two majors, so being near a loaded library is not enough.
    loaded_major = next(filter(None, map(release.cuda_of, guides)), None)
    ranked = sorted(found.values(), key=lambda pair: pair[1] not in (None, loaded_major or pair[1]))
    return [candidate for candidate, _ in ranked]


def _canonical(kind: str, name: str) -> str:
    if not isinstance(kind, str) or not isinstance(name, str):
        raise TypeError(f"kind and name must be strings, not {kind!r} and {name!r}")
    if kind not in FILES:
        raise ValueError(f"kind must be one of {', '.join(FILES)}, not {kind!r}")
    if not name.strip() or "\0" in name:
        raise ValueError(f"the name is empty or contains a NUL byte: {name!r}")
    for known in FILES[kind]:
        if known.lower() == name.strip().lower():
            return known
    guess = near_name(name, FILES[kind])
    hint = f"Did you mean {guess!r}?" if guess else f"Known names: {', '.join(FILES[kind])}."
    raise NotFoundError(f"cannot find the {kind} {name!r}: the name is unknown. {hint}")


def _guides(entry: catalog.Entry | None) -> list[Binary]:
    """The loaded libraries whose installations count: the namesake, cudart, then the toolkit's."""
    ranked = []
    for resident in already_loaded.libraries():
        theirs = catalog.by_file_name(resident.key)
        if theirs and resident.intact and (theirs is entry or theirs.kind == "toolkit"):
            ranked.append(((theirs is not entry, theirs.name != "cudart"), resident.intact))
    return [binary for _, binary in sorted(ranked, key=lambda pair: pair[0])]


def _matches(
    kind: str, name: str, roots: Iterable[places.Place]
) -> Iterator[tuple[str, Candidate]]:
    for root, via in roots:
        for folder in layouts.folders(root, kind):
            for file in (f for pattern in FILES[kind][name] for f in files.expand(folder, pattern)):
                if os.path.isfile(file) and (kind != "binary" or os.access(file, os.X_OK)):
                    yield file, Candidate(folder if kind == "headers" else file, via)
