"""`IsolatedExecutor` keeps its workers warm, and a death fails only one call."""

import asyncio
import concurrent.futures
import faulthandler
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request

import psutil
import pytest

import safeload
from safeload import ChildDiedError, IsolatedExecutor
from support import (
    SEGFAULT,
    WINDOWS,
    build,
    children,
    cli,
    file_name,
    is_gone,
    is_loaded,
    marks,
    native_wheel,
    on_load,
    package,
    python,
    start_host,
    wait_until,
)

linux = pytest.mark.linux
COUNTER = "static int n; int count(void) { return ++n; }"


def mark(path):
    with open(path, "a") as file:
        file.write("x")


@pytest.mark.quick
def test_a_worker_stays_warm_with_its_libraries(tmp_path):
    path = build(tmp_path / file_name("work"), COUNTER)
    with IsolatedExecutor(load=iter([path])) as pool:
        assert isinstance(pool, concurrent.futures.Executor)
        assert pool.submit(is_loaded, path).result()
        assert list(pool.map(lambda _: safeload.load(path).cdll.count(), "abc")) == [1, 2, 3]
        assert pool.submit(lambda fn, *, self: fn + self, 1, self=2).result() == 3
    assert (is_loaded(path), children()) == (False, [])


@pytest.mark.quick
@pytest.mark.parametrize(
    "fate",
    [faulthandler._sigsegv, lambda: os._exit(0), lambda: time.sleep(99)],
    ids=["crash", "exit", "hang"],
)
def test_a_death_fails_one_call_and_nothing_runs_twice(tmp_path, fate):
    def doomed():
        mark(tmp_path / "calls"), fate()

    options = {
        "initializer": mark,
        "initargs": [tmp_path / "starts"],
        "timeout": 10 if WINDOWS else 3,
    }
    with IsolatedExecutor(**options) as pool:
        before, death, after = [pool.submit(each) for each in (os.getpid, doomed, os.getpid)]
    assert isinstance(death.exception(), ChildDiedError)
    assert (
        before.result() != after.result(),
        marks(tmp_path / "calls"),
        marks(tmp_path / "starts"),
    ) == (True, 1, 2)


def test_the_error_has_the_users_frames_once(capsys):
    def inner():
        print("last words", file=sys.stderr), faulthandler._sigsegv()

    with IsolatedExecutor() as pool:
        text = str(pool.submit(lambda: inner()).exception())
    assert [line.split()[-1] for line in text.splitlines()[1:]] == ["inner", "<lambda>"]
    assert capsys.readouterr().err == "last words\n"


@pytest.mark.portable
def test_an_exception_or_a_bad_argument_costs_no_worker():
    with IsolatedExecutor() as pool:
        pid = pool.submit(os.getpid).result()
        assert isinstance(pool.submit(int, "x").exception(), ValueError)
        assert isinstance(pool.submit(id, threading.Lock()).exception(), TypeError)
        assert isinstance(pool.submit(sys.exit, 3).exception(), SystemExit)
        assert isinstance(
            pool.submit(safeload.run_isolated, os._exit, 1).exception(), ChildDiedError
        )
        assert pool.submit(os.getpid).result() == pid


def test_a_worker_that_dies_while_idle_costs_no_call(tmp_path):
    with IsolatedExecutor() as pool:
        for _ in range(3):  # the next call follows at once, so it races with the death
            psutil.Process(pool.submit(os.getpid).result()).kill()
            pool.submit(mark, tmp_path / "calls").result()
    assert marks(tmp_path / "calls") == 3


@pytest.mark.portable
def test_a_failed_start_fails_the_waiting_calls_and_a_later_call_tries_again(tmp_path):
    path = build(tmp_path / file_name("work"), on_load(SEGFAULT))
    with IsolatedExecutor(2, load=path) as pool:
        errors = [each.exception() for each in [pool.submit(int) for _ in range(20)]]
        assert {error.attempts[0].status for error in errors} == {"crashed"}
        build(path)
        assert pool.submit(int).result() == 0


def test_each_executor_has_variables_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("GONE", "1")
    paths = [build(tmp_path / folder / file_name("core")) for folder in "ab"]

    async def ask(path):
        with IsolatedExecutor(
            load="core", env={"SAFELOAD_PATH": path.parent, "GONE": None}
        ) as pool:
            work = lambda: (safeload.load("core").path, os.getenv("GONE"))  # noqa: E731
            return await asyncio.get_running_loop().run_in_executor(pool, work)

    async def both():
        return await asyncio.gather(*map(ask, paths))

    assert asyncio.run(both()) == [(str(path), None) for path in paths]


@pytest.mark.portable
def test_shutdown_finishes_or_cancels_the_waiting_calls():
    for cancels in (False, True):
        pool = IsolatedExecutor()
        futures = [pool.submit(time.sleep, 0.3), pool.submit(os._exit, 1), pool.submit(int)]
        pool.shutdown(wait=False, cancel_futures=cancels)
        with pytest.raises(RuntimeError):
            pool.submit(int)
        assert futures[2].cancelled() if cancels else futures[2].result() == 0
        wait_until(lambda futures=futures: all(each.done() for each in futures) and not children())


@pytest.mark.portable
@pytest.mark.parametrize(
    "keywords",
    [{"max_workers": 0}, {"timeout": -1}, {"env": {"A=": ""}}, {"initializer": 1}, {"load": [1]}],
)
def test_a_bad_argument_is_refused_at_once(keywords):
    with pytest.raises((TypeError, ValueError)):
        IsolatedExecutor(**keywords)


