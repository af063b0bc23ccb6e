"""Imports point one way, and the engine knows no vendor."""

import ast
from pathlib import Path

import pytest

import safeload

PACKAGE = Path(safeload.__file__).parent

# Lowest first. A layer may import itself and those before it. docs/architecture.md has this table.
ENGINE = [
    "_util _hints results errors causes",
    "binary",
    "system installed",
    "catalog",
    "already_loaded",
    "search",
    "request planning hooks",
    "parent child_probe child",
    "probing",
    "explain",
    "loading",
]
ABOVE_THE_ENGINE = [
    "vendors",
    "guarding",
    "isolation",
    "diagnosis",
    "api warm",
    "pathfinder pytest_plugin cli __init__ __main__",
]
LEVELS = {
    name: level for level, layer in enumerate(ENGINE + ABOVE_THE_ENGINE) for name in layer.split()
}


def is_for_type_checkers(node):
    return isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING"


def imports_of(file, at_run_time=False):
    """The top-level modules of safeload that a file imports, inside functions too."""
    package = ["safeload", *file.relative_to(PACKAGE).parts[:-1]]
    waiting = [ast.parse(file.read_text("utf-8"))]
    while waiting:
        node = waiting.pop()
        skips_body = at_run_time and is_for_type_checkers(node)
        waiting += node.orelse if skips_body else ast.iter_child_nodes(node)
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            start += node.module.split(".") if node.module else []
            names = [[*start, alias.name] for alias in node.names]
        else:
            continue
        yield from (name[1] for name in names if name[0] == "safeload" and name[1] in LEVELS)


def files_of(name):
    folder = PACKAGE / name
    return sorted(folder.rglob("*.py")) if folder.is_dir() else [folder.with_suffix(".py")]


def test_every_module_is_in_a_layer():
    names = {
        file.relative_to(PACKAGE).parts[0].removesuffix(".py") for file in PACKAGE.rglob("*.py")
    }
    assert names == set(LEVELS)


@pytest.mark.parametrize("name", LEVELS)
def test_imports_point_down(name):
    upward = {
        (file.name, imported)
        for file in files_of(name)
        for imported in imports_of(file, at_run_time=True)
        if LEVELS[imported] > LEVELS[name]
    }
    assert upward == set()


def test_the_engine_imports_no_vendor():
    engine = [file for name in " ".join(ENGINE).split() for file in files_of(name)]
    assert [file for file in engine if "vendors" in imports_of(file)] == []
    assert "vendors" in imports_of(PACKAGE / "pathfinder.py")  # so the search does find one
