"""Versions and CUDA majors, on compiled stand-ins."""

import json
import os
from pathlib import Path

import pytest

import safeload
from support import (
    LIB,
    failure,
    forbid_children,
    install,
    preload,
    python,
    reports,
    stand_in,
    statuses,
    touch,
    wheel,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux
windows = pytest.mark.windows


@windows
@pytest.mark.parametrize(
    ("name", "numbers"),
    [("cupti", "14 13 2027.1.0 2026.10.0 2026.2.1 2026.1.1 2025.2.1"), ("cudart", "13 12 110")],
)
def test_windows_file_numbers_sort_by_release(tmp_path, monkeypatch, name, numbers):
    files = [stand_in(tmp_path, name, number) for number in numbers.split()]
    assert [Path(c.path) for c in safeload.find(name, search=tmp_path)][: len(files)] == files
    preload(files[2])
    forbid_children(monkeypatch)
    assert safeload.load(name).path == str(files[2])


def test_version_from_the_library_runs_in_the_child_only(tmp_path):
    source = f"int cufftGetProperty(int i, int *v) {{ if (getpid() == {os.getpid()}) abort(); *v = 11 - i; return 0; }}"
    path = stand_in(tmp_path, "cufft", 11, source)
    preload(path)
    assert safeload.load("cufft").version is None
    assert safeload.load("cufft", version=">=11").version == "11.10.9"


@pytest.mark.portable
@pytest.mark.safeload(per="module")
def test_a_version_is_read_from_a_toolkits_manifest(tmp_path):
    (tmp_path / "version.json").write_text(json.dumps({"libcublas": {"version": "12.4.5.8"}}))
    assert safeload.probe(stand_in(tmp_path / LIB, "cublasLt", 12)).version == "12.4.5.8"


@pytest.mark.portable
@pytest.mark.safeload(per="module")
def test_a_bundling_wheels_version_is_not_the_librarys(site):
    path = stand_in(site / "torch/lib", "curand", 10, reports("curand", 10, 3, 7))
    wheel(site, "torch", "2.9.0", path)
    assert safeload.probe(path).version == "10.3.7"


@pytest.mark.portable
@pytest.mark.safeload(per="module")
def test_of_two_wheels_that_claim_a_file_the_one_that_fits_owns_it(site):
    path = stand_in(site / "nvidia/nccl" / LIB, "nccl", 2, "char padding[50000] = {1};")
    wheel(site, "nvidia-nccl-cu12", "2.20.5", path)
    wheel(site, "nvidia-nccl-cu13", "2.28.3", stand_in(path.parent, "nccl", 2))
    assert safeload.probe("nccl", cuda=13).version == "2.28.3"
    assert safeload.probe("nccl", cuda=12).attempts[0].status == "rejected"


@pytest.mark.quick
@pytest.mark.portable
def test_cuda_is_binding(site, monkeypatch):
    new, old = install(site, "cufft", 13, "12.0", 12), install(site, "cufft", 12, "11.4", 11)
    assert safeload.probe("cufft").path == str(new)
    assert safeload.find("cufft", cuda=12)[0].path == str(old)
    assert statuses(safeload.probe("cufft", cuda=11))[:2] == ["rejected"] * 2
    monkeypatch.setenv("SAFELOAD_CUDA", "12")
    assert safeload.load("cufft").path == str(old)
    assert statuses(failure("cufft", cuda=13)) == ["conflict"]


@pytest.mark.portable
def test_another_major_is_a_last_resort_with_a_warning(site, caplog):
    preload(install(site, "nvfatbin", 11, "11.8"))
    assert (
        safeload.load("cufft", search=install(site, "cufft", 13, "12.0", 12).parent).version
        == "12.0"
    )
    assert "is for CUDA 13, beside CUDA 11" in caplog.text


@pytest.mark.safeload(per="module")
@linux
def test_a_major_that_the_driver_supports_is_preferred(site, tmp_path):
    install(site, "nvfatbin", 13, "13.0")
    install(site, "nvfatbin", 12, "12.9")
    driver = touch(tmp_path / "driver/libcuda.so.535.104.05")
    (driver.parent / "libcuda.so.1").symlink_to(driver)
    env = {"PYTHONPATH": site, "LD_LIBRARY_PATH": driver.parent}
    assert python("print(safeload.load('nvfatbin').version)", env=env) == "12.9"


@pytest.mark.portable
@pytest.mark.quick
def test_a_set_has_one_major(site):
    install(site, "nvfatbin", 13, "13.0")
    install(site, "nvfatbin", 12, "12.9")
    install(site, "nvjpeg", 12, "12.4")
    loaded = safeload.load_all(["nvfatbin", "nvjpeg"], search=[])
    assert [library.version for library in loaded.values()] == ["12.9", "12.4"]


@pytest.mark.portable
def test_locate_follows_the_loaded_major(site):
    for folder in ("cu13", "cuda_cccl"):
        touch(site / "nvidia" / folder / "include/cuda/std/version")
    preload(install(site, "cudart", 12, "12.9"))
    assert safeload.locate("headers", "cccl").path == str(site / "nvidia/cuda_cccl/include")
