"""The list of packages copes with what installers really leave."""

import os
import sys
import types
from importlib.machinery import EXTENSION_SUFFIXES, PathFinder

import pytest

import safeload
from safeload.catalog import requirements, wheels
from safeload.catalog.packages import is_native
from support import build, extension, file_name, native_package, native_wheel, touch, wheel


def only(site):
    (package,) = wheels.installed([str(site)])
    return package


def paths(package):
    return [file.path for file in package.files]


def test_a_quoted_comma_and_crlf_are_read(site):
    library = build(site / "odd, name" / file_name("part"))
    info = wheel(site, "odd", "1.0", library)
    assert (info / "RECORD").read_bytes().startswith(b'"odd, name/')
    assert (info / "RECORD").read_bytes().endswith(b"\r\n")
    (file,) = only(site).files
    assert (file.path, file.is_as_recorded()) == (str(library), True)
    os.truncate(library, 100)
    assert "odd==1.0" in safeload.probe(library).attempts[0].message


def test_without_a_record_the_files_are_found_on_disk(site):
    core = native_package(site, "bare")
    (wheel(site, "Bare.Bones", "1.0") / "RECORD").unlink()
    (site / "Bare.Bones-1.0.dist-info/top_level.txt").write_text("bare\n")
    package = only(site)
    assert (package.key, package.name, package.modules()) == ("bare-bones", "Bare.Bones", ["bare"])
    assert paths(package) == [str(core)]


def test_an_editable_install_has_the_files_of_its_source_tree(site, tmp_path, monkeypatch):
    core = native_package(tmp_path / "source", "draft")
    finder = types.SimpleNamespace(
        find_spec=lambda name, *_: PathFinder.find_spec(name, [str(tmp_path / "source")])
    )
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, finder])
    (site / "_draft_editable_loader.py").touch()
    info = wheel(site, "draft", "0.1", site / "_draft_editable_loader.py")
    (info / "direct_url.json").write_text('{"dir_info": {"editable": true}}')
    assert (paths(only(site)), only(site).modules()) == ([str(core)], ["draft"])


def test_a_data_file_that_target_has_dropped_is_not_missing(tmp_path):
    site = tmp_path / "a/b/target"
    library = build(tmp_path / "a/lib" / file_name("data"))
    wheel(site, "data", "1.0", library)
    library.unlink()
    assert paths(only(site)) == []


@pytest.mark.linux
def test_a_link_into_an_installers_cache_is_as_recorded(site, tmp_path):
    core = native_wheel(site, "linked")
    core.symlink_to(core.rename(tmp_path / "cached"))
    assert [file.is_as_recorded() for file in only(site).files] == [True]
    assert safeload.check_environment("linked").problems == ()


def test_the_record_that_an_upgrade_left_behind_is_ignored(site):
    native_wheel(site, "twice", version="1.0")
    native_wheel(site, "twice", "int more = 1;", version="2.0")
    assert only(site).version == "2.0"


def test_a_namespace_is_not_what_is_imported(site):
    native_package(site / "space", "inner")
    extension(site / "space" / "loose", "module")
    wheel(site, "space-inner", "1.0", site / "space")
    assert sorted(only(site).modules()) == ["space.inner", "space.loose.module"]


def test_a_requirement_counts_through_a_metapackages_extra(site):
    requires = [
        "Tool_Kit[blas]",
        "absent; extra == 'x'",
        "bad requirement",
        "base>=9; os_name=='x'",
    ]
    wheel(site, "user", "1.0", requires=requires)
    wheel(site, "tool-kit", "1.0", requires=["base==2; extra == 'blas'", "base==3; extra == 'fft'"])
    wheel(site, "base", "1.0")
    installed = {package.key: package for package in wheels.installed([str(site)])}
    needs = requirements.needs_of(installed["user"], installed)
    assert [(need.specification, need.is_violated) for need in needs] == [
        ("Tool_Kit", False),
        ("base==2", True),
    ]


def test_what_an_interrupted_upgrade_left_is_ignored(site):
    native_wheel(site, "fast", version="1.0")
    (site / "fast-1.0.dist-info").rename(site / "~ast-1.0.dist-info")
    native_wheel(site, "fast", "int more = 1;", version="2.0")
    assert only(site).version == "2.0"


def test_without_a_record_a_package_has_only_its_part_of_a_namespace(site):
    core = native_package(site / "space", "a")
    (site / "space/b").mkdir()
    for name in ("space.a", "space.b"):
        (site / f"{name}-1.0.egg-info").mkdir()
        (site / f"{name}-1.0.egg-info/top_level.txt").write_text("space")
    assert list(map(paths, wheels.installed([str(site)]))) == [[str(core)], []]


def test_the_public_face_is_imported_before_its_native_part(site):
    native_package(site, "_wrapimpl")
    faces = [touch(site / name) for name in ("wrap/__init__.py", "unrelated.py")]
    wheel(site, "some-wrapper", "1.0", site / "_wrapimpl", *faces)
    assert only(site).modules() == ["wrap", "_wrapimpl"]


def test_odd_metadata_hides_no_requirement(site):
    info = wheel(site, "odd", "1.0", requires=['x; "a" in extras', "base<2"])
    (info / "METADATA").write_bytes(b"Author: Ren\xe9\n" + (info / "METADATA").read_bytes())
    assert [need.specification for need in requirements.needs_of(only(site), {})] == ["base<2"]


def test_a_row_with_backslashes_has_the_same_owner_for_a_load_and_for_a_check(site):
    library = build(site / "fast" / "lib" / file_name("fast"))
    record = wheel(site, "fast", "1.0", library) / "RECORD"
    record.write_bytes(record.read_bytes().replace(b"fast/lib/", b"fast\\lib\\"))
    assert paths(only(site)) == [str(library)]
    assert safeload.probe(library).version == "1.0"


def test_a_folder_that_pip_was_about_to_delete_owns_nothing(site):
    library = build(site / "fast" / file_name("fast"))
    wheel(site, "fast", "1.0", library).rename(site / "~ast-1.0.dist-info")
    assert safeload.probe(library).version is None
    os.truncate(library, 100)
    assert "~ast" not in safeload.probe(library).attempts[0].message


def test_a_damaged_row_hides_no_other(site):
    library = build(site / "fast" / file_name("fast"))
    record = wheel(site, "fast", "1.0", library) / "RECORD"
    record.write_bytes(b'"open.so,\n\0.so,,\nshort.so\n' + record.read_bytes())
    assert str(library) in paths(only(site))
    assert safeload.probe(library).version == "1.0"


@pytest.mark.linux
def test_a_version_may_have_letters():
    libraries = ["libcrypto-bdaed0ea.so.1.1.1k", "libLLVM.so.22.0git", "libhip.so.7.1-4179531dcd"]
    others = ["libstdc++.so.6.0.30-gdb.py", "libssl.so.3.hmac", "libz.so.debug"]
    assert list(filter(is_native, libraries + others)) == libraries


def test_a_compiled_package_and_a_module_of_pep_793_are_extensions(site):
    suffix = EXTENSION_SUFFIXES[-1]
    build(site / f"fast/__init__{suffix}", "void PyInit_fast(void) {}")
    build(site / f"fast/new{suffix}", "void PyModExport_new(void) {}")
    build(site / f"fast/plain{suffix}")
    wheel(site, "fast", "1", site / "fast")
    (package,) = wheels.installed([str(site)])
    assert {file.module for file in package.files if file.is_extension} == {"fast", "fast.new"}
