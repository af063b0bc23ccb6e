"""The catalog and its rules, on compiled stand-ins."""

import json
import os
from pathlib import Path

import pytest

import safeload
from safeload.nvidia import catalog
from support import (
    LIB,
    WINDOWS,
    build,
    failure,
    file_name,
    forbid_children,
    is_loaded,
    on_load,
    preload,
    python,
    reports,
    runpath,
    stand_in,
    statuses,
    touch,
    wheel,
)

pytestmark = pytest.mark.safeload
linux, windows = pytest.mark.linux, pytest.mark.windows


@pytest.fixture
def site(tmp_path, on_path):
    (tmp_path / "site").mkdir()
    on_path(tmp_path / "site")
    return tmp_path / "site"


def install(site, name, cuda, version, number=None, source="", *links):
    folder = site / "nvidia" / ("cu13" if cuda == 13 else name.lower()) / LIB
    path = stand_in(folder, name, number or cuda, source, *links)
    wheel(site, f"nvidia-{name.lower()}" + ("" if cuda == 13 else f"-cu{cuda}"), version, path)
    return path


def uses(name):
    return f"int {name}StandIn(void); int uses_{name}(void) {{ return {name}StandIn(); }}\n"


def test_every_name_in_any_case_for_releases_to_come(tmp_path):
    assert len(catalog.LIBRARIES) == 50
    for entry in catalog.LIBRARIES:
        path = touch(tmp_path / file_name(entry.stems[0], 14))
        assert safeload.find(entry.name.upper(), search=tmp_path)[0].path == str(path)


@pytest.mark.parametrize(
    ("name", "folder", "variable"),
    [
        ("nvvm", "nvvm/bin/x64" if WINDOWS else "nvvm/lib64", "CUDA_HOME"),
        ("cupti", "extras/CUPTI/lib64", "CUDA_PATH"),
        ("cupti", LIB, "CUDA_PATH"),
        (
            "cublas",
            "bin/x64" if WINDOWS else f"targets/{os.uname().machine}-linux/lib",
            "CUDA_PATH",
        ),
        ("cudnn", LIB, "CUDNN_PATH"),
        pytest.param("nccl", "build/lib", "NCCL_HOME", marks=linux),
    ],
)
def test_layouts_under_a_variable(tmp_path, monkeypatch, name, folder, variable):
    path = touch(tmp_path / folder / file_name(name, 13))
    monkeypatch.setenv(variable, str(tmp_path))
    assert safeload.find(name)[0] == safeload.Candidate(str(path), "toolkit")


@windows
def test_program_files(tmp_path, monkeypatch):
    monkeypatch.setenv("PROGRAMFILES", str(tmp_path))
    cuda = tmp_path / "NVIDIA GPU Computing Toolkit/CUDA"
    files = [touch(cuda / v / "bin/cufft64_11.dll") for v in ("v12.10", "v12.9")]
    assert [Path(c.path) for c in safeload.find("cufft")][-2:] == files
    cudnn = touch(tmp_path / "NVIDIA/CUDNN/v9.8/bin/12.8/cudnn64_9.dll")
    assert Path(safeload.find("cudnn")[-1].path) == cudnn


@windows
@pytest.mark.parametrize(
    ("name", "numbers"),
    [("cupti", "14 13 2027.1.0 2026.10.0 2026.2.1 2026.1.1 2025.2.1"), ("cudart", "13 12 110")],
)
def test_windows_numbering(tmp_path, monkeypatch, name, numbers):
    files = [stand_in(tmp_path, name, number) for number in numbers.split()]
    assert [Path(c.path) for c in safeload.find(name, search=tmp_path)][: len(files)] == files
    preload(files[2])
    forbid_children(monkeypatch)
    assert safeload.load(name).path == str(files[2])


