"""AMD's libraries: Debian's real HIP runtime, and stand-ins in ROCm's layout."""

import ctypes
import os

import pytest

import safeload
from safeload.catalog.vendors.amd import Amd
from support import (
    LIB,
    PART,
    USES_PART,
    WINDOWS,
    build,
    failure,
    file_name,
    found,
    is_loaded,
    need,
    on_load,
    python,
    touch,
)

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
    folders = ("rocm", "rocm/core", "rocm/core-10.1", "rocm/core-7.15", "rocm-6.10.0", "rocm-6.2.0")
    files = [touch(tmp_path / "opt" / folder / "lib/librocblas.so.4") for folder in folders]
    assert [each.path for each in safeload.find("rocblas")][-6:] == list(map(str, files))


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
    source = "rocm-sdk-libraries" + ("" if WINDOWS else " or the package amdrocm-dnn")
    assert f"Fix: install the wheel {source} from AMD\n  Or: set ROCM_PATH" in str(
        failure("miopen")
    )


@pytest.mark.parametrize("wheel", ["_rocm_sdk_libraries", "_rocm_sdk_libraries_gfx110X_all"])
def test_the_wheels_come_first_and_serve_each_other(tmp_path, site, wheel):
    (site / "rocm_sdk_core-10.0.0.dist-info").mkdir()
    hip_name = "amdhip64_7.dll" if WINDOWS else "libamdhip64.so.7"
    hip = build(site / "_rocm_sdk_core" / LIB / hip_name, PART)
    rocblas = build(site / wheel / LIB / file_name("rocblas", 5), USES_PART, hip)
    machines = build(tmp_path / "rocm" / LIB / hip_name, PART + on_load("abort();"))
    code = """
        if os.name == "nt": os.add_dll_directory(sys.argv[1])  # as the driver's copy in System32
        library = safeload.load("rocblas")
        print(library.path, library.found_via, safeload.load("amdhip64").path)
    """
    env = {"PYTHONPATH": site, "ROCM_PATH": tmp_path / "rocm", "LD_LIBRARY_PATH": machines.parent}
    assert python(code, machines.parent, env=env) == f"{rocblas} wheel {hip}"


@linux
@pytest.mark.parametrize("has_link", [True, False])
def test_a_commit_is_no_part_of_the_version(tmp_path, has_link):
    real = build(tmp_path / "libamdhip64.so.7.1.25442-19ae9ff849", soname="libamdhip64.so.7")
    if has_link:
        (tmp_path / "libamdhip64.so.7").symlink_to(real.name)
    assert safeload.probe("amdhip64", search=tmp_path, version=">=7.1").version == "7.1.25442"


@pytest.mark.windows
def test_dlls_of_the_hip_sdk_come_newest_first(tmp_path, monkeypatch):
    monkeypatch.setenv("PROGRAMFILES", str(tmp_path))
    folder = tmp_path / "AMD/ROCm/7.1/bin"
    names = ("hiprtc0710.dll", "hiprtc0701.dll", "hiprtc0604.dll", "hiprtc-builtins0701.dll")
    files = [touch(folder / name) for name in names]
    assert found("hiprtc") == files[:3]
    assert found("amd_comgr") + found("hipblas") == []
    others = [touch(folder / name) for name in ("amd_comgr0701.dll", "libhipblas.dll")]
    assert found("amd_comgr") + found("hipblas") == others
