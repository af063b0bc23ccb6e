"""What a failed load raises."""

import pickle

import safeload
from support import failure, on_load, touch


def test_the_error_is_the_numbered_trail(copies):
    copies.build(on_load('fputs("no \\033[2Jluck\\n", stderr); fflush(stderr); _exit(3);'))
    copies.second.write_text("text")
    assert str(failure("widget", search=copies.search)).splitlines() == [
        "cannot load widget: 2 candidates, none usable",
        f"  1. {copies.first} (search)",
        "     exited: the child exited with status 3 while loading it",
        "     | no \\x1b[2Jluck",
        "     Fix: use another version or build of it",
        f"  2. {copies.second} (search)",
        "     bad-file: is a text file, not a library that this system loads",
        "     Fix: replace the file with a sound copy",
    ]


def test_an_absent_target_lists_the_places_and_a_near_name(copies):
    assert safeload.find("widgit", search=copies.search) == []
    assert safeload.probe("widgit") == safeload.ProbeResult(False, None, None, ())
    error = failure("widgit", search=copies.search)
    assert isinstance(error, safeload.NotFoundError)
    assert f"2. {copies.search[1]} (search)" in str(error)
    assert "Did you mean 'widget'?" in str(error)
    assert isinstance(failure(copies.first), safeload.NotFoundError)


def test_errors_survive_pickling(copies):
    touch(copies.first)
    errors = [
        failure(copies.first),
        failure("nosuchthing"),
        safeload.ProbeUnavailableError("no"),
        safeload.UnsafeImportError("no", failure(copies.first).attempts, "name"),
        safeload.ChildDiedError("no", 11, None, "said"),
    ]
    for error in errors:
        copy = pickle.loads(pickle.dumps(error))
        assert isinstance(copy, safeload.SafeloadError)
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
