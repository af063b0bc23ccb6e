"""What a load returns, and the requirements that it can be given."""

import _ctypes
import ctypes
import gc
import logging
import os
import pickle
import signal
import threading

import psutil
import pytest

import safeload
from support import (
    PART,
    SEGFAULT,
    USES_PART,
    WINDOWS,
    build,
    children,
    command,
    failure,
    file_name,
    is_loaded,
    leave_mark,
    marks,
    on_load,
    package,
    python,
    script,
    statuses,
    wait_until,
    wheel,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@pytest.mark.quick
def test_a_load_returns_an_immutable_library_and_logs_it(copies, caplog):
    caplog.set_level(logging.INFO, "safeload")
    library = copies.load()
    assert library.to_dict() == {
        "name": "widget",
        "path": str(copies.second),
        "handle": library.cdll._handle,
        "version": None,
        "found_via": "search",
        "reused": False,
        "attempts": [library.attempts[0].to_dict()],
    }
    assert f"loaded widget from {copies.second} (search) in " in caplog.text
    with pytest.raises(AttributeError):
        library.path = "elsewhere"
    with pytest.raises(TypeError, match="another process"):
        pickle.dumps(library)


@pytest.mark.portable
def test_probe_and_find_load_nothing(copies, tmp_path):
    copies.build(on_load(leave_mark(tmp_path / "runs")))
    assert [c.path for c in safeload.find("widget", search=copies.search)] == [
        str(copies.first),
        str(copies.second),
    ]
    assert marks(tmp_path / "runs") == 0
    result = safeload.probe("widget", search=copies.search)
    assert (result.ok, result.path, marks(tmp_path / "runs")) == (True, str(copies.first), 1)
    assert not is_loaded(copies.first)
    assert pickle.loads(pickle.dumps(result)) == result


def test_a_real_system_library_loads():
    name, symbol = ("winmm", "timeGetTime") if WINDOWS else ("z", "zlibVersion")
    assert hasattr(safeload.load(name, symbols=symbol).cdll, symbol)


def test_library_stays_when_its_handle_is_closed(copies):
    library = copies.load()
    for _ in range(2):
        (_ctypes.FreeLibrary if WINDOWS else _ctypes.dlclose)(library.handle)
    assert is_loaded(copies.second)
    assert copies.load().cdll.answer() == 42


@linux
def test_a_library_is_local_until_global_scope_is_asked_for(copies):
    copies.load()
    assert not hasattr(ctypes.CDLL(None), "answer")
    assert copies.load(scope="global").reused
    assert ctypes.CDLL(None).answer() == 42


@pytest.mark.quick
def test_symbols_must_be_its_own(copies):
    part = copies.other("first", "part", PART)
    copies.build(USES_PART, part)
    build(copies.second, PART)
    assert "part" in copies.falls_through("rejected", symbols=["answer", "part"]).message


@pytest.mark.portable
@pytest.mark.parametrize(
    ("source", "status"),
    [("return 0;", "rejected"), ("return -1;", "rejected"), ("_exit(1);", "exited")],
)
def test_a_failed_check_passes_the_file_over(copies, source, status):
    copies.build(exports=f"int answer(void) {{ {source} }}")
    host = os.getpid()
    copies.falls_through(
        status, check=lambda lib: os.getpid() != host and 42 // (lib.answer() + 1) == 0
    )


@pytest.mark.portable
def test_check_may_return_nothing(copies):
    assert copies.load(check=lambda lib: None).path == str(copies.second)


@pytest.mark.portable
@pytest.mark.safeload(per="module")
def test_a_check_may_come_from_a_module_that_loads_at_import(copies, tmp_path):
    module = "import safeload, sys\ndef good(lib): return lib.answer() == 42\n"
    (tmp_path / "user.py").write_text(module + "lib = safeload.load(sys.argv[1], check=good)")
    assert python("import user; print(user.lib.reused)", copies.second, cwd=tmp_path) == "False"


@pytest.mark.portable
def test_version_is_that_of_the_owning_wheel(copies):
    wheel(copies.root, "old-widget", "1.9", copies.build())
    wheel(copies.root, "widget", "1.10", copies.second)
    assert "is version 1.9" in copies.falls_through("rejected", version=">=1.10,<2").message
    assert copies.load().version == "1.10"


@pytest.mark.portable
def test_failures_are_not_remembered(tmp_path):
    path = build(tmp_path / file_name("widget"), on_load(SEGFAULT))
    failure(path)
    assert safeload.load(build(path)).cdll.answer() == 42


@pytest.mark.quick
def test_a_call_leaves_nothing_behind(copies, hanging):
    def counts():
        gc.collect()
        process = psutil.Process()
        return (
            process.num_handles() if WINDOWS else process.num_fds(),
            threading.active_count(),
            children(),
        )

    copies.build(on_load(SEGFAULT))
    safeload.probe(copies.first)
    before = counts()
    assert statuses(copies.load()) == ["crashed", "ok"]
    assert statuses(safeload.probe(hanging, timeout=0.3)) == ["timeout"]
    assert counts() == before


@pytest.mark.quick
def test_ctrl_c_kills_the_child(hanging, runs):
    def interrupt():
        wait_until(lambda: marks(runs))
        signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        safeload.load(hanging, timeout=999)
    assert not children()


@pytest.mark.quick
@pytest.mark.safeload(per="module")
def test_import_is_lean_and_so_is_a_healthy_load(copies):
    done = command(script("list_heavy_imports"), copies.second)
    assert done.stdout.strip() == "set()"


@linux
def test_a_healthy_load_brings_in_no_system_library_of_its_own():
    """The system's libz, say, would serve every later dependent in place of that one's own."""
    code = """
import ctypes, os, sys
def libraries(): return {os.path.basename(line.split()[-1]) for line in open("/proc/self/maps")}
before = libraries()
import safeload
safeload.guard()
safeload.load("nvrtc")
print(*sorted(name for name in libraries() - before if name.startswith("lib")))
"""
    names = command("-c", code, env={"PYTHONPATH": package("cuda13")}).stdout.split()
    runtimes = ("libpthread", "libdl", "librt", "libm.", "libm-", "libgcc_s", "libstdc++")
    assert {name[:8] for name in names if not name.startswith(runtimes)} == {"libnvrtc"}


@pytest.mark.safeload(per="module")
@linux
def test_a_first_load_in_a_new_host_is_probed_once(copies, runs):
    """An import in the middle of a load could bring in a dependency, and so change the plan."""
    system_libraries = ["-l:libpthread.so.0", "-l:libdl.so.2", "-l:librt.so.1", "-lm"]
    copies.build(on_load(leave_mark(runs)), flags=system_libraries)
    python("safeload.load(sys.argv[1])", copies.first)
    assert marks(runs) == 2  # once in a child, and once in the host


@pytest.mark.linux
def test_a_symbol_that_is_left_only_for_old_programs_does_not_count(tmp_path):
    (tmp_path / "versions").write_text("V1 { global: *; };")
    source = 'int kept(void) { return 1; } __asm__(".symver kept,withdrawn@V1");'
    path = build(
        tmp_path / "libold.so", source, flags=[f"-Wl,--version-script={tmp_path}/versions"]
    )
    assert [safeload.probe(path, symbols=name).ok for name in ("answer", "withdrawn")] == [
        True,
        False,
    ]


@pytest.mark.linux
def test_a_relative_path_in_a_deleted_working_directory_is_not_found(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    for target, search in (("./libfoo.so", ()), ("foo", "lib")):
        with pytest.raises(safeload.NotFoundError, match="working directory was deleted"):
            safeload.load(target, search=search)
