"""NVIDIA's files are found in each of its layouts. Nothing here loads one."""

import os
from pathlib import Path

import pytest

import safeload
from safeload.catalog.vendors.nvidia import libraries
from support import LIB, WINDOWS, file_name, on_load, python, stand_in, touch

linux = pytest.mark.linux
windows = pytest.mark.windows


def test_every_name_is_found_in_any_case_and_for_releases_to_come(tmp_path):
    assert len(libraries.LIBRARIES) == 50
    for entry in libraries.LIBRARIES:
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
def test_each_layout_is_found_under_its_variable(tmp_path, monkeypatch, name, folder, variable):
    path = touch(tmp_path / folder / file_name(name, 13))
    monkeypatch.setenv(variable, str(tmp_path))
    assert safeload.find(name)[0] == safeload.Candidate(str(path), "toolkit")


@windows
def test_toolkits_are_found_under_program_files(tmp_path, monkeypatch):
    monkeypatch.setenv("PROGRAMFILES", str(tmp_path))
    cuda = tmp_path / "NVIDIA GPU Computing Toolkit/CUDA"
    files = [touch(cuda / v / "bin/cufft64_11.dll") for v in ("v12.10", "v12.9")]
    assert [Path(c.path) for c in safeload.find("cufft")][-2:] == files
    cudnn = touch(tmp_path / "NVIDIA/CUDNN/v9.8/bin/12.8/cudnn64_9.dll")
    assert Path(safeload.find("cudnn")[-1].path) == cudnn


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
def test_locate_finds_each_kind_in_a_wheel(site, kind, name, file, answer):
    touch(site / file)
    assert safeload.locate(kind, name) == safeload.Candidate(str(site / (answer or file)), "wheel")


def test_locate_names_what_is_unknown_or_absent():
    with pytest.raises(ValueError, match="kind"):
        safeload.locate("header", "cudart")
    with pytest.raises(safeload.NotFoundError, match="Did you mean 'cudart'"):
        safeload.locate("headers", "cudrat")
    with pytest.raises(safeload.NotFoundError, match=r"cupauliprop\.h"):
        safeload.locate("headers", "cupauliprop")
