"""Marked tests with each ordinary outcome, and two that crash."""

import faulthandler
import os
import warnings

import pytest

HOST = os.environ.setdefault("HOST", str(os.getpid()))


@pytest.fixture(scope="module")
def pid():
    return str(os.getpid())


def test_before(pid):
    assert pid == HOST


@pytest.mark.safeload
class TestMarked:
    @pytest.mark.parametrize("n", [1, "a b::c"])
    def test_fixtures(self, n, pid, tmp_path, record_property):
        record_property("key", n)
        assert HOST != pid == str(os.getpid())
        assert tmp_path.is_dir()

    # The texts are in two pieces, so that a listing of this source does not contain them.
    def test_fails(self):
        print("said" + " this")
        warnings.warn("care" + "ful", stacklevel=1)
        assert [1, 2] == [1, 3]

    def test_crashes(self):
        print("last" + " words")
        faulthandler._sigsegv()

    def test_skips(self):
        pytest.skip("not today")

    @pytest.mark.skip
    def test_marked_skip(self):
        pass

    @pytest.mark.xfail
    def test_xfails(self):
        assert 0

    @pytest.mark.xfail
    def test_xfails_by_crashing(self):
        os._exit(1)