def test_a_busy_worker_ends_with_a_host_that_is_killed():
    code = """
import safeload, time
pool = safeload.IsolatedExecutor()
print(pool.submit(os.getpid).result()), pool.submit(time.sleep, 99)"""
    with start_host(code) as host:
        worker = psutil.Process(int(host.stdout.readline()))
        host.kill()
    wait_until(lambda: is_gone(worker))


@pytest.mark.portable
def test_a_host_that_exits_finishes_its_calls_first():
    assert python("safeload.IsolatedExecutor().submit(print, 'done')") == "done"


@linux
def test_a_fork_has_workers_of_its_own():
    code = """
        pool = safeload.IsolatedExecutor()
        first = pool.submit(os.getpid).result()
        if os.fork() == 0:
            is_own = pool.submit(os.getppid).result() == os.getpid()
            pool.shutdown(), os._exit(not is_own)
        print(os.wait()[1], pool.submit(os.getpid).result() == first)
    """
    assert python(code) == "0 True"


@linux
def test_explain_names_the_library_in_which_a_worker_crashes(site):
    core = native_wheel(site, "fast", f"void go(void) {{ {SEGFAULT} }}")
    code = f"import ctypes, safeload; safeload.IsolatedExecutor().submit(lambda: ctypes.CDLL({str(core)!r}).go())"
    done = cli("explain", sys.executable, "-c", code, cwd=site)
    assert (done.returncode, f"in go, {core.name} (wheel fast 1.0)" in done.stderr) == (0, True)


@linux
def test_it_serves_as_dasks_scheduler():
    code = """
        import dask
        with safeload.IsolatedExecutor(2) as pool:
            parts = [dask.delayed(pow)(number, 2) for number in range(10)]
            print(*dask.compute(dask.delayed(sum)(parts), dask.delayed(os.getppid)(), scheduler=pool), os.getpid())
    """
    total, parent, host = python(code).split()
    assert (total, parent) == ("285", host)


@linux
def test_it_keeps_a_worker_of_gunicorn_alive(tmp_path):
    (tmp_path / "app.py").write_text("""
import faulthandler, os, safeload
pool = safeload.IsolatedExecutor()
pool.submit(int).result()  # in the master, before the fork
def app(environ, start):
    error = pool.submit(faulthandler._sigsegv if "crash" in environ["PATH_INFO"] else int).exception()
    start("200 OK", [])
    return [f"{os.getpid()} {type(error).__name__}".encode()]
""")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        words = (
            sys.executable,
            "-m",
            "gunicorn",
            "--preload",
            f"--bind=fd://{listener.fileno()}",
            "app:app",
        )
        with subprocess.Popen(words, cwd=tmp_path, pass_fds=[listener.fileno()]) as server:
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
                crash, fine = [
                    opener.open(f"{url}/{path}").read().split() for path in ("crash", "fine")
                ]
            finally:
                server.terminate()
    assert (crash[0], crash[1], fine[1]) == (fine[0], b"ChildDiedError", b"NoneType")


@linux
@pytest.mark.large
def test_tensorflow_in_the_host_and_triton_in_a_worker():
    code = """
        import tensorflow
        with safeload.IsolatedExecutor() as pool:
            print(pool.submit(lambda: __import__("triton").__version__).result(), int(tensorflow.add(1, 2)))
    """
    assert python(code, env={"PYTHONPATH": package("tensorflow")}) == "3.7.1 3"


@pytest.mark.portable
def test_a_scripts_initializer_sets_the_globals_of_its_functions_and_its_classes_stay_its_own():
    code = """
        MODEL, STATE, RATE = None, {}, 1
        class Result:
            def rate(self): return RATE
        def start():
            global MODEL
            MODEL = STATE["model"] = "loaded"
        with safeload.IsolatedExecutor(initializer=start) as pool:
            print(*pool.submit(lambda: (MODEL, STATE["model"])).result(), MODEL)
            result = pool.submit(Result).result()
        RATE = 2
        print(type(result) is Result, result.rate())
    """
    assert python(code).split() == ["loaded", "loaded", "None", "True", "2"]


@pytest.mark.parametrize("ending", ["pool.shutdown()", "del pool", ""])
def test_a_workers_files_are_flushed_at_its_end(tmp_path, ending):
    code = f"""
        pool, path = safeload.IsolatedExecutor(), sys.argv[1]
        pool.submit(lambda: setattr(sys, "kept", open(path, "w")) or sys.kept.write("x")).result()
        pool.submit(lambda: setattr(sys, "stdout", object())).result()
        {ending}
    """
    python(code, tmp_path / "log")
    assert marks(tmp_path / "log") == 1


def test_ctrl_c_in_a_with_block_ends_the_workers():
    with pytest.raises(KeyboardInterrupt), IsolatedExecutor() as pool:
        pool.submit(int).result()
        running, waiting = pool.submit(time.sleep, 999), pool.submit(int)
        wait_until(running.running)
        raise KeyboardInterrupt
    assert (type(running.exception()), waiting.cancelled(), children()) == (
        ChildDiedError,
        True,
        [],
    )


def test_an_idle_workers_thread_may_print_much(tmp_path):
    def chatter():
        time.sleep(0.2), print("x" * 200_000), mark(tmp_path / "done")

    with IsolatedExecutor() as pool:
        pool.submit(lambda: threading.Thread(target=chatter).start()).result()
        wait_until((tmp_path / "done").exists)


@pytest.mark.linux
def test_a_worker_has_no_file_that_a_killed_host_would_leave(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with safeload.IsolatedExecutor() as pool:
        assert pool.submit(os.listdir, tmp_path).result() == []
