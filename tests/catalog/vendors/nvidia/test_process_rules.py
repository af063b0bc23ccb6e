"""NVIDIA's rules, applied to the libraries of a running process."""

import pytest

import safeload
from support import build, conflicts_of, kinds, preload, stand_in, wheel

linux = pytest.mark.linux


def packaged(root, name, version, number, source="", *links, cuda=12):
    path = stand_in(root / version, name, number, source, *links)
    wheel(path.parent, f"nvidia-{name.lower()}-cu{cuda}", version, path)
    return path


@pytest.mark.quick
@pytest.mark.safeload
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


@pytest.mark.portable
def test_parts_of_another_release_are_an_error(tmp_path):
    cudnn, part = (
        packaged(tmp_path, "cudnn", "9.8.0", 9),
        packaged(tmp_path, "cudnn_graph", "9.1.0", 9),
    )
    assert kinds(conflicts_of(cudnn, part)) == [("mixed-release", "error")]


@linux
def test_builtins_of_another_nvrtc_are_harmless(tmp_path):
    builtins = packaged(tmp_path, "nvrtc-builtins", "12.1.105", "12.1")
    assert conflicts_of(packaged(tmp_path, "nvrtc", "12.9.86", 12), builtins) == []


@pytest.mark.portable
def test_two_majors_are_an_error_if_bound_and_a_warning_side_by_side(tmp_path):
    old = packaged(tmp_path, "cusparse", "12.5", 12)
    source = "int cusparseStandIn(void); int f(void) { return cusparseStandIn(); }"
    bound = packaged(tmp_path, "cusolver", "12.0", 12, source, old, cuda=13)
    assert kinds(conflicts_of(old, bound)) == [("mixed-major", "error"), ("mixed-major", "warning")]
    assert kinds(conflicts_of(old, stand_in(tmp_path, "cudart", 13))) == [
        ("mixed-major", "warning")
    ]


@linux
def test_a_lazily_bound_dependency_that_is_too_old_is_an_error(tmp_path):
    new = stand_in(tmp_path / "new", "nvJitLink", 12, "int __nvJitLinkNew(void) { return 1; }")
    source = "int __nvJitLinkNew(void); int f(void) { return __nvJitLinkNew(); }"
    user = stand_in(tmp_path, "cusparse", 12, source, new, flags=["-Wl,-z,lazy"])
    lazily = f"assert ctypes.CDLL(None).dlopen({bytes(user)!r}, os.RTLD_LAZY)"
    assert kinds(conflicts_of(stand_in(tmp_path, "nvJitLink", 12), then=lazily)) == [
        ("too-old", "error")
    ]


@pytest.mark.portable
def test_a_linker_older_than_the_compiler_is_a_warning(tmp_path):
    nvrtc = packaged(tmp_path, "nvrtc", "12.9.86", 12)
    assert kinds(conflicts_of(packaged(tmp_path, "nvJitLink", "12.4.1", 12), nvrtc)) == [
        ("too-old", "warning")
    ]
    assert conflicts_of(packaged(tmp_path, "nvJitLink", "12.10.0", 12), nvrtc) == []


@linux
def test_a_driver_that_is_too_old_is_an_error(tmp_path):
    driver = build(tmp_path / "libcuda.so.535.104.05", soname="libcuda.so.1")
    assert conflicts_of(driver, stand_in(tmp_path, "cudart", 12)) == []
    (found,) = conflicts_of(driver, stand_in(tmp_path, "cudart", 13))
    assert (found.kind, "branch 580" in found.remedy) == ("driver", True)
