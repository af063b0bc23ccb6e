"""Explains an undefined symbol: which library should define it, and how to get one that does."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress

from .. import catalog
from ..base import files
from ..base.causes import UndefinedSymbol
from ..base.problems import Fixes, Problem, either
from ..base.text import listed
from ..catalog import installers, requirements
from ..engine.verdict import Verdict
from ..system import headers, loader
from ..system.binary import BadBinary
from . import packages, remedies, with_status

_PATH_VARIABLE = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
_MAX_LISTED = 6
_FOR_AN_OLDER_GLIBC = either(
    "use a build for an older glibc", "build it from source", "move to a newer image"
)
_DRIVERS_SYMBOL = re.compile(r"(cu|nvml)[A-Z]")
_NEW_ABI = "cxx11"  # in a mangled name. In the old ABI, a string is "Ss"
_RUST_HASH = re.compile(r"h[0-9a-f]{16}")
_MANGLED_START = re.compile(r"_Z(?:T[ISV])?(?:(?P<nested>N[KVRO]*)|(?=\d|St))")
_NAME_LENGTH = re.compile(r"St(?=\d)|\d{1,4}")


def explain_symbol(cause: UndefinedSymbol, verdict: Verdict) -> Problem:
    """Explain a symbol, or a symbol version, that nothing in the process defines."""
    needed = [_with_readable_name(cause.symbol)] if cause.symbol else []
    if cause.version:
        needed.append(f"version {cause.version}")
    needs = f"{cause.dependent} needs {', '.join(needed)}"

    glibc = loader.glibc_version()
    if glibc and re.fullmatch(r"GLIBC_[\d.]+", cause.version or ""):
        headline = f"{needs}, and this system has glibc {glibc}"
        return with_status("undefined-symbol", headline, _FOR_AN_OLDER_GLIBC)

    if driver := driver_that_lacks(cause, verdict):
        fixes = either("upgrade the driver", "install a build for an older CUDA")
        return with_status("undefined-symbol", f"{needs}, which the driver lacks: {driver}", fixes)

    headline = f"{needs}, which {_who_lacks_it(cause, verdict)}"
    chooser = _chooser_of(cause.provider, verdict) if cause.provider else None
    facts = [f"That copy comes from {chooser}"] if chooser else []
    if other_build := packages.other_build_behind(cause.dependent):
        fact, fixes = other_build
        facts.append(fact)
    elif violation := requirements.violation_for_file(cause.dependent, cause.provider):
        facts.append(packages.describe_violation(violation))
        fixes = packages.for_violation(violation)
    elif other_abi := _other_abi(cause, verdict):
        headline, fixes = f"{needs}, {other_abi.headline}", other_abi.fixes
        facts += other_abi.facts
    else:
        fixes = _other_versions(cause, verdict)
    return with_status("undefined-symbol", headline, remedies.tried(verdict) or fixes, *facts)


def driver_that_lacks(cause: UndefinedSymbol, verdict: Verdict) -> str | None:
    """Return the driver, if it is the dependency that should have defined a symbol."""
    suspects = [cause.provider] if cause.provider else []
    if not suspects and _DRIVERS_SYMBOL.match(cause.symbol or ""):
        suspects = [each.path for each in packages.dependencies_of(verdict)]
    return next((each for each in suspects if catalog.is_driver(os.path.basename(each))), None)


def _other_abi(cause: UndefinedSymbol, verdict: Verdict) -> Problem | None:
    """Look for a dependency that has the same function, for libstdc++'s other ABI."""
    wanted = cause.symbol or ""
    name = _qualified_name(wanted)
    for library in packages.dependencies_of(verdict) if name else ():
        with suppress(BadBinary):
            for export in library.exports():
                old, new = (export, wanted) if _NEW_ABI in wanted else (wanted, export)
                differs = (
                    _NEW_ABI in new
                    and _NEW_ABI not in old
                    and ("Ss" in old or f"B5{_NEW_ABI}" in new)
                )
                if differs and name[-1] in export and _qualified_name(export) == name:
                    return _explain_abi(cause.dependent, library.path, export)
    return None


