"""What only Windows has: long paths, launchers and jobs."""

import os
import shutil
import subprocess
import sys
import venv

import psutil
import pytest

import safeload
from support import SEGFAULT, is_gone, on_load, python, script, start_host, wait_until

pytestmark = [pytest.mark.windows, pytest.mark.safeload]


def test_a_long_path_loads(copies, tmp_path):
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


def test_a_venvs_launcher_works_as_host_and_as_child(copies, tmp_path):
    venv.create(tmp_path / "env", system_site_packages=True)
    launcher = tmp_path / "env/Scripts/python.exe"
    copies.build(on_load(SEGFAULT))
    code = "print(safeload.load('widget', search=sys.argv[1:]).path, safeload.run_isolated(lambda: sys.prefix))"
    expected = f"{copies.second} {tmp_path / 'env'}"
    assert python(code, *copies.search, program=[launcher]) == expected
    assert python(code, *copies.search, env={"SAFELOAD_PYTHON": launcher}) == expected


def test_the_job_ends_the_childs_children(tmp_path):
    def start_sleeper():

        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(999)"]).pid

    pid = safeload.run_isolated(start_sleeper)
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


def test_modules_are_listed_while_others_come_and_go(copies):
    churn = script("churn_modules")
    with start_host(churn, copies.second, copies.other("host", "plugin")) as host:
        host.stdout.readline()
        for _ in range(50):
            assert str(copies.second) in [module.path for module in safeload.loaded(host.pid)]
        host.kill()
