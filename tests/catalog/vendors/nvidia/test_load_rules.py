"""NVIDIA's rules, dependencies and parts in a load, on compiled stand-ins."""

import os

import pytest

import safeload
from support import (
    build,
    failure,
    file_name,
    install,
    is_loaded,
    on_load,
    preload,
    reports,
    runpath,
    stand_in,
    statuses,
    wheel,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


def uses(name):
    return f"int {name}StandIn(void); int uses_{name}(void) {{ return {name}StandIn(); }}\n"


@pytest.mark.quick
def test_a_dependency_comes_from_a_neighbouring_wheel(site):
    linker = install(site, "nvJitLink", 12, "12.9")
    install(site, "cusparse", 12, "12.5", 12, uses("nvJitLink"), linker)
    assert safeload.load("cusparse").version == "12.5"
    assert safeload.load("nvjitlink").path == str(linker)


@pytest.mark.quick
@pytest.mark.portable
def test_a_loaded_dependency_that_is_too_old_is_a_conflict(site, tmp_path):
    old = stand_in(tmp_path / "old", "nvJitLink", 12)
    new = install(site, "nvJitLink", 12, "12.9", 12, "int __nvJitLinkNew(void) { return 1; }")
    source = "int __nvJitLinkNew(void); int f(void) { return __nvJitLinkNew(); }"
    install(site, "cusparse", 12, "12.5", 12, source, new)
    preload(old)
    attempt = failure("cusparse").attempts[0]
    assert (attempt.status, attempt.culprit) == ("conflict", str(old))
    assert "needs __nvJitLinkNew" in attempt.message
    assert f"(tried in a child):\n    safeload.load({str(new)!r})" in attempt.message


@pytest.mark.portable
@pytest.mark.parametrize("is_packaged", [True, False])
def test_a_loaded_dependency_of_another_release_is_a_conflict(site, tmp_path, is_packaged):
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


@pytest.mark.portable
def test_a_loaded_dependency_of_another_major_is_a_conflict(site):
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


@pytest.mark.portable
@pytest.mark.safeload(per="module")
def test_a_file_that_is_not_what_it_is_named_is_rejected(tmp_path):
    assert statuses(failure(build(tmp_path / file_name("cudart", 13)))) == ["rejected"]


@pytest.mark.parametrize("finds_its_own", [pytest.param(True, marks=linux), False])
def test_parts_are_preloaded_only_if_they_would_be_missed(tmp_path, finds_its_own):
    part = stand_in(tmp_path, "cudnn_ops", 9)
    safeload.load(stand_in(tmp_path, "cudnn", 9, flags=runpath("$ORIGIN") * finds_its_own))
    assert is_loaded(part) != finds_its_own


@pytest.mark.portable
@pytest.mark.safeload(per="module")
@pytest.mark.parametrize(
    ("release", "words"), [(1, None), (2, "are of different releases"), (None, "cudnn_ops was not")]
)
def test_cudnns_parts_must_be_there_and_of_one_release(tmp_path, release, words):
    stand_in(tmp_path, "cudnn_graph", 9, "int cudnn_graph_version = 1;")
    if release:
        stand_in(tmp_path, "cudnn_ops", 9, f"int cudnn_ops_infer_version = {release};")
    path = stand_in(tmp_path, "cudnn", 9, "int cudnnOpsVersionCheck(void) { abort(); }")
    (attempt,) = safeload.probe(path).attempts
    assert (attempt.status, (words or "") in attempt.message) == (
        "rejected" if words else "ok",
        True,
    )


@linux
def test_cufftmp_binds_to_its_own_symbols(tmp_path):
    preload(build(tmp_path / "libother.so", "int shared(void) { return 1; }"), "global")
    source = "int shared(void) { return 2; } int ask(void) { return shared(); }"
    assert safeload.load(stand_in(tmp_path, "cufftMp", 12, source)).cdll.ask() == 2


@pytest.mark.portable
def test_a_pin_holds_for_a_dependency_too(site, tmp_path, monkeypatch):
    linker = install(site, "nvJitLink", 12, "12.9")
    install(site, "cusparse", 12, "12.5", 12, uses("nvJitLink"), linker)
    monkeypatch.setenv("SAFELOAD_LIB_NVJITLINK", str(tmp_path / "pinned" / linker.name))
    assert "SAFELOAD_LIB_NVJITLINK" in failure("cusparse").attempts[0].message
    pinned = stand_in(tmp_path / "pinned", "nvJitLink", 12)
    safeload.load("cusparse")
    assert (is_loaded(pinned), is_loaded(linker)) == (True, False)


@pytest.mark.portable
@pytest.mark.safeload(per="module")
@pytest.mark.parametrize("damage", ["truncated", "crashing"])
def test_a_library_with_a_broken_part_is_turned_down(tmp_path, damage):
    part = stand_in(tmp_path, "nvrtc-builtins", 77, on_load("_exit(1);"))
    if damage == "truncated":
        os.truncate(part, 2000)
    (attempt,) = failure(stand_in(tmp_path, "nvrtc", 77)).attempts
    assert attempt.status == ("bad-file" if damage == "truncated" else "exited")
    assert str(part) in attempt.message


@pytest.mark.portable
def test_a_part_may_need_the_library_that_opens_it(tmp_path):
    cudnn = stand_in(tmp_path, "cudnn", 9)
    part = stand_in(tmp_path, "cudnn_ops", 9, uses("cudnn"), cudnn, flags=runpath("$ORIGIN"))
    assert (safeload.load(cudnn).path, is_loaded(part)) == (str(cudnn), True)
