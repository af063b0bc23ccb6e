"""The released interface. A later release may add to these tables, and never takes from them."""

import inspect
import os
import re
import typing
from importlib import metadata

import pytest

import safeload
from safeload import pathfinder
from support import as_json, build, cli, file_name, package, start_host

pytestmark = pytest.mark.portable

LOAD = "(target, *, search=(), version=None, cuda=None, symbols=(), check=None, scope='local', timeout=None, strict=None)"
LOAD_ALL = "(targets, *, search=(), cuda=None, scope='local', timeout=None, strict=None)"
FUNCTIONS = {
    "load": LOAD,
    "aload": LOAD,
    "probe": LOAD,
    "load_all": LOAD_ALL,
    "load_first": LOAD_ALL,
    "check_environment": "(packages=(), *, strict=None, imports=(), gpus=(), driver=None)",
    "find": "(target, *, search=(), cuda=None)",
    "locate": "(kind, name)",
    "loaded": "(pid=None)",
    "conflicts": "(pid=None)",
    "guard": "(*, strict=None, timeout=None)",
    "import_module": "(name, *, timeout=None)",
    "IsolatedExecutor": "(max_workers=1, *, load=(), env=None, timeout=None, initializer=None, initargs=())",
    "run_isolated": "(func, *args, load=(), timeout=None)",
    "Loader": "(search=(), cuda=None, timeout=None, idle=60, *, strict=None)",
}
RESULTS = {
    "Library": "name path handle version found_via reused attempts cdll",
    "ProbeResult": "ok path version attempts",
    "Attempt": "path found_via status message signal exit_code output culprit hazards",
    "Candidate": "path found_via",
    "Module": "path soname deleted package version needed_by",
    "Conflict": "kind severity paths message remedy packages",
    "Report": "format ok machine packages problems environment failures",
}
ERRORS = {  # the base classes, and the attributes
    "SafeloadError": ("Exception", ""),
    "LoadError": ("SafeloadError OSError", "attempts"),
    "NotFoundError": ("LoadError", "attempts"),
    "ProbeUnavailableError": ("SafeloadError", ""),
    "UnsafeImportError": ("SafeloadError ImportError", "attempts name"),
    "ChildDiedError": ("SafeloadError", "signal exit_code output"),
}
FLAGS = {
    "run": "--strict --timeout",
    "explain": "--report --timeout --pid --children --try-fixes",
    "doctor": "--json --import --python --gpu --driver",
    "probe": "--json --search --cuda --timeout --strict --recursive",
    "check": "--json --strict --against --import --python --timeout --gpu --driver",
    "find": "--json --kind --all --search --cuda",
    "loaded": "--json --pid --children",
    "conflicts": "--json --pid --children",
}
PATHFINDER_FUNCTIONS = {
    "load_nvidia_dynamic_lib": "(libname)",
    "find_nvidia_header_directory": "(libname)",
    "locate_nvidia_header_directory": "(libname)",
    "find_nvidia_binary_utility": "(utility_name)",
    "find_static_lib": "(name)",
    "locate_static_lib": "(name)",
    "find_bitcode_lib": "(name)",
    "locate_bitcode_lib": "(name)",
    "get_cuda_path_or_home": "()",
    "install": "()",
}


def parameters(function):
    """The signature as text, without annotations."""
    found = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in found]))


def keys(result):
    return RESULTS[result].split()


def test_the_public_names_are_these_and_no_others():
    assert sorted(safeload.__all__) == sorted([*FUNCTIONS, *RESULTS, *ERRORS, "Guard"])


def test_functions_keep_their_parameters():
    assert {name: parameters(getattr(safeload, name)) for name in FUNCTIONS} == FUNCTIONS
    found = {name: parameters(getattr(pathfinder, name)) for name in PATHFINDER_FUNCTIONS}
    assert found == PATHFINDER_FUNCTIONS
    assert inspect.iscoroutinefunction(safeload.aload)


def test_a_loader_takes_the_keywords_of_the_functions():
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(safeload.load).parameters.items()
        if name != "target"
    }
    with safeload.Loader() as loader:
        assert parameters(loader.load_all) == LOAD_ALL
        assert parameters(loader.import_module) == FUNCTIONS["import_module"]
        assert inspect.iscoroutinefunction(loader.aload)
        assert not loader.probe(target="nosuchthing", **defaults).ok
        with pytest.raises(safeload.NotFoundError):
            loader.load(target="nosuchthing", **defaults)
    loader.close()


