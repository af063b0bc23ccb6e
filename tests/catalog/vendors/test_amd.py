"""AMD's libraries: Debian's real HIP runtime, and stand-ins in ROCm's layout."""

import ctypes
import os

import pytest

import safeload
from safeload.catalog.vendors.amd import Amd
from support import LIB, PART, USES_PART, build, failure, file_name, is_loaded, need, touch

linux = pytest.mark.linux


@linux
@pytest.mark.safeload
def test_debians_hip_runtime_loads():
    copies = [each.path for each in safeload.find("amdhip64") if each.found_via == "system"]
    need(copies, "Debian's libamdhip64-5")
    hip = safeload.load("amdhip64")
    assert f"libamdhip64.so.{hip.version}" == os.path.basename(os.path.realpath(copies[0]))
    hip.cdll.hipGetErrorName.restype = ctypes.c_char_p
    assert hip.cdll.hipGetErrorName(0) == b"hipSuccess"
    assert safeload.load("hsa-runtime64").reused


def test_every_name_is_found_under_rocm_path(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    assert {"amdhip64", "hiprtc", "rocblas"} <= {entry.name for entry in Amd.entries}
    for entry in Amd.entries:
        path = touch(tmp_path / LIB / file_name(entry.name, 6))
        assert safeload.find(entry.name.upper())[0] == safeload.Candidate(str(path), "toolkit")


def test_rocm_path_is_not_searched_for_other_names(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    touch(tmp_path / LIB / file_name("widget"))
    assert safeload.find("widget") == []


@linux
def test_releases_under_opt_come_newest_first(tmp_path, monkeypatch):
    usual = tuple(f"{tmp_path}/{pattern}".lstrip("/") for pattern in Amd.layout.usual_roots)
    monkeypatch.setattr(Amd, "layout", Amd.layout._replace(usual_roots=usual))  # not the real /opt
    folders = ("rocm", "rocm-6.10.0", "rocm-6.2.0")
    files = [touch(tmp_path / "opt" / folder / "lib/librocblas.so.4") for folder in folders]
    assert [each.path for each in safeload.find("rocblas")][-3:] == list(map(str, files))


@linux
@pytest.mark.safeload
def test_rocblas_gets_its_version_and_its_dependency(tmp_path, monkeypatch):
    hip = build(tmp_path / "lib/libamdhip64.so.6", PART)
    rocblas = build(
        tmp_path / "lib/librocblas.so.4.2.60200", USES_PART, hip, soname="librocblas.so.4"
    )
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    library = safeload.load("rocblas", version=">=4.2")
    assert (library.path, library.version, is_loaded(hip)) == (str(rocblas), "4.2.60200", True)


def test_an_absent_library_names_its_package(monkeypatch):
    need(not safeload.find("MIOpen"), "a machine with no MIOpen")
    assert "Fix: install ROCm's package miopen-hip, or set ROCM_PATH" in str(failure("miopen"))
