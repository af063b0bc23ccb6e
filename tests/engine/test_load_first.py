"""`load_first` takes the first back end that works."""

import pytest

import safeload
from support import is_loaded, on_load, statuses

pytestmark = pytest.mark.safeload


@pytest.mark.quick
def test_the_result_has_the_attempts_on_every_target(copies):
    copies.other("first", "gpu", on_load("_exit(1);"))
    spare = copies.other("first", "spare")
    targets = {"absent": None, "gpu": None, "widget": {"symbols": "answer"}, "spare": None}
    library = safeload.load_first(targets, search=copies.search)
    assert (library.name, statuses(library), is_loaded(spare)) == (
        "widget",
        ["exited", "ok"],
        False,
    )
    assert statuses(safeload.load("widget", symbols="answer")) == ["ok"]


@pytest.mark.portable
def test_the_error_has_them_too(copies):
    copies.other("first", "gpu", on_load("_exit(1);"))
    with pytest.raises(safeload.LoadError, match="cannot find absent") as caught:
        safeload.load_first(
            {"gpu": None, "absent": None, "widget": {"symbols": "none"}}, search=copies.search
        )
    assert (caught.type, statuses(caught.value)) == (safeload.LoadError, ["exited", "rejected"])


@pytest.mark.portable
def test_no_target_and_no_candidate_have_their_own_errors():
    with pytest.raises(ValueError, match="empty"):
        safeload.load_first([])
    with pytest.raises(safeload.NotFoundError):
        safeload.load_first(["absent", "missing"])
