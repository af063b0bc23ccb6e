"""Loads work inside the programs that services run in."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import msgpack
import pytest

import safeload
from support import SEGFAULT, build, command, need, on_load, python, script

linux = pytest.mark.linux


@pytest.fixture
def env(copies):
    copies.build(on_load(SEGFAULT))
    return {"SAFELOAD_PATH": os.pathsep.join(map(str, copies.search))}


@linux
@pytest.mark.parametrize("worker", ["sync", "gevent", "eventlet"])
def test_gunicorn_workers_load_after_a_preload(copies, env, tmp_path, worker):
    shutil.copy(script("wsgi_app"), tmp_path / "app.py")
    env |= {"HOME": str(tmp_path), "EARLY": str(copies.other("host", "early"))}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = [
            "--preload",
            f"--worker-class={worker}",
            "--workers",
            "2",
            "--bind",
            f"fd://{listener.fileno()}",
            "app:app",
        ]
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *arguments],
            cwd=tmp_path,
            env=os.environ | env,
            pass_fds=[listener.fileno()],
        )
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            assert {get(url, timeout=60).read() for _ in range(6)} == {bytes(copies.second)}
        finally:
            server.terminate()
            server.wait()


@pytest.mark.parametrize("method", ["spawn", pytest.param("fork", marks=linux)])
def test_a_daemonic_worker_can_load(copies, env, method):
    assert python(script("pool_worker"), method, env=env) == f"{copies.second} 1"


@linux
def test_each_dask_worker_reports_its_own_conflicts(copies, env):
    code = script("dask_conflicts")
    assert python(code, copies.other("elsewhere", "widget"), env=env) == "[[], ['duplicate']]"


@pytest.mark.quick
@linux
def test_a_load_works_after_setuid():
    """All that the child needs is copied to where that user can read it."""
    need(os.geteuid() == 0, "root")
    interpreter = "/usr/bin/python3"
    is_recent = (
        os.path.exists(interpreter)
        and command("-c", "match 1:\n case _: pass", program=[interpreter]).returncode == 0
    )
    need(is_recent, "a system Python of 3.10 or later")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copytree(safeload.__path__[0], folder / "safeload")
        shutil.copytree(msgpack.__path__[0], folder / "msgpack")
        part = build(
            folder / "path/libpart.so", "int part(void) { return 1; }", soname="libpart.so"
        )
        build(folder / "first/libwidget.so", on_load("abort();"))
        build(folder / "second/libwidget.so", "", part)
        code = """
            os.setuid(65534)
            del os.environ["LD_LIBRARY_PATH"]
            print([attempt.status for attempt in safeload.load("widget", search=["first", "second"]).attempts])
        """
        env = {
            "PYTHONPATH": folder,
            "LD_LIBRARY_PATH": part.parent,
            "HOME": "/none",
            "TMPDIR": "/none",
        }
        assert python(code, env=env, cwd=folder, program=[interpreter]) == "['crashed', 'ok']"
