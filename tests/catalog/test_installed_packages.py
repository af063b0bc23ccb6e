"""Any installed package's library can be loaded by name, after every other place has failed."""

import sys

import pytest

import safeload
from support import (
    PART,
    USES_PART,
    WINDOWS,
    build,
    failure,
    file_name,
    found,
    package,
    python,
    wheel,
)

pytestmark = pytest.mark.safeload


@pytest.mark.quick
def test_a_target_and_its_dependency_come_from_two_wheels(site):
    wheel(site, "codec-libs", "1.0", part := build(site / "codec_libs" / file_name("codec"), PART))
    wheel(
        site,
        "player",
        "2.0",
        player := build(site / "player" / file_name("player"), USES_PART, part),
    )
    library = safeload.load("player")
    assert (library.path, library.found_via, library.version) == (str(player), "wheel", "2.0")
    assert safeload.load("codec").reused


def test_every_other_place_comes_first(site, copies, monkeypatch):
    wheel(site, "widget", "1.0", in_wheel := build(site / "widget" / file_name("widget")))
    in_prefix = build(
        copies.root / "prefix" / ("Library/bin" if WINDOWS else "lib") / file_name("widget")
    )
    monkeypatch.setattr(sys, "prefix", str(copies.root / "prefix"))
    assert found("widget", search=copies.search) == [copies.second, in_wheel, in_prefix]


@pytest.mark.portable
def test_a_dependency_comes_from_the_dependents_own_package_first(site):
    parts = [build(site / name / "libs" / file_name("part"), PART) for name in ("a", "b", "c")]
    user = build(site / "b" / file_name("user"), USES_PART, parts[1])
    for name in "abc":
        wheel(site, name, "1.0", site / name)
    safeload.load(user)
    assert safeload.load("part").path == str(parts[1])


@pytest.mark.portable
def test_a_later_candidate_comes_before_an_unrelated_packages_dependency(site, copies):
    wheel(site, "unrelated", "1.0", part := build(site / "unrelated" / file_name("part"), PART))
    copies.build(USES_PART, part)
    copies.falls_through("missing-dependency")


def test_a_driver_never_comes_from_a_package(site):
    name = "nvcuda.dll" if WINDOWS else "libcuda.so.1"
    wheel(site, "bundle", "1.0", copy := build(site / "bundle" / name))
    assert copy not in found("cuda")


@pytest.mark.portable
@pytest.mark.safeload(per="module")
def test_a_healthy_load_of_nvidias_reads_no_list_of_packages():
    code = "from safeload.catalog import wheels; del wheels.installed; print(safeload.load('nvrtc').found_via)"
    assert python(code, env={"PYTHONPATH": package("cuda13")}) == "wheel"


@pytest.mark.safeload(per="module")
@pytest.mark.linux
@pytest.mark.parametrize(
    ("relative", "version"),
    [
        ("imaging.libs/libtiff-1a2b3c4d.so.6.2.0", None),
        ("imaging/lib/libgomp.so.1", None),
        ("imaging/lib/libother.so.6", None),
        ("imaging/lib/libimaging.so.6", "13.0"),
        ("imaging/lib/libengine.so.13", "13.0"),
        ("imaging/lib/libengine.so.1300", "13.0"),
        ("imaging/lib/libaging.so.5", None),
        ("imaging/lib/libcore.so", None),
    ],
)
def test_only_a_wheels_own_library_takes_its_version(site, relative, version):
    wheel(site, "imaging", "13.0", library := build(site / relative))
    assert safeload.probe(library).version == version
    if version is None:
        assert "check=" in str(failure(library, version=">=1"))


@pytest.mark.linux
@pytest.mark.large
def test_onnxruntime_is_found_by_name(on_path):
    on_path("onnxruntime")
    library = safeload.load("onnxruntime", version="==1.23.2")
    assert (library.found_via, bool(library.cdll.OrtGetApiBase)) == ("wheel", True)
