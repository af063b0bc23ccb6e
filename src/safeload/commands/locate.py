"""Finds NVIDIA's headers, tools, and static and bitcode libraries."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from .. import already_loaded, catalog
from ..advice.errors import after_search, describe_places, not_found_error
from ..base import files
from ..base.errors import NotFoundError
from ..base.problems import Problem, either
from ..base.results import Candidate
from ..base.text import near_name, numbers_in
from ..catalog import search
from ..catalog.search import Place
from ..catalog.vendor import existing_folders
from ..catalog.vendors.nvidia import libraries, release
from ..catalog.vendors.nvidia.layouts import FILES, FOLDERS, LAYOUT, SYSTEM_ROOTS, library_of
from ..system.binary import Binary


def locate_all(kind: str, name: str, cuda: int | None) -> list[Candidate]:
    """List every copy, best first. Raises NotFoundError if there is none.

    Headers and tools should match the libraries in use, so the installations of loaded libraries
    are searched first. With `cuda`, copies for other majors are dropped. Without it, copies for
    another major than the loaded libraries' come last.
    """
    name = _canonical_name(kind, name)
    entry = libraries.by_name(library_of(name))
    loaded = _loaded_libraries_to_follow(entry)
    roots = _roots(entry, loaded)

    # One site-packages can hold two majors, so a copy beside a loaded library may not match it.
    preferred = cuda or next(filter(None, map(release.cuda_of, loaded)), None)
    fits: dict[object, tuple[bool, Candidate]] = {}
    for file, candidate in _matches(kind, name, roots):
        major = release.cuda_of_place(file, catalog.owner_of_path(file)) if preferred else None
        fits.setdefault(files.identity(file), (major in (None, preferred), candidate))
    found = [candidate for is_fitting, candidate in fits.values() if is_fitting]
    if not cuda:
        found += [candidate for is_fitting, candidate in fits.values() if not is_fitting]
    if not found:
        raise _not_found(kind, name, cuda, roots)
    return found


def _canonical_name(kind: str, name: str) -> str:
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


def _loaded_libraries_to_follow(wanted: catalog.Entry | None) -> list[Binary]:
    """List the loaded library of the same name, then cudart, then the rest of the toolkit."""
    loaded = [library.intact for library in already_loaded.libraries() if library.intact]
    order = filter(None, [wanted, libraries.by_name("cudart"), *libraries.TOOLKIT])
    return list(
        dict.fromkeys(each for entry in order for each in libraries.named(loaded, entry.name))
    )


def _roots(entry: catalog.Entry | None, loaded: list[Binary]) -> list[Place]:
    """List the roots around the loaded libraries, and then those of the search order."""
    searched = [
        *search.wheel_roots(LAYOUT, entry),
        *search.conda_roots(LAYOUT, entry),
        *search.variable_roots(LAYOUT, entry),
        *search.discovered_roots(LAYOUT, entry),
        *[(root, "system") for root in SYSTEM_ROOTS],
    ]
    found_via = {files.identity(root): via for root, via in reversed(searched)}
    near = [root for library in loaded for root in LAYOUT.roots_around(library.path)]
    return [(root, found_via.get(files.identity(root), "loaded")) for root in near] + searched


def _matches(kind: str, name: str, roots: Iterable[Place]) -> Iterator[tuple[str, Candidate]]:
    """Yield each matching file, and its candidate. A header's candidate is its folder."""
    for root, found_via in roots:
        for folder in existing_folders(root, FOLDERS[kind]):
            for pattern in FILES[kind][name]:
                for file in filter(os.path.isfile, files.expand(folder, pattern)):
                    if kind != "binary" or os.access(file, os.X_OK):
                        yield file, Candidate(folder if kind == "headers" else file, found_via)


def _not_found(kind: str, name: str, cuda: int | None, roots: list[Place]) -> NotFoundError:
    wanted = " or ".join(FILES[kind][name])
    if cuda:
        wanted += f" for CUDA {cuda}"
    headline = f"cannot find the {kind} {name!r}: no {wanted} is under any of these places"
    fixes = either("install the wheel that has it", "set CUDA_PATH to a toolkit")
    return not_found_error(after_search(headline, describe_places(roots), fixes))


# For `doctor`: nvrtc compiles the headers that `locate` returns, so their releases should match.


def header_conflicts(binaries: Sequence[Binary]) -> Iterator[Problem]:
    """Warn if nvrtc and the runtime's headers differ in their major or minor version."""
    for compiler in libraries.named(binaries, "nvrtc"):
        header = _runtime_header(release.cuda_of(compiler)) or _runtime_header(None)
        defined = re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", files.contents(header or ""))
        wanted = numbers_in(catalog.version_of(compiler) or "")[:2]
        if header is None or defined is None or len(wanted) < 2:
            continue
        found = int(defined[1]) // 1000, int(defined[1]) % 1000 // 10
        if found != wanted:
            yield Problem(
                "mixed-release",
                "warning",
                (compiler.path, header),
                f"nvrtc would compile the headers of CUDA {found[0]}.{found[1]}",
                (catalog.describe(compiler), f"The headers are in {os.path.dirname(header)}"),
                either(
                    f"install the runtime's headers for CUDA {wanted[0]}.{wanted[1]}",
                    f"install nvrtc {found[0]}.{found[1]}",
                ),
            )


def _runtime_header(cuda: int | None) -> str | None:
    try:
        return os.path.join(locate_all("headers", "cudart", cuda)[0].path, "cuda_runtime_api.h")
    except NotFoundError:
        return None
