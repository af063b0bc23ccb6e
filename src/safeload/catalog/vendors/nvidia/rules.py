"""NVIDIA's rules on which libraries work together.

`binding_conflicts` checks each dependent against the copy of a library that it is bound to. Its
errors stop a load. `process_conflicts` checks a whole process, and only warns.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence

from ....base import files
from ....base.problems import Problem, either
from ....base.text import numbers_in
from ....system import headers, loader
from ....system.binary import Binary, Binding
from ... import ImporterOf, describe, origin, owner_of_path, version_of, warning
from . import libraries, release
from .libraries import entry_of
from .release import cuda_of


def binding_conflicts(bindings: Sequence[Binding], importer_of: ImporterOf) -> Iterator[Problem]:
    """Yield an error for each binding to one of NVIDIA's libraries that breaks a rule.

    Both files must be for one CUDA major. Files of one family must be of one release. And the
    provider must export every symbol that the dependent expects of it. Only the first broken rule
    is reported. Two intact files of one package are assumed to work together.
    """
    for dependent, provider in bindings:
        entry = entry_of(provider)
        if entry is None or entry.is_driver or _shipped_together(dependent, provider):
            continue
        conflict = (
            _mixed_major(dependent, provider)
            or _mixed_release(dependent, provider, importer_of)
            or _too_old(dependent, provider, bindings, importer_of)
        )
        if conflict:
            yield conflict


def _shipped_together(dependent: Binary, provider: Binary) -> bool:
    first, second = owner_of_path(dependent.path), owner_of_path(provider.path)
    if not (first and second and first.is_intact and second.is_intact):
        return False
    return (first.package.root, first.package.key) == (second.package.root, second.package.key)


def _mixed_major(dependent: Binary, provider: Binary) -> Problem | None:
    wanted, found = cuda_of(dependent), cuda_of(provider)
    if wanted is None or found is None or wanted == found:
        return None
    user, used = _package_name(dependent), _package_name(provider)
    headline = f"{user} is for CUDA {wanted}, but gets a library for CUDA {found}"
    fixes = f"install {user} for CUDA {found}", f"install {used} for CUDA {wanted}"
    return _error("mixed-major", dependent, provider, headline, *fixes)


def _error(kind: str, dependent: Binary, provider: Binary, headline: str, *fixes: str) -> Problem:
    fact = f"{describe(dependent)} is bound to {describe(provider)}"
    return Problem(
        kind, "error", (dependent.path, provider.path), headline, (fact,), either(*fixes)
    )


def _mixed_release(dependent: Binary, provider: Binary, importer_of: ImporterOf) -> Problem | None:
    family = _family(dependent)
    if family is None or family != _family(provider) or not _releases_differ(dependent, provider):
        return None
    earlier = origin(provider.path, importer_of(provider.path))
    headline = f"the files of {family} must come from one release"
    fixes = f"call safeload.load({family!r}) before {earlier}", f"install only one {family}"
    return _error("mixed-release", dependent, provider, headline, *fixes)


def _family(binary: Binary) -> str | None:
    entry = entry_of(binary)
    return entry.family if entry else None


def _releases_differ(dependent: Binary, provider: Binary) -> bool:
    wanted, found = version_of(dependent), version_of(provider)
    if wanted and found:
        # Versions differ in length: a file may say 9.1.0 where its wheel says 9.1.0.70.
        return any(a != b for a, b in zip(numbers_in(wanted), numbers_in(found), strict=False))
    # With no versions, compare the provider with the copy that lies beside the dependent.
    sibling = headers.try_read(os.path.join(os.path.dirname(dependent.path), provider.soname or ""))
    states = [files.FileState.read(each.path) for each in (sibling, provider) if each]
    return len({(state.size, state.head) for state in states}) > 1


def _too_old(
    dependent: Binary, provider: Binary, bindings: Sequence[Binding], importer_of: ImporterOf
) -> Problem | None:
    """Report a symbol that the provider lacks, unless another dependency exports it."""
    lacking = provider.missing_exports(_symbols_expected_of(provider, dependent))
    for other_dependent, other_provider in bindings:
        if other_dependent is dependent and other_provider is not provider:
            lacking = other_provider.missing_exports(lacking)
    if not lacking:
        return None
    earlier = origin(provider.path, importer_of(provider.path))
    headline = f"{_package_name(dependent)} gets a {provider.name} that is too old"
    fixes = f"upgrade {_package_name(provider)}", f"load a newer copy before {earlier}"
    problem = _error("too-old", dependent, provider, headline, *fixes)
    return problem.with_facts(f"{dependent.name} needs {lacking[0]}, which that copy lacks")


def _symbols_expected_of(provider: Binary, dependent: Binary) -> Iterator[str]:
    key = loader.name_key(provider.soname or "")
    # An unversioned import does not name its library. If the dependent is NVIDIA's too, the
    # symbol's prefix identifies the library.
    by_prefix = entry_of(provider) if entry_of(dependent) else None
    for library, symbol in dependent.imports():
        if library:
            if loader.name_key(library) == key:
                yield symbol
        elif by_prefix and by_prefix.owns(symbol):
            yield symbol


def _package_name(binary: Binary) -> str:
    owner = owner_of_path(binary.path)
    named = owner.package if owner else entry_of(binary)
    return named.name if named else os.path.basename(binary.path)


def process_conflicts(binaries: Sequence[Binary]) -> Iterator[Problem]:
    """Warn of two CUDA majors in one process, and of an nvJitLink that is older than nvrtc."""
    first = release.first_of_each_major(binaries)
    majors = sorted(first)
    if len(majors) > 1:
        yield warning(
            "mixed-major",
            [first[major] for major in majors],
            f"CUDA {' and '.join(map(str, majors))} are loaded side by side",
            "if handles pass between them, install one major's packages only",
        )

    linkers, compilers = libraries.named(binaries, "nvJitLink"), libraries.named(binaries, "nvrtc")
    for linker, compiler in itertools.product(linkers, compilers):
        found, wanted = _major_and_minor(linker), _major_and_minor(compiler)
        if found and found[:1] == wanted[:1] and found < wanted:
            yield warning(
                "too-old",
                [linker, compiler],
                "nvJitLink is older than nvrtc, so it will refuse nvrtc's LTO output",
                f"upgrade nvJitLink to {wanted[0]}.{wanted[1]} or later",
            )


def _major_and_minor(binary: Binary) -> tuple[int, ...]:
    return numbers_in(version_of(binary) or "")[:2]
