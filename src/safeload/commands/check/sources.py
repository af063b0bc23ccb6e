"""Reads a package's Python source, to learn which modules reach native code or are optional."""

from __future__ import annotations

import ast
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress

from ...base import files
from ...base.modules import find_spec, with_parents
from ...catalog.packages import NEVER_IMPORTED, Package, module_holding
from ..series import import_plan

_USES_AN_FFI = re.compile(rb"ctypes|cffi")
_LOADS_A_LIBRARY = re.compile(
    rb"(CDLL|WinDLL|LoadLibrary|[lL]oad_library|find_library|dlopen)\(|cdll[.\[]|windll\["
)
_CATCHES_IMPORT_ERROR = re.compile(r"\b(ImportError|Exception|BaseException)\b")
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
    nodes = ast.walk(_parse_if_it_has(path, name))
    return any(name in dotted.split(".") for dotted in map(_dotted_name, nodes))


def _dotted_name(node: ast.AST) -> str:
    match node:
        case ast.alias(name=text) | ast.ImportFrom(module=str(text)) | ast.Constant(str(text)):
            return text if text.replace(".", "_").isidentifier() else ""
    return ""


def is_optional(package: Package, module: str) -> bool:
    """Say whether a package is written to go on without one of its modules, or without its parent.

    Some other module must catch the failure of that import, and none may require the import.
    """
    outermost = {name for top in package.modules() for name in with_parents(top)}
    inner = [name for name in with_parents(module) if name not in outermost]
    return any(_is_only_attempted(package, name) for name in inner)


def _is_only_attempted(package: Package, module: str) -> bool:
    attempted: set[str] = set()
    required: set[str] = set()
    for importer, path in _python_modules(package):
        if module in with_parents(importer):
            continue
        tree = _parse_if_it_has(path, module.rpartition(".")[2])
        anchor = importer if _is_init(path) else importer.rpartition(".")[0]
        required.update(_imported_by(tree.body, anchor))
        for node in ast.walk(tree):
            attempted.update(_imported_by(_statements_that_may_fail(node), anchor))
    return module in attempted - required


def _statements_that_may_fail(node: ast.AST) -> list[ast.stmt]:
    """Return the body of a `try` or of a `with suppress(...)` that goes on after an ImportError."""
    match node:
        case ast.Try(body=body, handlers=handlers):
            for handler in handlers:
                if handler.type is None or _CATCHES_IMPORT_ERROR.search(ast.unparse(handler.type)):
                    raises = any(isinstance(each, ast.Raise) for each in ast.walk(handler))
                    return [] if raises else body
        case ast.With(body=body, items=[item]):
            manager = ast.unparse(item)
            if "suppress(" in manager and _CATCHES_IMPORT_ERROR.search(manager):
                return body
    return []


def _imported_by(statements: list[ast.stmt], anchor: str) -> Iterator[str]:
    """Yield the modules that some statements may import. Relative imports start at `anchor`."""
    for statement in statements:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            start: list[str] = []
            if isinstance(statement, ast.ImportFrom):
                start += [anchor.rsplit(".", statement.level - 1)[0]] if statement.level else []
                start += [statement.module] if statement.module else []
            for alias in statement.names:
                yield from with_parents(".".join([*start, alias.name]))


def _parse_if_it_has(path: str, word: str) -> ast.Module:
    """Parse a file. The tree is empty if the file lacks the word, or is not valid Python."""
    source = files.contents(path)
    if os.fsencode(word) in source:
        with warnings.catch_warnings(), suppress(SyntaxError, ValueError, RecursionError):
            warnings.simplefilter("ignore")  # about escapes in the package's own strings
            return ast.parse(source)
    return ast.Module(body=[], type_ignores=[])


def _is_init(path: str) -> bool:
    return os.path.basename(path).startswith("__init__.")


def _python_modules(package: Package) -> Iterator[tuple[str, str]]:
    """Yield the name and the file of each Python module, other than tests and scripts."""
    for top in package.modules():
        yield from _modules_under(top)


def _modules_under(top: str) -> Iterator[tuple[str, str]]:
    origin = import_plan(top).candidate.path
    if not _is_init(origin):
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
