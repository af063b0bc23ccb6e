"""Explains an undefined symbol: which library should define it, and how to get one that does."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

from ..already_loaded import LoadedLibrary, libraries
from ..base.causes import UndefinedSymbol
from ..base.text import shell_command
from ..catalog import owners, requirements
from ..system import headers, loader
from ..system.binary import BadBinary, Binary
from . import Explanation, remedies

_MANGLED_START = re.compile(r"_Z(?:T[ISV])?(?:(?P<nested>N[KVRO]*)|(?=\d|St))")
_NAME_LENGTH = re.compile(r"St(?=\d)|\d{1,4}")

# The libraries that a file most often uses without declaring them.
_COMMONLY_UNDECLARED = (
    *("libm.so.6", "libmvec.so.1", "librt.so.1", "libdl.so.2", "libpthread.so.0", "libutil.so.1"),
    *("libresolv.so.2", "libgcc_s.so.1", "libstdc++.so.6", "libatomic.so.1", "libgomp.so.1"),
    *("libgfortran.so.5", "libz.so.1", "libbz2.so.1", "liblzma.so.5", "libcrypt.so.1"),
    *("libuuid.so.1", "libcrypto.so.3", "libssl.so.3", "libblas.so.3", "liblapack.so.3"),
)


def explain_symbol(cause: UndefinedSymbol, culprit: LoadedLibrary | None) -> Explanation:
    """Explain a symbol, or a symbol version, that nothing in the process defines."""
    needed = [_with_readable_name(cause.symbol)] if cause.symbol else []
    if cause.version:
        needed.append(f"version {cause.version}")
    needs = f"{cause.dependent} needs {', '.join(needed)}"

    glibc = loader.glibc_version()
    if glibc and re.fullmatch(r"GLIBC_[\d.]+", cause.version or ""):
        problem = f"{needs}, and this system has glibc {glibc}"
        remedy = "use a build for an older glibc, build it from source, or move to a newer image"
        return Explanation("undefined-symbol", problem, remedy)

    if culprit:
        problem = f"{needs}, which the {culprit.key} already in this process lacks: "
        problem += remedies.describe(culprit)
    elif cause.provider:
        problem = f"{needs}, which {cause.provider} lacks"
    else:
        problem = f"{needs}, which is not defined"

    violation = requirements.violation_for_file(cause.dependent, cause.provider)
    if culprit and cause.better_copy:
        remedy = remedies.load_first(cause.better_copy, culprit)
    elif violation:
        problem += f". {remedies.describe_violation(violation)}"
        remedy = remedies.for_violation(violation)
    elif cause.provider:
        remedy = _upgrade_advice(cause.provider)
    else:
        remedy = _advice_without_provider(cause)
    return Explanation("undefined-symbol", problem, remedy)


def _with_readable_name(symbol: str) -> str:
    """Put a C++ symbol's qualified name before it. The types of its arguments stay mangled."""
    start = _MANGLED_START.match(symbol)
    if start is None:
        return symbol
    parts, position = [], start.end()
    while length := _NAME_LENGTH.match(symbol, position):
        position = length.end()
        if length[0] == "St":
            parts.append("std")
            continue
        parts.append(symbol[position : position + int(length[0])])
        position += int(length[0])
        if not start["nested"]:
            break
    return f"{'::'.join(parts)} ({symbol})" if parts else symbol


def _upgrade_advice(provider: str) -> str:
    owner = owners.installer_of(provider)
    if owner is None:
        return f"upgrade {provider}"
    upgrade = (
        ("conda", "update") if owner.package.kind == "conda" else ("pip", "install", "--upgrade")
    )
    command = shell_command(*upgrade, owner.package.name)
    return f"{command}, or use a build that was made for {owner.package}"


def _advice_without_provider(cause: UndefinedSymbol) -> str:
    """Say how to get a symbol that no declared dependency is expected to define.

    The dependent probably uses a library without declaring it. Look for the symbol in the files of
    the dependent's package, in common system libraries, and in libraries loaded with local scope.
    """
    symbol = cause.symbol or ""
    if symbol.startswith(("Py", "_Py")):
        return "use a build for this version of Python"
    for library in filter(None, map(headers.try_read, _likely_definers(cause.dependent))):
        if library.path != cause.dependent and _defines(library, symbol):
            call = f"safeload.load({library.path!r}, scope='global')"
            return f"{library.path} defines it, so first call {call}"
    return "first load the library that defines it, with scope='global', or use another build"


def _likely_definers(dependent: str) -> Iterator[str]:
    owner = owners.installer_of(dependent)
    if owner:
        yield from (file.path for file in owner.package.files)
    yield from filter(None, map(loader.resolve, _COMMONLY_UNDECLARED))
    yield from (library.path for library in libraries() if not library.is_global)


@functools.lru_cache(maxsize=4096)  # a failure is explained for the log, and again for the error
def _defines(library: Binary, symbol: str) -> bool:
    try:
        return library.is_library and not library.missing_exports([symbol])
    except BadBinary:
        return False
