"""`load_all` loads a set that was verified together, or nothing."""

import pytest

import safeload
from support import PART, SEGFAULT, USES_PART, build, children, is_loaded, on_load, statuses

pytestmark = pytest.mark.safeload


@pytest.mark.quick
@pytest.mark.portable
def test_load_all_is_keyed_as_given(copies):
    other = copies.other("second", "other", "int other;")
    targets = {"widget": {"check": lambda lib: lib.answer() == 42}, other: {"symbols": "other"}}
    loaded = safeload.load_all(targets, search=copies.search)
    assert {key: library.path for key, library in loaded.items()} == {
        "widget": str(copies.second),
        other: str(other),
    }
    assert safeload.load_all("widget")["widget"].reused
    assert safeload.load_all([]) == {}


@pytest.mark.quick
def test_load_all_loads_none_if_one_fails(copies):
    bad = copies.other("second", "other", on_load(SEGFAULT))
    for member, error in ((bad, safeload.LoadError), ("nosuchthing", safeload.NotFoundError)):
        with pytest.raises(error):
            safeload.load_all(["widget", member], search=copies.search)
        assert not is_loaded(copies.second)
    assert not children()


def test_a_member_may_also_be_a_dependency(copies):
    part = copies.other("second", "part", PART)
    build(copies.second, USES_PART, part)
    loaded = safeload.load_all(["widget", "part"], search=copies.search)
    assert (loaded["part"].path, loaded["part"].found_via, loaded["part"].reused) == (
        str(part),
        "search",
        False,
    )


@pytest.mark.portable
@pytest.mark.parametrize("old", ["", f"int part(void) {{ {SEGFAULT} }}"], ids=["lacks", "crashes"])
def test_load_all_takes_back_an_earlier_choice(copies, old):
    unfit = copies.other("first", "part", old)
    part = copies.other("second", "part", PART)
    build(copies.second, USES_PART, part)
    loaded = safeload.load_all(["part", "widget"], search=copies.search)
    assert (loaded["part"].path, statuses(loaded["part"])) == (str(part), ["rejected", "ok"])
    assert not is_loaded(unfit)
