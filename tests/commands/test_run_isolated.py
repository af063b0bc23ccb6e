"""`run_isolated` calls a function in a fresh process."""

import faulthandler
import os
import sys
import threading
import time

import pytest

import safeload
from support import WINDOWS, children, command, is_loaded, preload, stand_in


@pytest.mark.quick
def test_arguments_value_and_output_cross_over(capsys):
    def work(a, b):
        print("out"), print("err", file=sys.stderr)
        return os.getpid(), a + b

    pid, total = safeload.run_isolated(work, bytes(3 << 20), b"x")
    assert (pid != os.getpid(), len(total)) == (True, (3 << 20) + 1)
    assert capsys.readouterr() == ("out\n", "err\n")


@pytest.mark.safeload
def test_process_is_fresh_but_for_its_targets(copies):
    preload(copies.build())
    assert safeload.run_isolated(
        lambda: (is_loaded(copies.first), is_loaded(copies.second)), load=copies.second
    ) == (False, True)
    with pytest.raises(safeload.NotFoundError):
        safeload.run_isolated(int, load=["nosuchthing"])


@pytest.mark.quick
@pytest.mark.portable
def test_exception_keeps_its_type_and_traceback():
    def fails_in_here():
        raise KeyError("key")

    with pytest.raises(KeyError, match="key") as caught:
        safeload.run_isolated(fails_in_here)
    assert "in fails_in_here" in str(caught.value.__cause__)


@pytest.mark.quick
def test_a_crash_an_exit_or_a_hang_raises_child_died():
    def die(*arguments, **keywords):
        with pytest.raises(safeload.ChildDiedError) as caught:
            safeload.run_isolated(*arguments, **keywords)
        return caught.value

    crash = die(lambda: faulthandler._sigsegv())
    assert (crash.signal, "<lambda>" in crash.output) == (None if WINDOWS else 11, True)
    assert die(os._exit, 0).exit_code == 0
    assert "hung for 0.5 s" in str(die(time.sleep, 999, timeout=0.5))
    assert not children()


@pytest.mark.linux
@pytest.mark.parametrize("folder", [".", "absent"])
def test_a_crash_has_its_frames_and_needs_no_temporary_folder(tmp_path, monkeypatch, folder):
    monkeypatch.setenv("TMPDIR", str(tmp_path / folder))
    with pytest.raises(safeload.ChildDiedError, match="in <lambda>") as caught:
        safeload.run_isolated(lambda: faulthandler._sigsegv())
    assert ("calling.py" in str(caught.value), list(tmp_path.iterdir())) == (False, [])


@pytest.mark.portable
def test_what_cannot_be_pickled_gives_a_clear_error():
    class Picky(Exception):
        def __init__(self, a, b):
            super().__init__(a)

    def picky():
        raise Picky("words", 2)

    with pytest.raises(TypeError, match="cannot send id and its arguments"):
        safeload.run_isolated(id, threading.Lock())
    with pytest.raises(TypeError, match="result"):
        safeload.run_isolated(threading.Lock)
    with pytest.raises(safeload.SafeloadError, match="Picky: words"):
        safeload.run_isolated(picky)


def test_script_is_not_run_again(tmp_path):
    (tmp_path / "script.py").write_text(
        "import safeload\nprint('start')\nBASE = 40\ndef add(n): return BASE + n\n"
        "print(safeload.run_isolated(lambda: safeload.run_isolated(add, 2)))"
    )
    assert command(tmp_path / "script.py").stdout.split() == ["start", "42"]


@pytest.mark.linux
def test_a_catalog_library_is_recognised_there_under_its_full_name(tmp_path):
    path = stand_in(tmp_path, "cudart", "12.9.79", soname="libcudart.so.12")
    assert safeload.run_isolated(is_loaded, path, load=path)
