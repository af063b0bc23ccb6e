"""What only Windows has: long paths, launchers, jobs and an unlocked module list."""

import os
import shutil
import sys
import venv

import psutil
import pytest

import safeload
from support import (
    SEGFAULT,
    is_gone,
    on_load,
    python,
    start_host,
    wait_until,
)

pytestmark = [pytest.mark.windows, pytest.mark.safeload]


def test_long_path(copies, tmp_path):
    path = tmp_path.joinpath(*["\u00fc" + "x" * 60] * 5, copies.second.name)
    os.makedirs(f"\\\\?\\{path.parent}")
    shutil.copy(copies.second, f"\\\\?\\{path}")
    assert safeload.load(path).cdll.answer() == 42
    assert str(path) in [module.path for module in safeload.loaded()]


def test_path_is_never_edited(copies):
    part = copies.other("second", "part", "int part(void) { return 1; }")
    copies.build("int part(void);" + on_load("part();"), part)
    before = os.environ["PATH"]
    copies.takes_first()
    assert os.environ["PATH"] == before


def test_host_in_a_venv_and_a_launcher_as_the_child(copies, tmp_path):
    venv.create(tmp_path / "env", system_site_packages=True)
    launcher = tmp_path / "env/Scripts/python.exe"
    copies.build(on_load(SEGFAULT))
    code = "print(safeload.load('widget', search=sys.argv[1:]).path, safeload.run_isolated(lambda: sys.prefix))"
    expected = f"{copies.second} {tmp_path / 'env'}"
    assert python(code, *copies.search, program=[launcher]) == expected
    assert python(code, *copies.search, env={"SAFELOAD_PYTHON": launcher}) == expected


def test_job_takes_the_childs_children(tmp_path):
    def start_sleeper():
        import subprocess

        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"]).pid

    pid = safeload.run_isolated(start_sleeper)
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


def test_modules_that_come_and_go(copies):
    churn = """
        import _ctypes, threading
        ctypes.CDLL(sys.argv[1])
        def churn():
            while True: _ctypes.FreeLibrary(ctypes.CDLL(sys.argv[2])._handle)
        threading.Thread(target=churn, daemon=True).start()
    """
    with start_host(churn, copies.second, copies.other("host", "plugin")) as host:
        host.stdout.readline()
        for _ in range(50):
            assert str(copies.second) in [module.path for module in safeload.loaded(host.pid)]
        host.kill()
