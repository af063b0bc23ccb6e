"""What the guard stops, and what it says."""

import _imp
import ctypes
import importlib.util
import logging
import sys

import cffi
import pytest

import safeload
from support import (
    HANG,
    PART,
    SEGFAULT,
    USES_PART,
    WINDOWS,
    build,
    command,
    extension,
    file_name,
    forbid_children,
    is_loaded,
    native_package,
    on_load,
    python,
    records,
    rival_packages,
    runpath,
    statuses,
    truncate,
)

pytestmark = pytest.mark.safeload
ABORTS = on_load("abort();")


def blocked(path, load=None):
    with pytest.raises(safeload.LoadError) as caught:
        (load or ctypes.CDLL)(str(path))
    return caught.value


def out_of_line_ffi():
    import _cffi_backend

    return _cffi_backend.FFI("none", _version=0x2601)


@pytest.mark.portable
@pytest.mark.parametrize(
    ("fate", "status"), [(SEGFAULT, "crashed"), ("_exit(0);", "exited"), (HANG, "timeout")]
)
def test_a_deadly_extension_is_not_opened(site, caplog, fate, status):
    core = native_package(site, "fast", on_load(fate))
    with safeload.guard(timeout=2), pytest.raises(safeload.UnsafeImportError) as caught:
        __import__("fast")
    error = caught.value
    assert (error.name, error.path, statuses(error)) == ("fast._core", str(core), [status])
    assert [(level, facts["path"]) for level, facts in records(caplog)] == [("ERROR", str(core))]
    assert not is_loaded(core)


@pytest.mark.quick
def test_every_way_to_open_a_library_is_guarded(copies):
    copies.build(ABORTS)
    with safeload.guard():
        loads = [ctypes.CDLL, ctypes.PyDLL, ctypes.cdll.LoadLibrary]
        for load in (*loads, cffi.FFI().dlopen, out_of_line_ffi().dlopen):
            assert blocked(copies.first, load).attempts[0].path == str(copies.first)


def test_a_direct_call_of_create_dynamic_is_guarded(site):
    spec = importlib.util.spec_from_file_location("bad", extension(site, "bad", ABORTS))
    with safeload.guard(), pytest.raises(safeload.UnsafeImportError):
        _imp.create_dynamic(spec)


@pytest.mark.quick
@pytest.mark.safeload(per="module")
def test_cffi_is_guarded_when_it_is_imported_later(copies):
    code = """
        safeload.guard()
        import cffi, _cffi_backend
        for ffi in (cffi.FFI(), _cffi_backend.FFI("none", _version=0x2601)):
            try: ffi.dlopen(sys.argv[1])
            except safeload.LoadError: print("blocked")
    """
    assert python(code, copies.build(ABORTS)).split() == ["blocked"] * 2


@pytest.mark.portable
def test_a_truncated_dependency_is_named(copies):
    part = copies.other("first", "part", PART)
    copies.build(USES_PART, part, flags=runpath("$ORIGIN"))
    truncate(part)
    with safeload.guard():
        assert f"needs {part}, which is truncated" in str(blocked(copies.first))


@pytest.mark.safeload(per="module")
@pytest.mark.linux
def test_a_truncated_file_is_blocked_although_it_would_load(copies):
    flags = ["-Wl,--section-start=.far=0x1000000", "-Wl,-z,noseparate-code"]
    source = '__attribute__((section(".far"))) const char far[1 << 20] = {1};'
    path = copies.build(source, flags=flags)
    path.write_bytes(path.read_bytes()[:-500_000])
    code = "import ctypes, sys; ctypes.CDLL(sys.argv[1])"
    by_name = {"env": {"LD_LIBRARY_PATH": path.parent}}
    assert command("-c", code, path.name, **by_name).returncode == 0
    guarded = command("-c", f"import safeload; safeload.guard(); {code}", path.name, **by_name)
    assert "is truncated" in guarded.stderr


@pytest.mark.safeload(per="module")
def test_a_bare_name_is_reported_with_its_file(copies):
    code = """
        import ctypes
        if os.name == "nt": os.add_dll_directory(os.environ["LD_LIBRARY_PATH"])
        safeload.guard()
        try: ctypes.CDLL(sys.argv[1])
        except safeload.LoadError as error: print(error.attempts[0].path)
    """
    path = copies.build(ABORTS)
    assert python(code, path.name, env={"LD_LIBRARY_PATH": path.parent}) == str(path)