def test_toolkit_is_derived_from_the_systems_cudart(tmp_path):
    cudart = stand_in(tmp_path / LIB, "cudart", 13, on_load("abort();"))
    nvvm = touch(tmp_path / ("nvvm/bin" if WINDOWS else "nvvm/lib64") / file_name("nvvm", 4))
    touch(tmp_path / "include/cuda_runtime.h")
    code = "print(sys.argv[1] in [c.path for c in safeload.find('nvvm')], safeload.locate('headers', 'cudart').path)"
    path = "PATH" if WINDOWS else "LD_LIBRARY_PATH"
    env = {path: f"{cudart.parent}{os.pathsep}{os.environ.get(path, '')}"}
    assert python(code, nvvm, env=env) == f"True {tmp_path / 'include'}"


def test_stubs_and_drivers_in_wheels_are_never_taken(site, tmp_path):
    stub = touch(tmp_path / "stubs" / file_name("cublas", 13))
    in_wheel = touch(site / "nvidia/cu13" / LIB / file_name("cuda"))
    assert str(stub) not in [c.path for c in safeload.find("cublas", search=stub.parent)]
    assert str(in_wheel) not in [c.path for c in safeload.find("cuda")]


def test_version_from_the_library_runs_in_the_child_only(tmp_path):
    source = f"int cufftGetProperty(int i, int *v) {{ if (getpid() == {os.getpid()}) abort(); *v = 11 - i; return 0; }}"
    path = stand_in(tmp_path, "cufft", 11, source)
    preload(path)
    assert safeload.load("cufft").version is None
    assert safeload.load("cufft", version=">=11").version == "11.10.9"


def test_version_from_a_toolkits_manifest(tmp_path):
    (tmp_path / "version.json").write_text(json.dumps({"libcublas": {"version": "12.4.5.8"}}))
    assert safeload.probe(stand_in(tmp_path / LIB, "cublasLt", 12)).version == "12.4.5.8"


def test_a_bundling_wheels_version_is_not_the_librarys(site):
    path = stand_in(site / "torch/lib", "curand", 10, reports("curand", 10, 3, 7))
    wheel(site, "torch", "2.9.0", path)
    assert safeload.probe(path).version == "10.3.7"


def test_of_two_wheels_that_claim_a_file_the_one_that_fits_owns_it(site):
    path = stand_in(site / "nvidia/nccl" / LIB, "nccl", 2, "char padding[50000] = {1};")
    wheel(site, "nvidia-nccl-cu12", "2.20.5", path)
    wheel(site, "nvidia-nccl-cu13", "2.28.3", stand_in(path.parent, "nccl", 2))
    assert safeload.probe("nccl", cuda=13).version == "2.28.3"
    assert safeload.probe("nccl", cuda=12).attempts[0].status == "rejected"


def test_cuda_is_binding(site, monkeypatch):
    new, old = install(site, "cufft", 13, "12.0", 12), install(site, "cufft", 12, "11.4", 11)
    assert safeload.probe("cufft").path == str(new)
    assert safeload.find("cufft", cuda=12)[0].path == str(old)
    assert statuses(safeload.probe("cufft", cuda=11))[:2] == ["rejected"] * 2
    monkeypatch.setenv("SAFELOAD_CUDA", "12")
    assert safeload.load("cufft").path == str(old)
    assert statuses(failure("cufft", cuda=13)) == ["conflict"]


def test_another_major_is_a_last_resort_with_a_warning(site, caplog):
    preload(install(site, "nvfatbin", 11, "11.8"))
    assert (
        safeload.load("cufft", search=install(site, "cufft", 13, "12.0", 12).parent).version
        == "12.0"
    )
    assert "is for CUDA 13, beside CUDA 11" in caplog.text


@linux
def test_a_major_that_the_driver_supports_is_preferred(site, tmp_path):
    install(site, "nvfatbin", 13, "13.0")
    install(site, "nvfatbin", 12, "12.9")
    driver = touch(tmp_path / "driver/libcuda.so.535.104.05")
    (driver.parent / "libcuda.so.1").symlink_to(driver)
    env = {"PYTHONPATH": site, "LD_LIBRARY_PATH": driver.parent}
    assert python("print(safeload.load('nvfatbin').version)", env=env) == "12.9"


