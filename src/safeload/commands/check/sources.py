"""Reads a package's Python source, to learn which of its modules reach native code."""

from __future__ import annotations

import ast
import os
import re
import warnings
from collections.abc import Iterator

from ...base import files
from ...base.modules import find_spec, with_parents
from ...catalog.packages import NEVER_IMPORTED, Package, module_holding
from ..series import import_plan

_USES_AN_FFI = re.compile(rb"ctypes|cffi")
_LOADS_A_LIBRARY = re.compile(
    rb"(CDLL|WinDLL|LoadLibrary|[lL]oad_library|find_library|dlopen)\(|cdll[.\[]|windll\["
)
_SCRIPTS = re.compile(r"__main__|setup|conftest|test_.*")  # modules that are not for importing


def may_load_libraries(package: Package) -> bool:
    """Say whether a package has code that loads a library through ctypes or cffi."""
    return any(_loads_a_library(files.contents(path)) for _, path in _python_modules(package))


def modules_to_import(package: Package) -> list[str]:
    """List the package's modules that own native code, or whose source mentions some.

    Importing any other module would show nothing, and that module may be a script.
    """
    owning = {name for file in package.files for name in with_parents(module_holding(file) or "")}
    names = {name.rpartition(".")[2] for name in owning} | {each.name for each in package.files}
    mention = re.compile(rb"\b(%s)\b" % b"|".join(map(re.escape, map(os.fsencode, names - {""}))))

    def reaches_native_code(top: str) -> bool:
        paths = [path for _, path in _modules_under(top)]
        if not paths or _has_virtual_folder(top):  # only an import can reveal its files
            return package.has_own_finder or bool(package.files)
        sources = map(files.contents, paths)
        return any(_loads_a_library(each) or (names and mention.search(each)) for each in sources)

    return [name for name in package.modules() if name in owning or reaches_native_code(name)]


def _has_virtual_folder(module: str) -> bool:
    spec = find_spec(module) if "." not in module else None
    return spec is not None and not all(map(os.path.isdir, spec.submodule_search_locations or ()))


def _loads_a_library(source: bytes) -> bool:
    return bool(_USES_AN_FFI.search(source) and _LOADS_A_LIBRARY.search(source))


def modules_mentioning(package: Package, name: str) -> list[str]:
    """List the package's modules that name another module, the outermost first."""
    found = [module for module, path in _python_modules(package) if _mentions(path, name)]
    return sorted(found, key=lambda module: (module.count("."), len(module), module))


def _mentions(path: str, name: str) -> bool:
    """Look for a module's name in the import statements, and in strings that hold a dotted name."""
    source = files.contents(path)
    if os.fsencode(name) not in source:
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about escapes in the package's own strings
            tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return any(name in dotted.split(".") for dotted in map(_dotted_name, ast.walk(tree)))


def _dotted_name(node: ast.AST) -> str:
    match node:
        case ast.alias(name=text) | ast.ImportFrom(module=str(text)) | ast.Constant(str(text)):
            return text if text.replace(".", "_").isidentifier() else ""
    return ""


def _python_modules(package: Package) -> Iterator[tuple[str, str]]:
    """Yield the name and the file of each Python module, other than tests and scripts."""
    for top in package.modules():
        yield from _modules_under(top)


def _modules_under(top: str) -> Iterator[tuple[str, str]]:
    origin = import_plan(top).candidate.path
    if not os.path.basename(origin).startswith("__init__."):
        if origin.endswith(".py"):
            yield top, origin
        return
    folder = os.path.dirname(origin)
    for path in files.under(folder):
        relative, suffix = os.path.splitext(os.path.relpath(path, folder))
        parts = [part for part in relative.split(os.sep) if part != "__init__"]
        if suffix == ".py" and all(map(_is_for_importing, parts)):
            yield ".".join([top, *parts]), path


def _is_for_importing(name: str) -> bool:
    return name.isidentifier() and name not in NEVER_IMPORTED and not _SCRIPTS.fullmatch(name)