def _explain_abi(dependent: str, library: str, export: str) -> Problem:
    package, peer = packages.package_of(dependent), packages.package_of(library)
    setting = f"_GLIBCXX_USE_CXX11_ABI={int(_NEW_ABI in export)}"
    fact = f"{library} has that function as {export}, so it was built with {setting}"
    own = package.name if package else os.path.basename(dependent)
    fixes = either(f"get a build of {own} with {setting}, as {peer or library} has")
    return with_status("undefined-symbol", "and is built for the other C++ ABI", fixes, fact)


def _who_lacks_it(cause: UndefinedSymbol, verdict: Verdict) -> str:
    if culprit := verdict.culprit:
        return f"the {culprit.key} already in this process lacks: {remedies.describe(culprit)}"
    if cause.provider:
        return f"{cause.provider} lacks"
    suspects = []
    for path in _suspects(cause, verdict):
        chooser = _chooser_of(path, verdict)
        suspects.append(f"{path} (from {chooser})" if chooser else path)
    return f"none of its dependencies defines: {listed(suspects)}" if suspects else "is not defined"


def _suspects(cause: UndefinedSymbol, verdict: Verdict) -> list[str]:
    """List the dependencies that may be of the wrong version. A package's own files are not.

    Those whose packages violate a requirement come first.
    """
    package = packages.package_of(cause.dependent)
    own = {files.identity(file.path) for file in package.files} if package else set()
    others = [each.path for each in packages.dependencies_of(verdict) if each.identity not in own]
    others.sort(key=lambda path: requirements.violation_for_file(cause.dependent, path) is None)
    return [] if _is_pythons(cause) else others[:_MAX_LISTED]


def _is_pythons(cause: UndefinedSymbol) -> bool:
    return (cause.symbol or "").startswith(("Py", "_Py"))


def _chooser_of(path: str, verdict: Verdict) -> str | None:
    """Say what has led the loader to a dependency's file."""
    if verdict.culprit and verdict.culprit.preloaded:
        return "LD_PRELOAD"
    folder, dependent = os.path.dirname(path), headers.try_read(verdict.blamed_file)
    has_rpath = dependent and (dependent.runpath or dependent.rpath)
    own_folders = loader.own_folders(dependent) if dependent and has_rpath else []
    if files.identity(folder) in map(files.identity, own_folders):
        return f"the RPATH of {os.path.basename(verdict.blamed_file)}"
    if files.identity(folder) in map(files.identity, loader.library_path()):
        return _PATH_VARIABLE
    return "the system's folders" if loader.is_system(folder) else None


def _other_versions(cause: UndefinedSymbol, verdict: Verdict) -> Fixes:
    """Say what to install, given that no installed file helps."""
    if _is_pythons(cause):
        return either("use a build for this version of Python")
    if cause.provider and (package := packages.package_of(cause.provider)):
        return either(
            installers.change_version(package), f"use a build that was made for {package}"
        )
    if cause.provider:
        return either(f"upgrade {cause.provider}", "use a build that was made for that version")
    if fixes := packages.change_either_side(cause.dependent, packages.peers_of(verdict)):
        return fixes
    names = list(map(os.path.basename, _suspects(cause, verdict)))
    return either(f"use the version of {listed(names)} that it was built for") if names else ()


def _with_readable_name(symbol: str) -> str:
    """Put a C++ or Rust symbol's qualified name before it. The symbol itself stays mangled."""
    parts = _qualified_name(symbol)
    return f"{'::'.join(parts)} ({symbol})" if parts else symbol


def _qualified_name(symbol: str) -> list[str]:
    start = _MANGLED_START.match(symbol)
    if start is None:
        return []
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
    return [part for part in parts if not _RUST_HASH.fullmatch(part)]