def test_a_set_has_one_major(site):
    install(site, "nvfatbin", 13, "13.0")
    install(site, "nvfatbin", 12, "12.9")
    install(site, "nvjpeg", 12, "12.4")
    loaded = safeload.load_all(["nvfatbin", "nvjpeg"], search=[])
    assert [library.version for library in loaded.values()] == ["12.9", "12.4"]


def test_dependency_from_a_neighbouring_wheel(site):
    linker = install(site, "nvJitLink", 12, "12.9")
    install(site, "cusparse", 12, "12.5", 12, uses("nvJitLink"), linker)
    assert safeload.load("cusparse").version == "12.5"
    assert safeload.load("nvjitlink").path == str(linker)


def test_too_old(site, tmp_path):
    old = stand_in(tmp_path / "old", "nvJitLink", 12)
    new = install(site, "nvJitLink", 12, "12.9", 12, "int __nvJitLinkNew(void) { return 1; }")
    source = "int __nvJitLinkNew(void); int f(void) { return __nvJitLinkNew(); }"
    install(site, "cusparse", 12, "12.5", 12, source, new)
    preload(old)
    attempt = failure("cusparse").attempts[0]
    assert (attempt.status, attempt.culprit) == ("conflict", str(old))
    assert "needs __nvJitLinkNew" in attempt.message
    assert f"Fix: call safeload.load({str(new)!r}) before" in attempt.message


@pytest.mark.parametrize("is_packaged", [True, False])
def test_mixed_release(site, tmp_path, is_packaged):
    new = stand_in(tmp_path / "new", "cublasLt", 12, reports("cublasLt", 12, 9, 1))
    old = stand_in(tmp_path / "old", "cublasLt", 12, reports("cublasLt", 12, 1, 3))
    cublas = stand_in(tmp_path / "old", "cublas", 12, uses("cublasLt"), old)
    if is_packaged:
        wheel(new.parent, "nvidia-cublas-cu12", "12.9.1.4", new)
        wheel(old.parent, "nvidia-cublas-cu12", "12.1.3.1", cublas)
    preload(new)
    attempt = failure(cublas).attempts[0]
    assert (attempt.status, attempt.culprit) == ("conflict", str(new))
    assert "one release" in attempt.message


def test_mixed_major(site):
    preload(old := install(site, "cusparse", 12, "12.5"))
    cusolver = install(site, "cusolver", 13, "12.0", 12, uses("cusparse"), old)
    attempt = failure(cusolver).attempts[0]
    assert (attempt.status, attempt.culprit) == ("conflict", str(old))


def test_a_loaded_namesake_makes_a_path_a_conflict(tmp_path):
    preload(first := stand_in(tmp_path / "a", "nvfatbin", 12))
    assert failure(stand_in(tmp_path / "b", "nvfatbin", 12)).attempts[0].culprit == str(first)
    assert not safeload.load(stand_in(tmp_path / "b", "nvfatbin", 13)).reused


@linux
def test_a_private_copy_is_reused_but_bars_no_other(tmp_path):
    preload(private := build(tmp_path / "libcudart-d0da41ae.so.11.0", "int cudaFree;"))
    public = stand_in(tmp_path / "public", "cudart", 12)
    assert safeload.load("cudart").path == str(private)
    assert safeload.load("cudart", cuda=12, search=public.parent).path == str(public)


def test_impostor(tmp_path):
    assert statuses(failure(build(tmp_path / file_name("cudart", 13)))) == ["rejected"]


@pytest.mark.parametrize("finds_its_own", [pytest.param(True, marks=linux), False])
def test_parts_are_preloaded_only_if_they_would_be_missed(tmp_path, finds_its_own):
    part = stand_in(tmp_path, "cudnn_ops", 9)
    safeload.load(stand_in(tmp_path, "cudnn", 9, flags=runpath("$ORIGIN") * finds_its_own))
    assert is_loaded(part) != finds_its_own


