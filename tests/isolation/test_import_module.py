"""`import_module` tries an import in a child first."""

import importlib.machinery
import os
import sys
import sysconfig
import types

import pytest

import safeload
from support import (
    PART,
    USES_PART,
    WINDOWS,
    build,
    file_name,
    forbid_children,
    preload,
    python,
    rivals,
)

pytestmark = pytest.mark.safeload


@pytest.fixture
def module(tmp_path, on_path):
    on_path(tmp_path)

    def write(source, name="victim"):
        (tmp_path / f"{name}.py").write_text(f"import ctypes, os, sys, time\n{source}")
        return name

    return write


def test_a_sound_module_is_imported_in_the_host_and_only_once(module, monkeypatch):
    imported = safeload.import_module(module("pid = os.getpid()"))
    assert imported.pid == os.getpid()
    forbid_children(monkeypatch)
    assert safeload.import_module("victim") is imported


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("import faulthandler; faulthandler._sigsegv()", "exited" if WINDOWS else "crashed"),
        ("os._exit(0)", "exited"),
        ("sys.exit('no')", "exited"),
        ("time.sleep(999)", "timeout"),
        (
            "try: ctypes.CDLL('libnowhere.so')\nexcept OSError as e: raise RuntimeError from e",
            "missing-dependency",
        ),
    ],
)
def test_an_unsafe_import_is_refused(module, monkeypatch, tmp_path, source, status):
    monkeypatch.setenv("SAFELOAD_TIMEOUT", "3")
    with pytest.raises(safeload.UnsafeImportError) as caught:
        safeload.import_module(module(source))
    (attempt,) = caught.value.attempts
    assert (attempt.status, attempt.path, attempt.culprit) == (
        status,
        str(tmp_path / "victim.py"),
        None,
    )
    assert "victim" not in sys.modules


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import nosuchmodule", ModuleNotFoundError),
        ("1 / 0", ZeroDivisionError),
        ("from _ctypes import nothing", ImportError),
    ],
)
def test_ordinary_exception_is_raised_by_the_host(module, source, error):
    with pytest.raises(error) as caught:
        safeload.import_module(module(source))
    assert type(caught.value) is error


def test_import_names_its_culprit(copies, module):
    rival, candidate = rivals(copies, "_exit(9);")
    name = module(
        f"ctypes.CDLL({str(rival.with_name(file_name('registry')))!r}); ctypes.CDLL({str(candidate)!r})"
    )
    with pytest.raises(safeload.UnsafeImportError) as caught:
        safeload.import_module(name)
    assert caught.value.attempts[0].culprit == str(rival)


def test_an_extension_that_the_loader_refuses_is_unsafe(copies, module, tmp_path):
    part = copies.other("gone", "part", "int part(void) { return 1; }")
    source = "int part(void); void *PyInit_victim(void) { part(); return 0; }"
    build(tmp_path / f"victim{sysconfig.get_config_var('EXT_SUFFIX')}", source, part)
    with pytest.raises(safeload.UnsafeImportError) as caught:
        safeload.import_module("victim")
    assert caught.value.attempts[0].status == "missing-dependency"


def test_child_imports_through_an_editable_installs_finder(tmp_path):
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden/victim.py").write_text("import os; os._exit(5)")
    (tmp_path / "sitecustomize.py").write_text(
        "import importlib.machinery as m, sys, types\n"
        f"def find(name, *_): return m.PathFinder.find_spec(name, [{str(tmp_path / 'hidden')!r}])\n"
        "sys.meta_path.append(types.SimpleNamespace(find_spec=find))"
    )
    code = """
        try: safeload.import_module("victim")
        except safeload.UnsafeImportError as error: print(error.attempts[0].exit_code)
    """
    assert python(code, env={"PYTHONPATH": tmp_path}) == "5"


def test_child_imports_what_a_finder_added_later_finds(tmp_path):
    (tmp_path / "victim.py").write_text("import os; os._exit(5)")
    find = importlib.machinery.PathFinder.find_spec
    sys.meta_path.append(
        types.SimpleNamespace(find_spec=lambda name, *_: find(name, [str(tmp_path)]))
    )
    with pytest.raises(safeload.UnsafeImportError, match="status 5"):
        safeload.import_module("victim")


@pytest.mark.linux
def test_no_verdict_on_an_import_that_needs_what_only_the_host_has(copies, module):
    preload(api := copies.other("host", "api", PART), "global")
    api.unlink()
    name = module(f"ctypes.CDLL({str(copies.build(USES_PART))!r})")
    with pytest.raises(safeload.ProbeUnavailableError, match="needs part"):
        safeload.import_module(name)
