"""Imports point one way, and the engine knows no vendor."""

import ast
import graphlib
from pathlib import Path

import pytest

import safeload
from support import command

pytestmark = pytest.mark.portable

PACKAGE = Path(safeload.__file__).parent

# Lowest first. A layer may import itself and those before it. docs/architecture.md has this list.
LAYERS = [
    "base",
    "system",
    "already_loaded",
    "tracing",
    "catalog",
    "catalog.vendors",
    "steps",
    "child_probe",
    "parent",
    "engine",
    "advice",
    "guarding",
    "commands",
    "api",
    "pathfinder",
    "pytest_plugin",
    "commands.cli",
    "__init__",
    "__main__",
]


def name_of(file):
    parts = file.relative_to(PACKAGE).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


FILES = {name_of(file): file for file in PACKAGE.rglob("*.py")}


def imports_of(name):
    """The files of safeload that a file imports, inside functions and for type checkers too."""
    folder = FILES[name].relative_to(PACKAGE).parts[:-1]
    for node in ast.walk(ast.parse(FILES[name].read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.level:
            start = [*folder[: len(folder) + 1 - node.level], *filter(None, [node.module])]
            for alias in node.names:
                module = ".".join([*start, alias.name])
                yield module if module in FILES else ".".join(start) or "__init__"


def layer_of(name):
    return max((each for each in LAYERS if f"{name}.".startswith(f"{each}.")), key=len)


def test_every_layer_has_a_file():
    assert set(map(layer_of, FILES)) == set(LAYERS)


def test_imports_point_down():
    upward = {
        (name, imported)
        for name in FILES
        for imported in imports_of(name)
        if LAYERS.index(layer_of(imported)) > LAYERS.index(layer_of(name))
    }
    assert upward == set()


def test_no_file_imports_itself_through_others():
    graph = {name: set(imports_of(name)) for name in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_the_engine_imports_no_vendor():
    def users_of_vendors(layers):
        names = [name for name in FILES if layer_of(name) in layers]
        return [name for name in names if "catalog.vendors" in map(layer_of, imports_of(name))]

    # The engine's `__init__` only has the catalog filled.
    assert users_of_vendors(LAYERS[LAYERS.index("steps") : LAYERS.index("commands")]) == ["engine"]
    assert users_of_vendors(["pathfinder"]) == ["pathfinder"]  # so the search does find one


@pytest.mark.linux
def test_a_plain_child_imports_nothing_that_is_slow():
    code = f"""
import sys
package = sys.modules["safeload_child"] = type(sys)("safeload_child")
package.__path__ = [{str(PACKAGE)!r}]
for name in ("child_probe", "steps.mirroring", "steps.opening", "steps.health"):
    __import__("safeload_child." + name)
print(sorted({{"typing", "re", "enum", "functools", "collections"}} & set(sys.modules)))
"""
    assert command("-I", "-S", "-c", code).stdout == "[]\n"


def late_imports(node, is_in_function=False):
    """The imports that a function makes without putting the standard library first."""
    for inner in ast.iter_child_nodes(node):
        if isinstance(inner, ast.With) and COVERS & {
            name.id for name in ast.walk(ast.Tuple(inner.items)) if isinstance(name, ast.Name)
        }:
            continue
        if is_in_function and isinstance(inner, ast.Import | ast.ImportFrom):
            yield inner.lineno
        yield from late_imports(inner, is_in_function or isinstance(inner, FUNCTIONS))


COVERS, FUNCTIONS = {"StandardLibraryFirst", "_importing"}, (ast.FunctionDef, ast.AsyncFunctionDef)
# These run only in a process of safeload's own, or before the program's folder is on the path.
OWN_PROCESS = ("commands.cli", "commands.explain", "guarding.startup", "steps", "tracing")
OWN_PROCESS += ("pytest_plugin",)  # or beside pytest, which a module of such a name would break


def test_no_late_import_can_run_a_programs_own_module():
    late = {
        name: list(late_imports(ast.parse(file.read_text("utf-8"))))
        for name, file in FILES.items()
        if not name.startswith(OWN_PROCESS)
    }
    assert {name: lines for name, lines in late.items() if lines} == {}
