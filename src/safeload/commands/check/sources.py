"""Reads a package's Python source, to learn which of its modules reach native code."""

from __future__ import annotations

import ast
import os
import re
import warnings
from collections.abc import Iterator

from ...base import files
from ...catalog.packages import NEVER_IMPORTED, Package
from ..series import import_plan

_USES_AN_FFI = re.compile(rb"ctypes|cffi")
_LOADS_A_LIBRARY = re.compile(
    rb"(CDLL|WinDLL|LoadLibrary|[lL]oad_library|find_library|dlopen)\(|cdll[.\[]|windll\["
)
_SCRIPTS = re.compile(r"__main__|setup|conftest|test_.*")  # modules that are not for importing


def may_load_libraries(package: Package) -> bool:
    """Say whether a package has code that loads a library through ctypes or cffi."""
    sources = (files.contents(path) for _, path in _python_modules(package))
    return any(_USES_AN_FFI.search(each) and _LOADS_A_LIBRARY.search(each) for each in sources)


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
        origin = import_plan(top).candidate.path
        if not os.path.basename(origin).startswith("__init__."):
            if origin.endswith(".py"):
                yield top, origin
            continue
        folder = os.path.dirname(origin)
        for path in files.under(folder):
            relative, suffix = os.path.splitext(os.path.relpath(path, folder))
            parts = [part for part in relative.split(os.sep) if part != "__init__"]
            if suffix == ".py" and all(map(_is_for_importing, parts)):
                yield ".".join([top, *parts]), path


def _is_for_importing(name: str) -> bool:
    return name.isidentifier() and name not in NEVER_IMPORTED and not _SCRIPTS.fullmatch(name)
