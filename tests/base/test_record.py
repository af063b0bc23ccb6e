"""Results behave as frozen dataclasses do."""

import pickle

import pytest

from safeload import Attempt, Candidate

pytestmark = pytest.mark.portable


class Ranked(Candidate):
    rank: int = 0


class Unchanged(Candidate):
    pass


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (("a", "b", 1, 2), {}),
        (("a", "b"), {"colour": "c"}),
        (("a",), {"colour": "c"}),
        (("a", "b"), {"path": "c"}),
        (("a",), {}),
    ],
)
def test_wrong_arguments_are_refused(values, named):
    with pytest.raises(TypeError, match=r"do not fit Ranked\(path, found_via, rank=...\)"):
        Ranked(*values, **named)


def test_a_subclass_keeps_the_fields_of_its_base():
    assert Ranked("a", "b", 3).to_dict() == {"path": "a", "found_via": "b", "rank": 3}
    assert Unchanged("a", "b").to_dict() == {"path": "a", "found_via": "b"}
    assert Unchanged("a", "b") != Unchanged("a", "c")


def test_a_default_equals_the_same_value_given():
    short, full = Attempt("a", "b", "ok"), Attempt("a", "b", status="ok", message="")
    assert short == full == pickle.loads(pickle.dumps(short))
    assert hash(short) == hash(full)
