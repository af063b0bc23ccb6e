"""NVIDIA's own files. Each test has a fresh process; none needs a GPU."""

import ctypes
import json
import runpy
import shutil
from pathlib import Path

import pytest

import safeload
from support import (
    PACKAGES,
    ROOT,
    WINDOWS,
    cli,
    failure,
    forbid_children,
    is_loaded,
    need,
    package,
    preload,
    python,
    statuses,
)

pytestmark = pytest.mark.safeload
linux, large = pytest.mark.linux, pytest.mark.large
compile_to_ptx = runpy.run_path(ROOT / "scripts/demo.py")["compile_to_ptx"]


def real(name, pattern):
    return min(package(name).rglob(pattern), key=lambda path: len(path.name))


def small(name, stem):
    return real(name, f"{stem}*.dll" if WINDOWS else f"lib{stem}.so*")


def mapped(word):
    return [module.path for module in safeload.loaded() if word in Path(module.path).name]


@pytest.mark.parametrize(
    ("name", "release"),
    [
        pytest.param(name, release, marks=pytest.mark.safeload(name, search=folders))
        for cuda, release in (("cuda12", "12.9."), ("cuda13", "13.5."))
        for folders in [
            sorted({p.parent for p in (PACKAGES / cuda).rglob("*.dll" if WINDOWS else "*.so*")})
        ]
        for name in ("cudart", "nvrtc", "nvJitLink", "cupti")
    ],
)
def test_each_library_loads_in_its_own_process(name, release):
    library = safeload.load(name)
    assert (library.reused, library.version[:5]) == (True, release)


@pytest.mark.quick
@pytest.mark.parametrize("cuda", ["cuda12", "cuda13"])
def test_nvrtc_compiles(on_path, cuda):
    on_path(cuda)
    nvrtc = safeload.load_all(["cudart", "nvrtc", "nvJitLink", "cupti"])["nvrtc"]
    assert nvrtc.found_via == "wheel"
    assert ".entry twice" in compile_to_ptx(nvrtc.cdll)


def test_cupti_that_ctypes_loaded_is_reused(monkeypatch):
    handle = preload(small("cuda12", "cupti"))._handle
    forbid_children(monkeypatch)
    assert safeload.load("cupti").handle == handle


@pytest.mark.parametrize("name", ["nvrtc", "nvJitLink", pytest.param("cudart", marks=linux)])
def test_a_version_call_gives_the_release(tmp_path, name):
    assert safeload.probe(shutil.copy(small("cuda12", name), tmp_path)).version == "12.9"


@pytest.mark.portable
@pytest.mark.parametrize("damage", ["truncated", "zeroed"])
def test_damaged_copy_is_passed_over(on_path, tmp_path, caplog, damage):
    sound = small("cuda13", "cudart")
    broken = tmp_path / "site" / sound.relative_to(package("cuda13"))
    broken.parent.mkdir(parents=True)
    image = sound.read_bytes()
    broken.write_bytes(image[:5000] + (bytes(len(image) - 5000) if damage == "zeroed" else b""))
    on_path(tmp_path / "site", "cuda13")
    assert safeload.load("cudart").path == str(sound)
    assert str(broken) in caplog.text


@pytest.mark.portable
def test_another_library_under_cudarts_name_is_rejected(tmp_path):
    path = shutil.copy(small("cuda13", "cupti"), tmp_path / small("cuda13", "cudart").name)
    assert statuses(failure(path)) == ["rejected"]


@pytest.mark.portable
def test_the_loaded_major_is_preferred(on_path):
    on_path("cuda13", "cuda12")
    preload(small("cuda12", "cudart"))
    assert safeload.load("nvrtc").version.startswith("12.9.")


@linux
def test_nvrtc_without_a_runpath_gets_its_builtins(monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(package("nvrtc13.0") / "nvidia/cu13"))
    nvrtc = safeload.load("nvrtc")
    assert (nvrtc.found_via, nvrtc.version) == ("toolkit", "13.0.88")
    assert ".entry twice" in compile_to_ptx(nvrtc.cdll)


@linux
def test_cupti_gets_the_nvperf_beside_it():
    code = """
        import ctypes
        safeload.load("cupti")
        ctypes.CDLL("libnvperf_host.so")  # as CUPTI does
        print(*[m.path for m in safeload.loaded() if "nvperf_host" in m.path])
    """
    env = {"PYTHONPATH": package("cuda12"), "LD_LIBRARY_PATH": small("cuda13", "cupti").parent}
    assert python(code, env=env) == str(small("cuda12", "nvperf_host"))


@pytest.mark.portable
def test_an_absent_library_loads_nothing(on_path):
    on_path("cuda13")
    assert isinstance(failure("cutensornet"), safeload.NotFoundError)
    assert mapped("cudart") == mapped("nvJitLink") == []