def test_failed_self_check(tmp_path):
    path = stand_in(tmp_path, "cudnn", 9, "int cudnnOpsVersionCheck(void) { return 3009; }")
    assert "error 3009" in str(failure(path))


@linux
def test_cufftmp_binds_to_its_own_symbols(tmp_path):
    preload(build(tmp_path / "libother.so", "int shared(void) { return 1; }"), "global")
    source = "int shared(void) { return 2; } int ask(void) { return shared(); }"
    assert safeload.load(stand_in(tmp_path, "cufftMp", 12, source)).cdll.ask() == 2


@pytest.mark.parametrize(
    ("kind", "name", "file", "answer"),
    [
        (
            "headers",
            "cccl",
            "nvidia/cu13/include/cccl/cuda/std/version",
            "nvidia/cu13/include/cccl",
        ),
        (
            "headers",
            "CCCL",
            "nvidia/cuda_cccl/include/cuda/std/version",
            "nvidia/cuda_cccl/include",
        ),
        ("headers", "cutensor", "cutensor/include/cutensor.h", "cutensor/include"),
        ("binary", "ptxas", "nvidia/cuda_nvcc/bin/ptxas" + ".exe" * WINDOWS, None),
        (
            "static",
            "cudadevrt",
            "nvidia/cu13/lib/" + ("x64/cudadevrt.lib" if WINDOWS else "libcudadevrt.a"),
            None,
        ),
        ("bitcode", "device", "nvidia/cu13/nvvm/libdevice/libdevice.10.bc", None),
    ],
)
def test_locate(site, kind, name, file, answer):
    touch(site / file)
    assert safeload.locate(kind, name) == safeload.Candidate(str(site / (answer or file)), "wheel")


def test_locate_follows_the_loaded_major(site):
    for folder in ("cu13", "cuda_cccl"):
        touch(site / "nvidia" / folder / "include/cuda/std/version")
    preload(install(site, "cudart", 12, "12.9"))
    assert safeload.locate("headers", "cccl").path == str(site / "nvidia/cuda_cccl/include")


def test_locate_refusals():
    with pytest.raises(ValueError, match="kind"):
        safeload.locate("header", "cudart")
    with pytest.raises(safeload.NotFoundError, match="Did you mean 'cudart'"):
        safeload.locate("headers", "cudrat")
    with pytest.raises(safeload.NotFoundError, match=r"cupauliprop\.h"):
        safeload.locate("headers", "cupauliprop")


def test_a_pin_holds_for_a_dependency_too(site, tmp_path, monkeypatch):
    linker = install(site, "nvJitLink", 12, "12.9")
    install(site, "cusparse", 12, "12.5", 12, uses("nvJitLink"), linker)
    monkeypatch.setenv("SAFELOAD_LIB_NVJITLINK", str(tmp_path / "pinned" / linker.name))
    assert "SAFELOAD_LIB_NVJITLINK" in failure("cusparse").attempts[0].message
    pinned = stand_in(tmp_path / "pinned", "nvJitLink", 12)
    safeload.load("cusparse")
    assert (is_loaded(pinned), is_loaded(linker)) == (True, False)


@pytest.mark.parametrize("damage", ["truncated", "crashing"])
def test_a_library_with_a_broken_part_is_turned_down(tmp_path, damage):
    part = stand_in(tmp_path, "nvrtc-builtins", 77, on_load("_exit(1);"))
    if damage == "truncated":
        os.truncate(part, 2000)
    (attempt,) = failure(stand_in(tmp_path, "nvrtc", 77)).attempts
    assert attempt.status == ("bad-file" if damage == "truncated" else "exited")
    assert str(part) in attempt.message


def test_a_part_may_need_the_library_that_opens_it(tmp_path):
    cudnn = stand_in(tmp_path, "cudnn", 9)
    part = stand_in(tmp_path, "cudnn_ops", 9, uses("cudnn"), cudnn, flags=runpath("$ORIGIN"))
    assert (safeload.load(cudnn).path, is_loaded(part)) == (str(cudnn), True)
