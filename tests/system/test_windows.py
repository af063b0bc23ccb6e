"""What only Windows has: long paths, launchers and jobs."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import venv

import pefile
import psutil
import pytest

import safeload
from safeload.system import headers
from support import (
    PART,
    SEGFAULT,
    children,
    compile_c,
    is_gone,
    on_load,
    preload,
    python,
    script,
    start_host,
    wait_until,
)

pytestmark = [pytest.mark.windows, pytest.mark.safeload]


@pytest.mark.quick
def test_a_long_path_loads(copies, tmp_path):
    path = tmp_path.joinpath(*["\u00fc" + "x" * 60] * 5, copies.second.name)
    os.makedirs(f"\\\\?\\{path.parent}")
    shutil.copy(copies.second, f"\\\\?\\{path}")
    assert safeload.load(path).cdll.answer() == 42
    assert str(path) in [module.path for module in safeload.loaded()]


def test_path_is_never_edited(copies):
    part = copies.other("second", "part", "int part(void) { return 1; }")
    copies.build("int part(void);" + on_load("part();"), part)
    before = os.environ["PATH"]
    copies.takes_first()
    assert os.environ["PATH"] == before


def test_a_venvs_launcher_works_as_host_and_as_child(copies, tmp_path):
    venv.create(tmp_path / "env", system_site_packages=True)
    launcher = tmp_path / "env/Scripts/python.exe"
    copies.build(on_load(SEGFAULT))
    code = "print(safeload.load('widget', search=sys.argv[1:]).path, safeload.run_isolated(lambda: sys.prefix))"
    expected = f"{copies.second} {tmp_path / 'env'}"
    assert python(code, *copies.search, program=[launcher]) == expected
    assert python(code, *copies.search, env={"SAFELOAD_PYTHON": launcher}) == expected


@pytest.mark.quick
def test_the_job_ends_the_childs_children(tmp_path):
    def start_sleeper():

        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"]).pid

    pid = safeload.run_isolated(start_sleeper)
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


def test_modules_are_listed_while_others_come_and_go(copies):
    churn = script("churn_modules")
    with start_host(churn, copies.second, copies.other("host", "plugin")) as host:
        host.stdout.readline()
        for _ in range(50):
            assert str(copies.second) in [module.path for module in safeload.loaded(host.pid)]
        host.kill()


@pytest.mark.windows
def test_a_library_whose_dependency_came_from_path_is_replayed(copies):
    part = copies.other("elsewhere", "part", PART)
    user = copies.other("host", "user", "int part(void); int use(void) { return part(); }", part)
    copies.build("int use(void);" + on_load("use();"), user)
    code = """
        import ctypes
        ctypes.CDLL(sys.argv[1], winmode=0)
        print(safeload.load(sys.argv[2]).cdll.answer())
    """
    path = f"{part.parent}{os.pathsep}{os.environ['PATH']}"
    assert python(code, user, copies.first, env={"PATH": path}) == "42"


@pytest.mark.windows
@pytest.mark.safeload
def test_a_manifest_outranks_a_loaded_dll_of_the_same_name(copies):
    preload(copies.other("host", "part"))  # which lacks `part`
    own = copies.other("first/own", "part", PART)
    identity = '<assemblyIdentity type="win32" name="own" version="1.0.0.0" processorArchitecture="amd64"/>'
    start = '<assembly xmlns="urn:schemas-microsoft-com:asm.v1" manifestVersion="1.0">'
    own.with_name("own.manifest").write_text(
        f'{start}{identity}<file name="{own.name}"/></assembly>'
    )
    needs = f"{start}<dependency><dependentAssembly>{identity}</dependentAssembly></dependency></assembly>"
    script, resource = copies.root / "manifest.rc", copies.root / "manifest.o"
    script.write_text('2 24 { "' + needs.replace('"', '""') + '" }')
    compile_c([script, resource], "windres")
    copies.build("int part(void); int use(void) { return part(); }", own, resource)
    assert copies.takes_first().cdll.use() == 1


@pytest.mark.windows
@pytest.mark.parametrize("is_hybrid", [True, False])
def test_an_x64_process_accepts_an_arm64x_header_and_no_other_arm64_one(copies, is_hybrid):
    source = f"struct {{ int size; char rest[196]; long long hybrid; }} config = {{208, {{0}}, {is_hybrid:d}}};"
    image = pefile.PE(data=copies.build(source).read_bytes())
    (config,) = [each for each in image.DIRECTORY_ENTRY_EXPORT.symbols if each.name == b"config"]
    image.OPTIONAL_HEADER.DATA_DIRECTORY[10].VirtualAddress = config.address
    image.FILE_HEADER.Machine = 0xAA64
    copies.first.write_bytes(image.write())
    assert bool(headers.try_read(str(copies.first))) == is_hybrid


@pytest.mark.windows
@pytest.mark.large
@pytest.mark.safeload
@pytest.mark.parametrize("name", ["cublas", "cudnn"])
def test_the_real_math_libraries_load(on_path, name):
    on_path("math13")
    library, major = safeload.load(name, timeout=170), ctypes.c_int()
    assert library.cdll[f"{name}GetProperty"](0, ctypes.byref(major)) == 0
    assert major.value == int(library.version.partition(".")[0])


@pytest.mark.safeload
def test_only_a_replay_runs_under_the_restricted_token(copies):
    has_token = "({ void *token; OpenThreadToken((void *)-2, 8, 1, &token); })"
    source = "static int n; int was_confined(void) { return n; }" + on_load(f"n = {has_token};")
    preload(replayed := copies.other("host", "replayed", source))
    reports = f'printf("%d %d", was_confined(), {has_token}); fflush(stdout);'
    copies.build(on_load(reports), replayed)
    assert safeload.probe(copies.first).attempts[0].output == "1 0"


def test_the_guard_blocks_a_dllmain_that_fails(copies):
    """Windows gives the same error, 1114, for one that crashes."""
    copies.build("int DllMain(void *module, int why, void *reserved) { return 0; }")
    with safeload.guard(), pytest.raises(safeload.LoadError, match="1114"):
        preload(copies.first)


@pytest.mark.parametrize(
    ("call", "is_kept"),
    [("CreateEventA(0, 0, 0, 0)", True), ('CreateMutexA(0, 1, "only one")', False)],
)
def test_only_a_handle_that_may_keep_the_host_out_ends_the_warm_child(copies, call, is_kept):
    with safeload.guard(strict=True):
        preload(copies.build(on_load(f"{call};")))
        assert bool(children()) == is_kept


def test_a_child_that_cannot_join_its_job_works_and_dies_with_the_host(copies):
    code = """
import safeload
from safeload.system.windows.native import kernel32
kernel32.AssignProcessToJobObject = lambda job, process: 0
safeload.guard(strict=True)
assert ctypes.CDLL(sys.argv[1]).answer() == 42
"""
    with start_host(code, copies.second) as host:
        assert host.stdout.readline()
        started = psutil.Process(host.pid).children()
        host.kill()
    assert started
    wait_until(lambda: all(map(is_gone, started)), seconds=8)  # before it would end by itself


def handles_an_exception():
    with contextlib.suppress(OSError):
        ctypes.WinDLL("kernel32").RaiseException(0xC0000005, 0, 0, None)


def test_an_exception_that_a_function_handles_prints_nothing(capfd):
    safeload.run_isolated(handles_an_exception)
    assert capfd.readouterr() == ("", "")
