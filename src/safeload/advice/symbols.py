"""Explains an undefined symbol: which library should define it, and how to get one that does."""

from __future__ import annotations

import os
import re
import sys

from ..base import files
from ..base.causes import UndefinedSymbol
from ..base.text import listed
from ..catalog import installers, requirements
from ..engine.verdict import Verdict
from ..system import headers, loader
from . import Explanation, packages, remedies

_PATH_VARIABLE = "PATH" if sys.platform == "win32" else "LD_LIBRARY_PATH"
_MAX_LISTED = 6
_FOR_AN_OLDER_GLIBC = (
    "use a build for an older glibc, build it from source, or move to a newer image"
)
_MANGLED_START = re.compile(r"_Z(?:T[ISV])?(?:(?P<nested>N[KVRO]*)|(?=\d|St))")
_NAME_LENGTH = re.compile(r"St(?=\d)|\d{1,4}")


def explain_symbol(cause: UndefinedSymbol, verdict: Verdict) -> Explanation:
    """Explain a symbol, or a symbol version, that nothing in the process defines."""
    needed = [_with_readable_name(cause.symbol)] if cause.symbol else []
    if cause.version:
        needed.append(f"version {cause.version}")
    needs = f"{cause.dependent} needs {', '.join(needed)}"

    glibc = loader.glibc_version()
    if glibc and re.fullmatch(r"GLIBC_[\d.]+", cause.version or ""):
        problem = f"{needs}, and this system has glibc {glibc}"
        return Explanation("undefined-symbol", problem, _FOR_AN_OLDER_GLIBC)

    problem = f"{needs}, which {_who_lacks_it(cause, verdict)}"
    chooser = _chooser_of(cause.provider, verdict) if cause.provider else None
    facts = (f"That copy comes from {chooser}",) if chooser else ()
    violation = requirements.violation_for_file(cause.dependent, cause.provider)
    if violation:
        problem += f". {packages.describe_violation(violation)}"
    remedy = remedies.tried(verdict)
    if remedy is None:
        remedy = packages.for_violation(violation) if violation else _other_versions(cause, verdict)
    return Explanation("undefined-symbol", problem, remedy, facts)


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
    """List the dependencies that may be of the wrong version. A package's own files are not."""
    package = packages.package_of(cause.dependent)
    own = {files.identity(file.path) for file in package.files} if package else set()
    others = [each.path for each in packages.dependencies_of(verdict) if each.identity not in own]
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


def _other_versions(cause: UndefinedSymbol, verdict: Verdict) -> str | None:
    """Say what to install, given that no installed file helps."""
    if _is_pythons(cause):
        return "use a build for this version of Python"
    if cause.provider and (package := packages.package_of(cause.provider)):
        return f"{installers.change_version(package)}, or use a build that was made for {package}"
    if cause.provider:
        return f"upgrade {cause.provider}, or use a build that was made for that version"
    if either := packages.change_either_side(cause.dependent, packages.peers_of(verdict)):
        return either
    names = list(map(os.path.basename, _suspects(cause, verdict)))
    return f"use the version of {listed(names)} that it was built for" if names else None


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