@pytest.mark.parametrize("name", RESULTS)
def test_results_keep_their_fields_in_order(name):
    fields = keys(name)
    result = getattr(safeload, name)(*fields)
    assert [getattr(result, field) for field in fields] == fields
    assert list(result.to_dict()) == [field for field in fields if field != "cdll"]


@pytest.mark.parametrize("name", ERRORS)
def test_errors_keep_their_bases_and_attributes(name):
    bases, attributes = ERRORS[name]
    error = getattr(safeload, name)("text")
    assert set(bases.split()) <= {base.__name__ for base in type(error).__mro__}
    assert [each for each in attributes.split() if not hasattr(error, each)] == []
    assert (type(error).__module__, str(error)) == ("safeload", "text")


@pytest.mark.parametrize("command", FLAGS)
def test_commands_keep_their_flags(command):
    text = cli(command, "--help").stdout
    assert f"example:\n  safeload {command} " in text
    assert "2 wrong usage" in text.partition("exit status:")[2]
    flags = set(re.findall(r"--[\w-]+", text))
    assert flags == {"--help", *FLAGS[command].split()}


def test_probe_and_find_keep_their_json_keys(copies):
    (result,) = as_json("probe", copies.second)
    assert list(result) == ["target", *keys("ProbeResult"), "error"]
    assert list(result["attempts"][0]) == keys("Attempt")
    assert list(as_json("find", copies.second)) == keys("Candidate")
    assert list(as_json("find", copies.second, "--all")[0]) == keys("Candidate")
    assert list(as_json("find", "nosuchthing", status=1)) == ["error", "message"]


def test_loaded_and_conflicts_keep_their_json_keys(tmp_path):
    twins = [build(tmp_path / folder / file_name("widget")) for folder in "ab"]
    with start_host("for path in sys.argv[1:]: ctypes.CDLL(path)", *twins) as host:
        host.stdout.readline()
        assert list(as_json("loaded", "--pid", host.pid)[0]) == keys("Module")
        assert list(as_json("conflicts", "--pid", host.pid)[0]) == keys("Conflict")


def test_doctor_keeps_its_json_keys(tmp_path):
    (tmp_path / "user.py").write_text("import safeload; safeload.load('cudart')")
    path = os.pathsep.join(map(str, [package("cuda13"), package("cuda12"), tmp_path]))
    machine = as_json("doctor", env={"PYTHONPATH": path})
    imported = as_json("doctor", "--import", "user", env={"PYTHONPATH": path})
    copy = {"path", "found_via", "version", "cuda", "package"}
    for report in (machine, imported):
        assert set(report) == {
            "ok",
            "environment",
            "driver",
            "libraries",
            "imports",
            "problems",
            "gpus",
        }
        assert set(report["driver"]) == {"path", "version", "cuda"}
        assert set(report["libraries"][0]) == copy | {
            "status",
            "name",
            "ok",
            "attempts",
            "error",
            "shadowed",
            "plain",
        }
    assert set(machine["libraries"][0]["shadowed"][0]) == copy
    assert set(imported["imports"][0]) == {"module", "ok", "error", "attempts", "output"}


def test_the_version_is_the_same_everywhere():
    assert safeload.__version__ == metadata.version("safeload") == "0.4.0"
    done = cli("--version")
    assert (done.returncode, done.stdout.strip()) == (0, "safeload 0.4.0")


def public_objects():
    """Every public function and class, and the public methods of those classes."""
    for module in (safeload, pathfinder):
        for each in filter(callable, (getattr(module, name) for name in module.__all__)):
            yield each
            for name, method in inspect.getmembers(each, inspect.isfunction):
                if inspect.isclass(each) and (name.startswith("__") or name[0] != "_"):
                    yield method


def test_type_hints_resolve_at_run_time():
    for each in public_objects():
        typing.get_type_hints(each)
    for name in RESULTS:
        assert list(typing.get_type_hints(getattr(safeload, name))) == keys(name)
    assert typing.get_type_hints(safeload.load)["return"] is safeload.Library
    assert typing.get_args(typing.get_type_hints(safeload.load)["scope"]) == ("local", "global")
    assert "crashed" in typing.get_args(typing.get_type_hints(safeload.Attempt)["status"])
