"""What the host has already imported changes nothing when a child imports it again."""

import os
import socket
import sys

import pytest

import safeload
from support import forbid_call, has_landlock, native_package

pytestmark = [pytest.mark.safeload, pytest.mark.linux]

# Each harms the file "data" when it runs a second time.
HARMS = {
    "log": "log = open('data', 'w')",
    "descriptor": "os.open('data', os.O_WRONLY | os.O_CREAT | os.O_TRUNC)",
    "removal": "os.path.exists('data') and os.remove('data')",
    "program": "os.system('rm -f data')",
    "exit-handler": "import atexit; atexit.register(os.remove, 'data')",
    "finaliser": "class A:\n def __del__(self, remove=os.remove): remove('data')\na = A()",
    "database": "import sqlite3; sqlite3.connect('data').execute('create table if not exists t (a)')",
}


@pytest.fixture
def earlier(site, tmp_path):
    """Make a package and import it, as the program has done before it calls safeload."""
    os.chdir(tmp_path)

    def make(source, is_native=True):
        if is_native:
            native_package(site, "earlier")
        (site / "earlier").mkdir(exist_ok=True)
        with (site / "earlier/__init__.py").open("a") as file:
            file.write(f"import os\n{source}\n")
        return __import__("earlier")

    return make


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("harm", HARMS)
def test_an_earlier_package_harms_nothing(earlier, site, tmp_path, harm, is_native):
    earlier(HARMS[harm], is_native)
    (tmp_path / "data").write_text("precious")
    (site / "later.py").write_text("import earlier")
    assert safeload.import_module("later").earlier
    assert (tmp_path / "data").read_text() == "precious"


@pytest.mark.quick
def test_the_same_holds_without_landlock(earlier, site, tmp_path):
    forbid_call(tmp_path, "landlock_create_ruleset")
    test_an_earlier_package_harms_nothing(earlier, site, tmp_path, "log", True)


def test_the_module_of_a_check_harms_nothing(earlier, copies, tmp_path):
    module = earlier(f"{HARMS['log']}\ndef works(library): return library.answer() == 42", False)
    (tmp_path / "data").write_text("precious")
    assert safeload.load(copies.second, check=module.works).cdll.answer() == 42
    assert (tmp_path / "data").read_text() == "precious"


def test_an_earlier_package_connects_only_once(earlier, site, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        os.chdir(tmp_path)
        server.bind("server")
        earlier(
            "import socket; socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(b'x', 'server')"
        )
        (site / "later.py").touch()
        safeload.import_module("later")
        assert server.recv(9) == b"x"
        with pytest.raises(BlockingIOError):
            server.recv(9, socket.MSG_DONTWAIT)


@pytest.mark.quick
@pytest.mark.skipif(not has_landlock(), reason="this kernel has no Landlock")
def test_an_ordinary_package_still_works_in_the_child(earlier, site, tmp_path):
    """It logs, uses a temporary folder, starts a program and sets a handler."""
    os.environ["TMPDIR"] = str(scratch := tmp_path / "scratch")
    scratch.mkdir()
    earlier(
        "import logging, signal, subprocess, tempfile\n"
        "logging.FileHandler('data'), signal.signal(signal.SIGUSR1, print)\n"
        "with tempfile.TemporaryDirectory() as folder: open(folder + '/file', 'w').close()\n"
        "subprocess.run(['true'], stdout=subprocess.DEVNULL, check=True)"
    )
    (site / "later.py").write_text("import earlier, os; os.abort()")
    with pytest.raises(safeload.UnsafeImportError, match="SIGABRT"):
        safeload.import_module("later")
    assert list(scratch.iterdir()) == []


def test_a_death_in_an_earlier_module_proves_nothing(earlier, site):
    earlier("try: os.open('data', os.O_CREAT)\nexcept OSError: os.abort()", is_native=False)
    os.remove("data")
    (site / "later.py").write_text("import earlier")
    assert safeload.import_module("later").earlier is sys.modules["earlier"]


def test_an_earlier_module_may_import_the_one_that_is_being_imported(earlier, site):
    earlier(f"if os.getpid() != {os.getpid()}: import later", is_native=False)
    (site / "later.py").write_text("import earlier, os; os._exit(7)")
    with pytest.raises(safeload.UnsafeImportError, match="status 7"):
        safeload.import_module("later")
