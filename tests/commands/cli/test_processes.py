"""`loaded` and `conflicts`: whose each library is, and a server's workers."""

import pytest

import safeload
from support import PART, USES_PART, as_json, build, cli, file_name, native_wheel, start_host

WITH_A_WORKER = """
import subprocess
code = "import ctypes, sys; list(map(ctypes.CDLL, sys.argv[1:])); print(flush=True); input()"
worker = subprocess.Popen([sys.executable, "-c", code, *sys.argv[1:]], stdin=-1, stdout=-1)
worker.stdout.readline()
"""


@pytest.mark.safeload
def test_a_library_has_its_package_and_its_dependents(site):
    part = build(site / "engine" / file_name("part"), PART)
    core = native_wheel(site, "engine", USES_PART, part, version="2.5")
    __import__("engine")
    (module,) = [each for each in safeload.loaded() if each.path == str(part)]
    assert (module.package, module.version, module.needed_by) == ("engine", "2.5", (str(core),))


@pytest.mark.linux
def test_a_masters_workers_are_mentioned_or_else_examined(tmp_path):
    copies = [build(tmp_path / folder / file_name("part")) for folder in "ab"]
    with start_host(WITH_A_WORKER, *copies) as master:
        master.stdout.readline()
        for words in (["loaded", "libPART"], ["conflicts"]):
            alone = cli(*words, "--pid", master.pid)
            assert (str(copies[0]) in alone.stdout, "add --children" in alone.stdout) == (
                False,
                True,
            )
            assert alone.returncode == (words[0] == "loaded")
            assert str(copies[0]) in cli(*words, "--pid", master.pid, "--children").stdout
        listed = as_json("loaded", "libpart", "--pid", master.pid, "--children")
    assert {each["path"] for each in listed} == set(map(str, copies))
    assert master.pid not in [each["pid"] for each in listed]
