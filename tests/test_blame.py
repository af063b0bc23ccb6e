"""Culprits, conflict reports and guarded imports."""

import importlib.machinery
import os
import sys
import sysconfig
import types

import pytest

import safeload
from support import (
    HANG,
    SEGFAULT,
    WINDOWS,
    build,
    cli,
    failure,
    file_name,
    forbid_children,
    on_load,
    package,
    preload,
    python,
    stand_in,
    start_host,
    wheel,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux
CLAIMS = "void claim(void);" + on_load("claim();")


def crowd(copies):
    for number in range(3):
        preload(copies.other("host", f"bystander{number}{len(safeload.loaded())}"))


def rivals(copies, fate=SEGFAULT):
    """Preload a library among others, and build one that cannot live beside it."""
    registry = copies.other(
        "host", "registry", f"static int n; void claim(void) {{ if (n++) {fate} }}"
    )
    rival = copies.other("host", "rival", CLAIMS, registry)
    crowd(copies)
    preload(registry), preload(rival)
    crowd(copies)
    return rival, copies.build(CLAIMS, registry)


@pytest.mark.parametrize("fate", [SEGFAULT, "_exit(0);", HANG], ids=["crash", "exit", "hang"])
def test_culprit_by_bisection(copies, fate):
    rival, candidate = rivals(copies, fate)
    timeout = 30 if WINDOWS else 12  # a hang is bisected in shares of it
    (attempt,) = failure(candidate, search=rival.parent, timeout=timeout).attempts
    assert attempt.culprit == str(rival)
    assert "process of its own" in attempt.message


@linux
def test_remedy_of_going_first_works(copies):
    other = copies.other("host", "other", "int *slot(void) { return 0; }")
    copies.build("static int x; int *slot(void) { return &x; }" + on_load("*slot() = 1;"))
    preload(other, "global")
    assert f"Fix: load it before whatever loads {other}" in str(failure(copies.first))
    code = "safeload.load(sys.argv[1]); print(safeload.load(sys.argv[2], scope='global').reused)"
    assert python(code, copies.first, other) == "False"


def test_culprit_is_the_dependency_and_not_its_user(copies):
    old = copies.other("host", "part", f"int part(void) {{ {SEGFAULT} }}")
    safeload.load(
        copies.other("host", "user", "int part(void); int f(void) { return part(); }", old)
    )
    new = copies.other("first", "part", "int part(void) { return 1; }")
    copies.build("int part(void);" + on_load("part();"), new)
    assert failure(copies.first).attempts[0].culprit == str(old)


def test_culprit_of_a_missing_symbol_needs_no_bisection(copies):
    preload(old := copies.other("host", "part"))
    new = copies.other("first", "part", "int part(void) { return 1; }")
    copies.build("int part(void); int f(void) { return part(); }", new)
    attempt = copies.falls_through("undefined-symbol")
    assert attempt.culprit == str(old)
    assert f"Fix: call safeload.load({str(new)!r}) before" in attempt.message


def test_nobody_is_blamed_for_a_broken_file(copies):
    crowd(copies)
    assert failure(copies.build(on_load(SEGFAULT))).attempts[0].culprit is None


def kinds(found):
    return [(conflict.kind, conflict.severity) for conflict in found]


def conflicts_of(*libraries, then="", env=None):
    """As seen from outside a process that has nothing of safeload's."""
    code = f"for path in sys.argv[1:]: ctypes.CDLL(path)\n{then}"
    with start_host(code, *libraries, env=env) as host:
        assert host.stdout.readline()
        found = safeload.conflicts(host.pid)
        status = cli("conflicts", "--pid", host.pid).returncode
    assert status == any(conflict.severity == "error" for conflict in found)
    return found


def packaged(root, name, version, number, source="", *links, cuda=12):
    path = stand_in(root / version, name, number, source, *links)
    wheel(path.parent, f"nvidia-{name.lower()}-cu{cuda}", version, path)
    return path


def test_a_healthy_process_has_no_conflict():
    assert safeload.conflicts() == conflicts_of() == []


def test_mixed_release_names_files_versions_and_owners(tmp_path):
    lt = packaged(tmp_path, "cublasLt", "12.9.1", 12)
    source = "int cublasLtStandIn(void); int f(void) { return cublasLtStandIn(); }"
    cublas = packaged(tmp_path, "cublas", "12.1.3", 12, source, lt)
    (found,) = conflicts_of(lt, cublas)
    assert (found.kind, found.severity, found.paths) == (
        "mixed-release",
        "error",
        (str(cublas), str(lt)),
    )
    assert "wheel nvidia-cublas-cu12 12.1.3" in found.message
    assert "wheel nvidia-cublaslt-cu12 12.9.1" in found.message
    preload(lt), preload(cublas)
    assert safeload.conflicts() == [found]


def test_parts_of_another_release(tmp_path):
    cudnn, part = (
        packaged(tmp_path, "cudnn", "9.8.0", 9),
        packaged(tmp_path, "cudnn_graph", "9.1.0", 9),
    )
    assert kinds(conflicts_of(cudnn, part)) == [("mixed-release", "error")]


@linux
def test_builtins_of_another_nvrtc_are_harmless(tmp_path):
    builtins = packaged(tmp_path, "nvrtc-builtins", "12.1.105", "12.1")
    assert conflicts_of(packaged(tmp_path, "nvrtc", "12.9.86", 12), builtins) == []


def test_majors_bound_and_side_by_side(tmp_path):
    old = packaged(tmp_path, "cusparse", "12.5", 12)
    source = "int cusparseStandIn(void); int f(void) { return cusparseStandIn(); }"
    bound = packaged(tmp_path, "cusolver", "12.0", 12, source, old, cuda=13)
    assert kinds(conflicts_of(old, bound)) == [("mixed-major", "error"), ("mixed-major", "warning")]
    assert kinds(conflicts_of(old, stand_in(tmp_path, "cudart", 13))) == [
        ("mixed-major", "warning")
    ]


@linux
def test_lazily_bound_to_a_dependency_that_is_too_old(tmp_path):
    new = stand_in(tmp_path / "new", "nvJitLink", 12, "int __nvJitLinkNew(void) { return 1; }")
    source = "int __nvJitLinkNew(void); int f(void) { return __nvJitLinkNew(); }"
    user = stand_in(tmp_path, "cusparse", 12, source, new, flags=["-Wl,-z,lazy"])
    lazily = f"assert ctypes.CDLL(None).dlopen({bytes(user)!r}, os.RTLD_LAZY)"
    assert kinds(conflicts_of(stand_in(tmp_path, "nvJitLink", 12), then=lazily)) == [
        ("too-old", "error")
    ]


def test_linker_older_than_compiler(tmp_path):
    nvrtc = packaged(tmp_path, "nvrtc", "12.9.86", 12)
    assert kinds(conflicts_of(packaged(tmp_path, "nvJitLink", "12.4.1", 12), nvrtc)) == [
        ("too-old", "warning")
    ]
    assert conflicts_of(packaged(tmp_path, "nvJitLink", "12.10.0", 12), nvrtc) == []


def test_duplicate(copies):
    assert kinds(conflicts_of(copies.build(), copies.second)) == [("duplicate", "warning")]


@linux
def test_replaced_and_names_that_only_look_so(tmp_path):
    odd = build(tmp_path / "libwidget.so").rename(tmp_path / "new\nline \\012.so (deleted)")
    preload(odd)
    assert safeload.Module(str(odd), "libwidget.so", False) in safeload.loaded()
    path = build(tmp_path / "libother.so")
    assert kinds(conflicts_of(path, then="os.unlink(sys.argv[1])")) == [("replaced", "warning")]


def test_openmp(tmp_path):
    names = ("libiomp5md.dll", "libomp.dll") if WINDOWS else ("libiomp5.so", "libomp-a34b3233.so.5")
    assert kinds(conflicts_of(*[build(tmp_path / name) for name in names])) == [
        ("openmp", "warning")
    ]


@pytest.mark.parametrize(("code", "words"), [(34, "is a stub"), (803, "does not fit")])
def test_driver_that_cannot_start(tmp_path, code, words):
    driver = build(
        tmp_path / ("nvcuda.dll" if WINDOWS else "libcuda.so.1"),
        f"int cuInit(int f) {{ return {code}; }}",
    )
    (found,) = conflicts_of(driver)
    assert (found.kind, found.severity, words in found.message) == ("driver", "error", True)


@linux
def test_driver_of_a_lower_major(tmp_path):
    driver = build(tmp_path / "libcuda.so.535.104.05", soname="libcuda.so.1")
    assert conflicts_of(driver, stand_in(tmp_path, "cudart", 12)) == []
    (found,) = conflicts_of(driver, stand_in(tmp_path, "cudart", 13))
    assert (found.kind, "branch 580" in found.remedy) == ("driver", True)


def test_a_process_that_is_gone():
    with start_host("") as host:
        pass
    with pytest.raises(safeload.SafeloadError, match=f"no running process with the id {host.pid}"):
        safeload.conflicts(host.pid)
    with pytest.raises(ValueError, match="pid"):
        safeload.loaded(-1)


@linux
def test_a_process_that_is_not_ours():
    code = """
        if os.geteuid() == 0: os.setuid(65534)
        try: safeload.loaded(1)
        except safeload.SafeloadError as error: print(error)
    """
    assert python(code).startswith("permission to read process 1 is denied")


@pytest.fixture
def module(tmp_path, on_path):
    on_path(tmp_path)

    def write(source, name="victim"):
        (tmp_path / f"{name}.py").write_text(f"import ctypes, os, sys, time\n{source}")
        return name

    return write


def test_import(module, monkeypatch):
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
def test_unsafe_import(module, monkeypatch, tmp_path, source, status):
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


def test_extension_that_the_loader_refuses(copies, module, tmp_path):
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


@linux
@pytest.mark.large
class TestRealPackages:
    def test_triton_after_tensorflow(self, on_path):
        on_path("tensorflow")
        import tensorflow  # noqa: F401

        with pytest.raises(safeload.UnsafeImportError) as caught:
            safeload.import_module("triton")
        for error in (caught.value, failure(package("tensorflow") / "triton/_C/libtriton.so")):
            assert "libtensorflow" in os.path.basename(error.attempts[0].culprit)

    def test_doctor_says_the_same_and_its_remedy_works(self):
        env = {"PYTHONPATH": package("tensorflow")}
        done = cli("doctor", "--import", "tensorflow", "--import", "triton", env=env)
        assert done.returncode == 1
        assert "Fix: import triton before whatever loads" in done.stdout
        assert "libtensorflow" in done.stdout
        assert (
            cli("doctor", "--import", "triton", "--import", "tensorflow", env=env).returncode == 0
        )

    def test_cublas_12_1_over_cublaslt_12_9(self):
        files = [package("all12") / "nvidia/cublas/lib/libcublasLt.so.12"]
        files.append(package("old12") / "nvidia/cublas/lib/libcublas.so.12")
        list(map(preload, files))
        assert (
            kinds(safeload.conflicts())
            == kinds(conflicts_of(*files))
            == [("mixed-release", "error")]
        )

    def test_no_false_alarm_with_torch(self, on_path):
        on_path("torch")
        for name in ("torch", "scipy.linalg", "sklearn.cluster"):
            __import__(name)
        assert [c for c in safeload.conflicts() if c.severity == "error"] == []
        cublas = safeload.load("cublas")
        assert cublas.reused
        assert cublas.path.startswith(str(package("torch")))
        assert safeload.load("sqlite3").cdll.sqlite3_libversion_number() > 3_000_000
        assert safeload.import_module("pyarrow").array([1]).to_pylist() == [1]