@pytest.mark.portable
def test_headers_come_from_the_loaded_installation(on_path):
    on_path("cuda13")
    preload(small("cuda12", "cudart"))
    assert (
        Path(safeload.locate("headers", "cudart").path) == real("cuda12", "cuda_runtime.h").parent
    )


@linux
@large
class TestLargeWheels:
    def test_old_nvjitlink_is_the_culprit(self, on_path):
        on_path("all12")
        preload(old := real("old12", "libnvJitLink.so.12"))
        attempt = failure("cusparse").attempts[0]
        assert attempt.culprit == str(old)
        assert "_12_9" in attempt.message

    def test_old_libraries_on_the_library_path_are_not_used(self):
        folders = {str(path.parent) for path in package("old12").rglob("*.so*")}
        env = {"PYTHONPATH": package("all12"), "LD_LIBRARY_PATH": ":".join(folders)}
        code = "safeload.load('cusparse'); print(safeload.load('nvJitLink').version)"
        assert python(code, env=env).startswith("12.9.")

    def test_old_cublas_over_new_cublaslt_is_a_conflict(self, on_path):
        on_path("old12")
        preload(new := real("all12", "libcublasLt.so.12"))
        attempt = failure("cublas").attempts[0]
        assert (attempt.status, attempt.culprit) == ("conflict", str(new))

    def test_cusolver_13_over_cusparse_12_is_a_conflict(self, on_path):
        on_path("all13")
        preload(old := real("all12", "libcusparse.so.12"))
        attempt = failure("cusolver").attempts[0]
        assert (attempt.status, attempt.culprit) == ("conflict", str(old))

    def test_cudnn_without_its_parts_crashes_only_the_child(self, tmp_path):
        path = shutil.copy(real("all12", "libcudnn.so.9"), tmp_path)
        assert statuses(failure(path)) == ["crashed"]
        assert not is_loaded(path)

    def test_cudnn_over_an_old_part_is_a_conflict(self, on_path):
        on_path("all12")
        preload(old := real("old12", "libcudnn_graph.so.9"))
        attempt = failure("cudnn").attempts[0]
        assert (attempt.status, attempt.culprit) == ("conflict", str(old))

    def test_cudnn_with_a_part_of_another_release_is_refused(self, tmp_path):
        for part in real("all12", "libcudnn.so.9").parent.glob("libcudnn*"):
            shutil.copy(
                real("old12", part.name) if "_ops" in part.name else part, tmp_path / part.name
            )
        assert statuses(failure(tmp_path / "libcudnn.so.9")) == ["rejected"]

    @pytest.mark.parametrize("cuda", ["all12", "all13"])
    def test_cudnn_maps_none_of_its_parts(self, on_path, cuda):
        on_path(cuda)
        cudnn = safeload.load("cudnn")
        assert (mapped("libcu"), mapped("libnv")) == ([cudnn.path], [])
        assert cudnn.cdll.cudnnOpsVersionCheck() == 0

    def test_cublasmp_needs_the_driver(self, on_path):
        need(not safeload.find("cuda"), "a machine with no driver")
        on_path("cublasmp", "all13")
        attempt = failure("cublasmp").attempts[0]
        assert attempt.status == "missing-dependency"
        assert "libcuda.so.1" in attempt.message
        assert "install the NVIDIA driver" in attempt.message

    def test_no_library_of_cuda_13_has_a_hazard(self):
        folders = {path.parent for path in package("all13").rglob("lib*.so*")}
        done = cli("probe", "--strict", "--json", *folders, env={"PYTHONPATH": package("all13")})
        results = json.loads(done.stdout)
        attempts = [attempt for result in results for attempt in result["attempts"]]
        assert [attempt for attempt in attempts if attempt["hazards"]] == []
        assert sum(result["ok"] for result in results) > 40

    def test_nvblas_captures_no_blas_call(self, on_path):
        on_path("all13")
        assert hasattr(safeload.load("nvblas").cdll, "dgemm_")
        safeload.pathfinder.load_nvidia_dynamic_lib("nvblas")
        assert not hasattr(ctypes.CDLL(None), "dgemm_")

    @pytest.mark.parametrize(
        "name",
        ["cublasLt", "cufft", "curand", "nvjpeg", "nppc", "cufile", "nvfatbin", "cutensor", "nccl"],
    )
    def test_version_call_agrees_with_the_wheel(self, on_path, tmp_path, name):
        on_path("all12", "cublasmp")
        packaged = safeload.probe(name)
        reported = safeload.probe(shutil.copy(packaged.path, tmp_path)).version
        shutil.rmtree(tmp_path)
        assert packaged.version.startswith(reported)