@pytest.mark.portable
@pytest.mark.quick
def test_a_clash_names_the_earlier_import(site):
    early, _ = rival_packages(site)
    with safeload.guard(), pytest.raises(safeload.UnsafeImportError) as caught:
        __import__("early"), __import__("late")
    assert caught.value.attempts[0].culprit == str(early)
    assert "which import early loaded" in str(caught.value)


@pytest.mark.quick
def test_a_refusal_keeps_its_exception_and_gains_a_note(copies, caplog):
    copies.build(USES_PART, copies.other("gone", "part", PART))
    for load in (ctypes.CDLL, cffi.FFI().dlopen):
        for name in (str(copies.first), "libabsent.so.1"):
            with pytest.raises(OSError) as plain:
                load(name)
            with safeload.guard(), pytest.raises(OSError) as guarded:
                load(name)
            assert (guarded.type, str(guarded.value)) == (plain.type, str(plain.value))
            if sys.version_info >= (3, 11):
                lacking = file_name("part") if name == str(copies.first) else name
                assert f"Fix: install {lacking}" in guarded.value.__notes__[0]
    assert caplog.text == ""


def test_a_strict_guard_raises_a_refusal_itself(copies):
    with safeload.guard(strict=True):
        error = blocked("libabsent.so.1")
        assert statuses(error) == ["missing-dependency"]
        if not WINDOWS:
            assert str(error).startswith("libabsent.so.1: cannot open shared object file")
            assert cffi.FFI().dlopen("z")  # after a refusal, cffi still goes on to `find_library`


@pytest.mark.quick
@pytest.mark.portable
def test_a_hazard_is_a_warning_unless_the_guard_is_strict(copies, caplog):
    caplog.set_level(logging.INFO)
    copies.build("#include <fenv.h>\n" + on_load("fesetround(FE_UPWARD);"), flags=["-lm"])
    with safeload.guard(strict=True):
        assert blocked(copies.first).attempts[0].hazards == ("floating-point",)
    with safeload.guard():
        assert ctypes.CDLL(str(copies.first)).answer() == 42
    assert [level for level, _ in records(caplog)] == ["ERROR", "WARNING"]
    assert float("1") + float("5e-324") == 1


@pytest.mark.portable
def test_no_verdict_is_one_warning_unless_the_guard_is_strict(copies, monkeypatch, caplog):
    forbid_children(monkeypatch)
    with safeload.guard(strict=True), pytest.raises(safeload.ProbeUnavailableError):
        ctypes.CDLL(str(copies.second))
    with safeload.guard():
        for path in (copies.second, build(copies.root / file_name("other"))):
            assert ctypes.CDLL(str(path)).answer() == 42
    assert [(level, facts["status"]) for level, facts in records(caplog)] == [
        ("WARNING", "no-verdict")
    ]


@pytest.mark.portable
@pytest.mark.safeload(per="module")
def test_an_error_is_logged_after_the_program_has_configured_logging(copies):
    code = """
        import logging.config, ctypes
        safeload.guard()
        ctypes.CDLL(sys.argv[2])
        handlers = {"out": {"class": "logging.StreamHandler", "stream": "ext://sys.stdout"}}
        logging.config.dictConfig({"version": 1, "handlers": handlers, "root": {"handlers": ["out"]}})
        try: ctypes.CDLL(sys.argv[1])
        except OSError: pass
    """
    assert "Fix: use another version" in python(code, copies.build(ABORTS), copies.second)


@pytest.mark.portable
@pytest.mark.parametrize("load", [ctypes.CDLL, safeload.load])
def test_a_crash_in_a_dependency_names_that_file(copies, load):
    part = copies.other("first", "part", PART + ABORTS)
    copies.build(USES_PART, part, flags=runpath("$ORIGIN"))
    with safeload.guard():
        assert f"while loading {part}" in str(blocked(copies.first, load))


@pytest.mark.portable
@pytest.mark.parametrize("load", [__import__, safeload.import_module])
def test_no_order_of_imports_is_advised_if_one_makes_the_other(site, load):
    state = "int flag; int is_set(void) { return flag; } void set(void) { flag = 1; }"
    for name, start in {"setter": "set();", "fussy": "if (is_set()) abort();"}.items():
        native_package(site, name, on_load(start), build(site / name / file_name("state"), state))
    (site / "fussy/__init__.py").write_text("import setter; from . import _core")
    with safeload.guard(), pytest.raises(ImportError, match="Fix: load it before importing setter"):
        load("fussy")
