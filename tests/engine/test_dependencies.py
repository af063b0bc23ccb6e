"""A library gets the right dependencies, even those that the loader would miss."""

import pytest

import safeload
from support import PART, SEGFAULT, USES_PART, build, failure, is_loaded, on_load, python, runpath

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@pytest.mark.quick
def test_dependencies_that_the_loader_would_miss_are_preloaded(copies):
    deep = copies.other("second", "deep", "int deep(void) { return 1; }")
    part = copies.other("first", "part", "int deep(void); int part(void) { return deep(); }", deep)
    copies.build(USES_PART, part)
    copies.takes_first()
    assert is_loaded(deep)


@linux
def test_sibling_beats_the_library_path(copies):
    old = copies.other("old", "part")
    copies.build(USES_PART, copies.other("first", "part", PART), flags=runpath("$ORIGIN"))
    code = "print(safeload.load(sys.argv[1]).cdll.answer())"
    assert python(code, copies.first, env={"LD_LIBRARY_PATH": old.parent}) == "42"


@linux
def test_a_dependency_may_need_its_dependent(copies):
    part = copies.other("first", "part", "int hook(void); int part(void) { return hook(); }")
    copies.build(USES_PART + "int hook(void) { return 1; }", part, flags=runpath("$ORIGIN"))
    copies.takes_first()


@pytest.mark.quick
@linux
def test_cyclic_dependencies_load(copies):
    part = copies.other("first", "part", PART, copies.build(), flags=runpath("$ORIGIN"))
    copies.build(USES_PART, part, flags=runpath("$ORIGIN"))
    copies.takes_first()


@linux
def test_absurdly_deep_dependencies_are_refused(tmp_path):
    link = build(tmp_path / "libd00.so", "", build(tmp_path / "libd01.so")).read_bytes()
    for n in range(80):
        image = link.replace(b"libd01", b"libX%02d" % (n + 1)).replace(b"libd00", b"libX%02d" % n)
        (tmp_path / f"libX{n:02}.so").write_bytes(image)
    assert "limit of 64 levels" in str(failure(tmp_path / "libX00.so"))


def test_a_crashing_dependency_does_not_hide_a_sound_copy(copies, caplog):
    bad = copies.other("bad", "part", PART + on_load(SEGFAULT))
    good = copies.other("good", "part", PART)
    safeload.load(copies.build(USES_PART, good), search=[bad.parent, good.parent])
    assert (is_loaded(bad), is_loaded(good), str(bad) in caplog.text) == (False, True, True)


@linux
def test_a_dependency_may_need_its_sibling_without_saying_so(copies):
    underlinked = copies.other("deps", "underlinked", USES_PART)
    copies.build(
        "", underlinked, copies.other("deps", "part", PART), flags=runpath(underlinked.parent)
    )
    copies.takes_first()
