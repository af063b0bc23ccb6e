"""`import_module` tries an import in a child first."""

import importlib.machinery
import mmap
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
    extension,
    file_name,
    forbid_children,
    leave_mark,
    marks,
    native_package,
    on_load,
    preload,
    python,
    rival_packages,
    rivals,
    statuses,
    truncate,
    wheel,
)

pytestmark = pytest.mark.safeload


@pytest.fixture
def module(tmp_path, on_path):
    on_path(tmp_path)

    def write(source, name="victim"):
        (tmp_path / f"{name}.py").write_text(f"import ctypes, os, sys, time\n{source}")
        return name

    return write


@pytest.mark.quick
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


@pytest.mark.portable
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


@pytest.mark.portable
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


@pytest.mark.portable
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


@pytest.mark.portable
def test_child_imports_what_a_finder_added_later_finds(tmp_path):
    (tmp_path / "victim.py").write_text("import os; os._exit(5)")
    find = importlib.machinery.PathFinder.find_spec
    sys.meta_path.append(
        types.SimpleNamespace(find_spec=lambda name, *_: find(name, [str(tmp_path)]))
    )
    with pytest.raises(safeload.UnsafeImportError, match="status 5"):
        safeload.import_module("victim")


@pytest.mark.linux
def test_an_import_that_needs_what_only_the_host_has_is_guarded(copies, module):
    preload(api := copies.other("host", "api", PART), "global")
    api.unlink()
    bad = copies.other("first", "bad", "int part(void);" + on_load("part(); abort();"))
    with pytest.raises(safeload.LoadError, match="SIGABRT"):
        safeload.import_module(module(f"ctypes.CDLL({str(bad)!r})", "crashing"))
    assert safeload.import_module(module(f"ctypes.CDLL({str(copies.build(USES_PART))!r})")).ctypes


@pytest.mark.portable
def test_an_exit_in_the_child_alone_proves_nothing(module):
    __import__(module("store = None", "registry")).store = mmap.mmap(-1, 1)
    source = "import registry\nif not registry.store: sys.exit('configure')\nregistry.store[0] += 1"
    assert safeload.import_module(module(source)).registry.store[0] == 1


def unsafe(name, **keywords):
    with pytest.raises(safeload.UnsafeImportError) as caught:
        safeload.import_module(name, **keywords)
    return caught.value


@pytest.mark.portable
def test_the_timeout_is_an_argument_too(module):
    assert statuses(unsafe(module("time.sleep(999)"), timeout=1)) == ["timeout"]
    with pytest.raises(ValueError, match="positive"):
        safeload.import_module("json", timeout=0)


@pytest.mark.quick
@pytest.mark.portable
def test_a_damaged_dependency_is_named_with_its_fix(site):
    part = build(site / "fast" / file_name("part"), PART)
    core = native_package(site, "fast", USES_PART, part)
    wheel(site, "fast", "2.3", core, part)
    truncate(part)
    (attempt,) = unsafe("fast").attempts
    assert (attempt.path, attempt.status) == (str(core), "bad-file")
    assert str(part) in attempt.message
    assert " fast==2.3" in attempt.message


@pytest.mark.portable
@pytest.mark.parametrize("when", ["on_load", "on_init", "on_exec"])
def test_a_clash_between_packages_names_both(site, when):
    early, late = rival_packages(site, when)
    __import__("early")
    (attempt,) = unsafe("late").attempts
    assert (attempt.path, attempt.culprit) == (str(late), str(early))
    assert "The other order does not help" in attempt.message


@pytest.mark.portable
def test_a_clash_within_one_import_is_found(site, module):
    early, late = rival_packages(site)
    (attempt,) = unsafe(module("import early, late")).attempts
    assert (attempt.path, attempt.culprit) == (str(late), str(early))


@pytest.mark.portable
@pytest.mark.quick
def test_the_advised_order_of_imports_works(site):
    state = "int flag; int is_set(void) { return flag; } void set(void) { flag = 1; }"
    sources = {"setter": "set()", "fussy": "if (is_set()) abort()"}
    for name, on_init in sources.items():
        native_package(
            site, name, "", build(site / name / file_name("state"), state), on_init=on_init
        )
    __import__("setter")
    assert "Fix: import fussy before setter (tried in a child)" in str(unsafe("fussy"))
    assert python("import fussy, setter; print('fine')", env={"PYTHONPATH": site}) == "fine"


@pytest.mark.portable
def test_a_swallowed_failure_explains_the_packages_own_error(copies, module):
    candidate = copies.build(USES_PART, copies.other("gone", "part", PART))
    source = f"try: ctypes.CDLL({str(candidate)!r})\nexcept OSError: pass\n"
    assert safeload.import_module(module(source, "patient")).ctypes
    error = unsafe(module(source + "raise ImportError('install a backend')"))
    assert (error.attempts[0].path, statuses(error)) == (str(candidate), ["missing-dependency"])
    assert "install a backend" in str(error)


@pytest.mark.portable
def test_an_import_that_only_the_host_can_finish_is_guarded(copies, module):
    __import__(module("backend = None", "settings")).backend = str(
        copies.build(on_load("abort();"))
    )
    with pytest.raises(safeload.LoadError):
        safeload.import_module(module("import settings; ctypes.CDLL(settings.backend.strip())"))


def test_a_load_that_the_child_did_not_make_is_guarded(copies, module):
    __import__(module("backend = None", "settings")).backend = str(
        copies.build(on_load("abort();"))
    )
    with pytest.raises(safeload.LoadError):
        safeload.import_module(
            module("import settings; settings.backend and ctypes.CDLL(settings.backend)")
        )


@pytest.mark.portable
def test_a_loader_runs_each_new_import_in_one_child(site, runs):
    for name in "bc":
        native_package(site, name, on_init=leave_mark(runs))
    code = """
        with safeload.Loader() as loader:
            loader.import_module("b"), loader.import_module("c")
    """
    python(code, env={"PYTHONPATH": site})
    assert marks(runs) == 4  # in the host, and in one child


@pytest.mark.portable
def test_a_package_that_dies_in_a_second_process_is_done_without(site, module, caplog):
    native_package(site, "jealous")
    with (site / "jealous/__init__.py").open("a") as source:
        source.write(f"import os\nif os.getpid() != {os.getpid()}: os._exit(1)")
    __import__("jealous")
    assert safeload.import_module(module("answer = 42")).answer == 42
    assert "importing jealous again" in caplog.text


@pytest.mark.portable
def test_a_submodule_on_a_path_that_only_the_host_has_is_tried(site, tmp_path):
    native_package(site, "hub")
    extension(tmp_path / "plug-ins", "plug", on_init="abort()")
    __import__("hub").__path__.append(str(tmp_path / "plug-ins"))
    assert "in its initialisation" in str(unsafe("hub.plug"))


@pytest.mark.portable
def test_an_accident_in_a_handler_does_not_blame_an_optional_library(module):
    __import__(module("", "settings")).fallback = 42
    source = "import settings\ntry: ctypes.CDLL('libnowhere.so')\n"
    assert safeload.import_module(module(source + "except OSError: n = settings.fallback")).n == 42
