"""`import safeload` imports next to nothing, and the first call imports the rest."""

import shutil

import msgpack
import pytest

import safeload
from support import build, command, file_name, python

linux = pytest.mark.linux

# Prints, as each child is spawned, whether the engine has been imported.
NOTES_SPAWNS = """
import ctypes
def note(event, _):
    if event in ("os.posix_spawn", "subprocess.Popen"): print("safeload.engine.load" in sys.modules)
sys.addaudithook(note)
"""


@pytest.mark.portable
def test_the_import_brings_in_no_engine_and_no_library():
    code = (
        "import sys; before = set(sys.modules); import safeload; print(*set(sys.modules) - before)"
    )
    added = command("-c", code).stdout.split()
    assert "safeload.base.errors" in added
    assert [name for name in added if name.startswith("safeload.") and ".base" not in name] == []
    assert {"ctypes", "typing", "re", "contextlib", "threading"}.isdisjoint(added)


@pytest.mark.portable
def test_every_name_is_listed_and_can_be_imported():
    code = """
        print(set(safeload.__all__) <= set(dir(safeload)), hasattr(safeload, "nosuchthing"))
        from safeload import *
        print(load.__name__, Library.__name__, IsolatedExecutor.__name__)
    """
    assert python(code).split() == ["True", "False", "load", "Library", "IsolatedExecutor"]


def test_the_first_child_starts_before_the_engine_is_imported(copies):
    code = "print(safeload.load(sys.argv[1]).cdll.answer())"
    assert python(NOTES_SPAWNS + code, copies.second).split() == ["False", "42"]


@pytest.mark.parametrize("target", ["sys.argv[1]", "'widget'"])
def test_a_first_load_of_a_loaded_library_starts_no_child(copies, target):
    code = f"ctypes.CDLL(sys.argv[1]); print(safeload.load({target}).found_via)"
    assert python(NOTES_SPAWNS + code, copies.second) == "loaded"


@pytest.mark.portable
def test_a_first_load_that_finds_nothing_leaves_no_child():
    code = """
        import psutil
        before = psutil.Process().children()
        try: safeload.load("nosuchthing")
        except safeload.NotFoundError: print(psutil.Process().children() == before)
    """
    assert python(code) == "True"


@pytest.mark.portable
def test_many_threads_may_make_the_first_calls(tmp_path):
    libraries = [build(tmp_path / file_name(f"first{number}")) for number in range(4)]
    code = """
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-5)
        calls = [lambda path=path: safeload.load(path).cdll.answer() for path in sys.argv[1:]]
        calls += [lambda: safeload.loaded(), lambda: safeload.conflicts(), lambda: safeload.find("x")]
        with ThreadPoolExecutor(len(calls)) as pool:
            print(list(pool.map(lambda call: call(), calls))[:4])
    """
    assert python(code, *libraries) == "[42, 42, 42, 42]"


@linux
@pytest.mark.parametrize("module", ["safeload.system.elf", "safeload.engine.commit"])
def test_a_fork_during_the_first_load_can_load(copies, module):
    code = """
        import signal, threading, time
        is_importing = threading.Event()
        def pause(event, details):
            if event == "import" and details[0] == sys.argv[2] and not is_importing.is_set():
                is_importing.set()
                time.sleep(0.3)
        sys.addaudithook(pause)
        thread = threading.Thread(target=lambda: safeload.load(sys.argv[1]))
        thread.start()
        assert is_importing.wait(60)
        if not os.fork():
            signal.alarm(60)
            os._exit(safeload.load(sys.argv[1]).cdll.answer())
        thread.join()
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(code, copies.second, module) == "42"


@pytest.mark.portable
def test_a_program_that_can_no_longer_import_gets_no_verdict(copies):
    code = """
        sys.path.clear()
        try: safeload.load(sys.argv[1])
        except safeload.ProbeUnavailableError as error: print(error)
    """
    assert "can no longer import what it needs" in python(code, copies.second)


@pytest.mark.portable
def test_safeloads_folder_may_leave_the_path_after_the_import(copies, tmp_path):
    for module in (safeload, msgpack):
        copy = tmp_path / "vendored" / module.__name__
        shutil.copytree(module.__path__[0], copy, copy_function=shutil.copy)  # Wine 8 has no copy2
    code = """
import sys
sys.path.insert(0, sys.argv[1])
import safeload
del sys.path[0]
print(safeload.load(sys.argv[2]).cdll.answer())
"""
    done = command("-I", "-S", "-c", code, tmp_path / "vendored", copies.second)
    assert (done.stdout.strip(), done.stderr) == ("42", "")
