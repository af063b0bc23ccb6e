"""A healthy program behaves as it would without the guard."""

import _ctypes
import ctypes
import os
import sys
import threading
from importlib.machinery import ExtensionFileLoader

import cffi
import psutil
import pytest

import safeload
from support import (
    PART,
    USES_PART,
    WINDOWS,
    children,
    cli,
    command,
    extension,
    forbid_children,
    is_gone,
    is_loaded,
    keeps_pid_file,
    leave_mark,
    marks,
    native_package,
    needs_variable,
    on_exit,
    on_load,
    preload,
    python,
    spawns,
    takes_lock,
    touch,
    wait_until,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


def opened(path, *arguments, **keywords):
    return ctypes.CDLL(str(path), *arguments, **keywords)


@pytest.mark.quick
def test_closing_the_last_guard_restores_everything(copies):
    def hooked():
        return (
            ExtensionFileLoader.create_module,
            dict(vars(ctypes)),
            cffi.api._load_backend_lib,
            sys.meta_path[:],
        )

    before = hooked()
    first, second = safeload.guard(), safeload.guard()
    first.close(), first.close()
    with pytest.raises(safeload.LoadError):
        opened(copies.build(on_load("abort();")))
    opened(copies.second)
    second.close()
    assert (hooked(), children()) == (before, [])


@pytest.mark.portable
def test_an_inner_guard_keeps_the_outer_ones_settings(copies):
    copies.build(on_load('chdir("/");'))
    with safeload.guard(strict=True), safeload.guard():
        with pytest.raises(safeload.LoadError):
            opened(copies.first)
        with safeload.guard(strict=False):
            assert opened(copies.first).answer() == 42


@pytest.mark.portable
@pytest.mark.parametrize("keywords", [{"strict": "yes"}, {"timeout": -1}])
def test_a_bad_argument_installs_nothing(keywords):
    original = ExtensionFileLoader.create_module
    with pytest.raises((TypeError, ValueError)):
        safeload.guard(**keywords)
    assert ExtensionFileLoader.create_module is original


@pytest.mark.parametrize("name", [42, "a\0b"])
def test_a_bad_name_gets_the_usual_error(name):
    with pytest.raises((TypeError, ValueError)) as plain:
        ctypes.CDLL(name)
    with safeload.guard(strict=True), pytest.raises(plain.type):
        ctypes.CDLL(name)


@pytest.mark.portable
def test_the_guard_keeps_no_reference_to_a_library(copies):
    close = _ctypes.FreeLibrary if WINDOWS else _ctypes.dlclose
    with safeload.guard(strict=True):
        close(opened(copies.second)._handle)
    assert not is_loaded(copies.second)


@pytest.mark.parametrize("event", ["import", "ctypes.dlopen"])
def test_an_audit_hook_still_keeps_a_librarys_code_from_running(site, runs, event):
    core = native_package(site, "forbidden", on_load(leave_mark(runs)))

    def forbid(name, arguments):
        if name == event and str(core) in arguments:
            raise RuntimeError("not allowed")

    sys.addaudithook(forbid)
    with safeload.guard(), pytest.raises(RuntimeError, match="not allowed"):
        __import__("forbidden") if event == "import" else opened(core)
    assert marks(runs) == 0


def test_a_program_keeps_its_own_msgpack(tmp_path):
    touch(tmp_path / "vendor/msgpack/__init__.py").write_text("version = 'own'")
    code = (
        "import sys; sys.path.insert(0, 'vendor'); import sqlite3, msgpack; print(msgpack.version)"
    )
    done = cli("run", sys.executable, "-c", code, cwd=tmp_path)
    assert (done.stdout.strip(), done.stderr) == ("own", "")


def test_a_loaded_library_needs_no_child(copies, monkeypatch):
    handle = preload(copies.second)._handle
    forbid_children(monkeypatch)
    with safeload.guard(strict=True):
        assert opened(copies.second)._handle == handle


@pytest.mark.quick
def test_one_child_follows_variables_refusals_and_unguarded_loads(copies, monkeypatch):
    part = copies.other("host", "part", PART)
    user = copies.other("first", "user", USES_PART, part)
    fussy = copies.other("first", "fussy", on_load(needs_variable("READY")))
    started = spawns(monkeypatch)
    with safeload.guard(strict=True):
        opened(copies.second)
        with pytest.raises(OSError):
            opened("libabsent.so")
        monkeypatch.setenv("READY", "1")
        opened(fussy)
        assert len(started) == 1
        safeload.load(part)  # which a child of its own probes
        opened(user)
        assert len(started) == 2


@linux
def test_the_guard_starts_no_thread(copies):
    before = psutil.Process().num_threads()
    with safeload.guard():
        opened(copies.second)
        assert (psutil.Process().num_threads(), len(children())) == (before, 1)


@linux
def test_scope_and_binding_flags_reach_the_child(copies, site):
    part, user = copies.other("host", "part", PART), copies.build(USES_PART)
    native_package(site, "lazy", "int absent(void); int call(void) { return absent(); }")
    with safeload.guard(strict=True):
        opened(part)
        with pytest.raises(safeload.LoadError, match="undefined symbol: part"):
            opened(user)
        opened(part, ctypes.RTLD_GLOBAL)
        assert opened(user).answer() == 42
        with pytest.raises(safeload.UnsafeImportError, match="undefined symbol: absent"):
            __import__("lazy")
        sys.setdlopenflags(os.RTLD_LAZY)
        assert __import__("lazy")._core


@pytest.mark.windows
def test_winmode_and_dll_directories_reach_the_child(copies, monkeypatch):
    copies.build(USES_PART, part := copies.other("host", "part", PART))
    monkeypatch.setenv("PATH", f"{copies.second.parent}{os.pathsep}{os.environ['PATH']}")
    other = copies.other("second", "other")
    with safeload.guard(strict=True):
        for path in (other.name, copies.first):
            with pytest.raises(safeload.LoadError):
                opened(path)
        assert opened(other.name, winmode=0).answer() == 42
        with os.add_dll_directory(part.parent):
            assert opened(copies.first).answer() == 42


def test_a_relative_path_follows_the_working_directory(copies):
    copies.build(on_load("abort();"))
    with safeload.guard(strict=True):
        opened(copies.other("host", "other"))
        os.chdir(copies.second.parent)
        assert opened(f"./{copies.second.name}").answer() == 42


@linux
def test_a_library_in_memory_is_probed_too(copies):
    descriptors = [ctypes.CDLL(None).memfd_create(b"library", 0) for _ in range(2)]
    os.write(descriptors[0], copies.second.read_bytes())
    os.write(descriptors[1], copies.other("first", "other", on_load("abort();")).read_bytes())
    with safeload.guard(strict=True):
        assert opened(f"/proc/self/fd/{descriptors[0]}").answer() == 42
        with pytest.raises(safeload.LoadError, match="SIGABRT"):
            opened(f"/proc/self/fd/{descriptors[1]}")


@linux
def test_a_child_that_holds_a_lock_goes_first(copies):
    copies.build(takes_lock(copies, "abort();"))
    with safeload.guard():
        assert opened(copies.first).answer() == 42


@pytest.mark.quick
@pytest.mark.safeload(per="module")
def test_a_pid_file_is_gone_before_the_host_loads(copies, tmp_path):
    copies.build(keeps_pid_file(tmp_path / "pid"))
    python("import ctypes; safeload.guard(); ctypes.CDLL(sys.argv[1])", copies.first, cwd=tmp_path)
    assert not (tmp_path / "pid").exists()


@pytest.mark.safeload(per="module")
def test_only_the_host_runs_the_destructors_of_its_libraries(copies, runs):
    copies.build(on_exit(leave_mark(runs)))
    python("import ctypes; safeload.guard(); ctypes.CDLL(sys.argv[1])", copies.first)
    assert marks(runs) == 1


@pytest.mark.portable
def test_an_idle_child_ends_by_itself_and_is_replaced(copies):
    with safeload.guard(strict=True):
        opened(copies.second)
        (child,) = children()
        wait_until(lambda: is_gone(child))
        with pytest.raises(safeload.LoadError):
            opened(copies.other("first", "other", on_load("abort();")))


@pytest.mark.safeload(per="module")
@linux
def test_a_daemon_may_close_every_descriptor(copies):
    code = """
        import ctypes
        safeload.guard(strict=True)
        ctypes.CDLL(sys.argv[1])
        os.closerange(3, 1000)
        files = [open(os.devnull) for _ in range(20)]
        print(ctypes.CDLL(sys.argv[2]).answer(), {file.read() for file in files})
    """
    assert python(code, copies.second, copies.other("first", "other")) == "42 {''}"


@pytest.mark.portable
def test_safeloads_own_calls_work_under_the_guard(copies):
    copies.build(on_load("abort();"))
    with safeload.guard(strict=True):
        copies.falls_through("crashed", "exited", check=lambda library: library.answer() == 42)
        assert safeload.run_isolated(threading.active_count) == 1


@pytest.mark.safeload(per="module")
def test_a_warning_from_an_init_function_names_the_same_line(tmp_path):
    warn = 'for (int n = 1; n < 9; n++) PyErr_WarnFormat(0, n, "%d", n)'
    extension(
        tmp_path, "old", "int PyErr_WarnFormat(void *, long long, char *, ...);", on_init=warn
    )
    plain, guarded = (
        command("-c", f"{start}; import old", cwd=tmp_path).stderr.splitlines()
        for start in ("pass", "import safeload; safeload.guard()")
    )
    named = [[line for line in lines if line.startswith("<string>")] for lines in (plain, guarded)]
    assert named[0] == named[1] != []


@pytest.mark.safeload(per="module")
@linux
def test_a_subinterpreter_is_guarded_too(copies):
    code = """
import sys, _testcapi
_testcapi.run_in_subinterp(f'''
import ctypes
print(ctypes.CDLL({sys.argv[1]!r}).answer())
try: ctypes.CDLL({sys.argv[2]!r})
except OSError: print("blocked", flush=True)
''')"""
    pytest.importorskip("_testcapi")  # a distribution may ship CPython without it
    done = cli("run", sys.executable, "-c", code, copies.second, copies.build(on_load("abort();")))
    assert done.stdout.split() == ["42", "blocked"], done.stderr


@linux
@pytest.mark.skipif(sys.version_info < (3, 13), reason="ctypes cannot be imported in those")
def test_an_isolated_subinterpreter_is_guarded_too(copies):
    inner = f"""
import ctypes
print(ctypes.CDLL({str(copies.second)!r}).answer())
try: ctypes.CDLL({str(copies.build(on_load("abort();")))!r})
except OSError: print("blocked", flush=True)
"""
    code = (
        "import sys, _interpreters as i; i.run_string(n := i.create(), sys.argv[1]); i.destroy(n)"
    )
    done = cli("run", sys.executable, "-c", code, inner)
    assert (done.stdout.split(), "unguarded" in done.stderr) == (["42", "blocked"], False)


@pytest.mark.safeload(per="module")
@linux
def test_an_import_raises_no_audit_event_of_ctypes(site):
    native_package(site, "sound"), native_package(site, "crashing", on_load("abort();"))
    native_package(site, "writing", on_load(leave_mark(site / "runs")))
    code = """
import sys
unavoidable = "ctypes.call_function"  # since Python 3.14, for every foreign call
sys.addaudithook(lambda event, _: event.startswith("ctypes") and event != unavoidable and print(event))
import sound, writing, sqlite3
try: import crashing
except ImportError: print("blocked")
"""
    assert cli("run", sys.executable, "-c", code, cwd=site).stdout == "blocked\n"


@pytest.mark.safeload(per="module")
@linux
def test_an_audit_hook_that_forbids_ctypes_stops_no_import(site):
    native_package(site, "sound")
    code = """
import sys
def forbid(event, _):
    if event.startswith("ctypes"): raise RuntimeError("forbidden")
sys.addaudithook(forbid)
import sound
"""
    done = cli("run", sys.executable, "-c", code, cwd=site)
    assert (done.returncode, "unguarded" in done.stderr) == (0, sys.version_info >= (3, 14))


@pytest.mark.safeload(per="module")
@linux
def test_the_programs_descriptors_keep_their_numbers(copies):
    copies.build(on_load('if (dprintf(4, "loaded") < 0) abort();'))
    code = """
import ctypes, os, sqlite3, sys
reader, writer = os.pipe()
ctypes.CDLL(sys.argv[1])
print(reader, writer, os.read(reader, 99))
"""
    assert cli("run", sys.executable, "-c", code, copies.first).stdout == "3 4 b'loaded'\n"


@linux
def test_a_library_may_write_to_a_descriptor_that_it_was_told_of(copies):
    copies.build(on_load('for (int i = 3; i < 100; i++) dprintf(i, "loaded");'))
    assert safeload.probe(copies.first).ok


@pytest.mark.portable
@pytest.mark.safeload(per="module")
def test_a_program_may_empty_its_module_path(copies):
    code = """
        import ctypes
        safeload.guard()
        sys.path.clear()
        for path in ("libabsent.so", sys.argv[1]):
            try: ctypes.CDLL(path)
            except OSError as error: print(isinstance(error, safeload.LoadError))
    """
    assert python(code, copies.build(on_load("abort();"))).split() == ["False", "True"]
