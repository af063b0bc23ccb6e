"""Long-lived hosts: the warm child, asyncio, threads, forks and shortages."""

import asyncio
import errno
import gc
import os
import signal
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import safeload
from support import (
    HANG,
    SEGFAULT,
    WINDOWS,
    c_string,
    children,
    command,
    is_gone,
    is_loaded,
    leave_mark,
    marks,
    on_load,
    preload,
    python,
    start_host,
    statuses,
    wait_until,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@pytest.fixture
def runs(tmp_path):
    return tmp_path / "runs"


@pytest.fixture
def hanging(copies, runs):
    return copies.other("first", "hanging", on_load(leave_mark(runs) + HANG))


def test_a_call_leaves_nothing_behind(copies, hanging):
    def counts():
        gc.collect()
        process = psutil.Process()
        return (
            process.num_handles() if WINDOWS else process.num_fds(),
            threading.active_count(),
            children(),
        )

    copies.build(on_load(SEGFAULT))
    safeload.probe(copies.first)
    before = counts()
    assert statuses(copies.load()) == ["crashed", "ok"]
    assert statuses(safeload.probe(hanging, timeout=0.3)) == ["timeout"]
    assert counts() == before


def test_warm_child_replays_once_and_follows_the_host(copies, runs):
    preload(copies.other("host", "early", on_load(leave_mark(runs))))
    part = copies.other("host", "part", "int part(void) { return 1; }")
    with safeload.Loader(search=copies.search) as loader:
        loader.load("widget")
        (child,) = children()
        preload(part)
        loader.load(copies.other("first", "user", "int part(void);" + on_load("part();"), part))
        loader.load_all([copies.other("first", "a"), copies.other("first", "b")])
        asyncio.run(loader.aload(copies.other("first", "c")))
        assert (children(), marks(runs)) == ([child], 2)
    assert not children()


def test_warm_child_never_holds_what_the_host_lacks(copies):
    def extra():
        ours = {module.path for module in safeload.loaded()}
        return [
            m.path for child in children() for m in safeload.loaded(child.pid) if m.path not in ours
        ]

    with safeload.Loader() as loader:
        loader.load(copies.second)
        assert extra() == []
        assert loader.probe(copies.other("first", "probed")).ok
        assert extra() == []
        with pytest.raises(safeload.LoadError):
            loader.load(copies.other("first", "rejected"), symbols="absent")
        assert extra() == []
        stray = str(copies.other("first", "stray"))
        loader.load(copies.other("first", "checked"), check=lambda lib: preload(stray))
        assert extra() == []


@linux
def test_warm_child_follows_a_library_that_was_unloaded_and_rebuilt(copies):
    import _ctypes

    plugin = copies.other("host", "plugin", "int part(void) { return 1; }")
    user = copies.other("first", "user", "int part(void);" + on_load("part();"), plugin)
    with safeload.Loader() as loader:
        handle = preload(plugin)._handle
        loader.load(copies.second)
        _ctypes.dlclose(handle)
        preload(copies.other("new", "plugin", f"int part(void) {{ {SEGFAULT} }}").replace(plugin))
        assert statuses(loader.probe(user)) == ["crashed"]


@pytest.mark.parametrize("how", ["kill", pytest.param("suspend", marks=linux)])
def test_idle_child_that_is_killed_blames_no_library(copies, caplog, how):
    with safeload.Loader(timeout=2) as loader:
        loader.load(copies.second)
        getattr(children()[0], how)()
        assert statuses(loader.load(copies.other("first", "other"))) == ["ok"]
    assert caplog.text == ""


def test_idle_child_ends(copies):
    loader = safeload.Loader(idle=0.2)
    loader.load(copies.second)
    wait_until(lambda: not children())
    assert statuses(loader.load(copies.other("first", "other"))) == ["ok"]
    loader.close()


def test_child_outlives_the_thread_that_started_it(copies):
    with safeload.Loader() as loader:
        with ThreadPoolExecutor() as pool:
            pool.submit(loader.load, copies.second).result()
        before = children()
        loader.load(copies.other("first", "other"))
        assert children() == before != []


@pytest.mark.parametrize("forks", [False, pytest.param(True, marks=linux)])
def test_hanging_child_dies_with_a_killed_host(hanging, runs, forks):
    code = f"""
        import safeload, threading, time
        threading.Thread(target=safeload.Loader(timeout=999).load, args=sys.argv[1:2]).start()
        while not os.path.exists(sys.argv[2]): time.sleep(0.01)
        if {forks} and not os.fork():
            sys.stdin.read()
            os._exit(0)
    """
    with start_host(code, hanging, runs) as host:
        host.stdout.readline()
        (child,) = [
            each
            for each in psutil.Process(host.pid).children()
            if any("hanging" in module.path for module in safeload.loaded(each.pid))
        ]
        host.kill()
        wait_until(lambda: is_gone(child))


def test_aload_leaves_the_loop_running_and_can_be_cancelled(copies, hanging, runs):
    async def main():
        assert (await safeload.aload(copies.second)).cdll.answer() == 42
        with pytest.raises(safeload.NotFoundError):
            await safeload.aload("nosuchthing")
        task = asyncio.create_task(safeload.aload(hanging, timeout=999))
        while not marks(runs):
            await asyncio.sleep(0.01)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not children()

    asyncio.run(main())
    assert not is_loaded(hanging)


def test_ctrl_c_kills_the_child(hanging, runs):
    def interrupt():
        wait_until(lambda: marks(runs))
        signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        safeload.load(hanging, timeout=999)
    assert not children()


def test_concurrent_loads_share_one_probe(copies, runs):
    copies.build(on_load(leave_mark(runs) + "nap(300);"))
    with ThreadPoolExecutor(8) as pool:
        handles = set(pool.map(lambda _: copies.load().handle, range(8)))
    assert (len(handles), marks(runs)) == (1, 2)  # once in a child, and once here


@linux
def test_concurrent_global_loads_all_get_a_verdict(copies):
    files = [copies.other("first", f"global{n}", f"int only{n};") for n in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert [
            lib.path for lib in pool.map(lambda f: safeload.load(f, scope="global"), files)
        ] == list(map(str, files))


def test_a_hanging_probe_holds_up_no_other_library(copies, hanging, runs):
    async def main():
        task = asyncio.create_task(safeload.aload(hanging, timeout=999))
        await asyncio.to_thread(wait_until, lambda: marks(runs))
        assert [copies.load().reused for _ in range(2)] == [False, True]
        assert not task.done()

    asyncio.run(main())


@linux
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fork_in_the_middle_of_a_probe(copies, runs, tmp_path):
    copies.build(
        on_load(leave_mark(runs) + f"while (access({c_string(tmp_path / 'go')}, 0)) nap(5);")
    )
    with safeload.Loader(search=copies.search) as loader, ThreadPoolExecutor() as pool:
        loader.load(copies.other("first", "other"))
        future = pool.submit(copies.load)
        wait_until(lambda: marks(runs))
        if not (pid := os.fork()):
            path = loader.load("widget").path
            loader.close()
            os._exit(path != str(copies.first))
        wait_until(lambda: marks(runs) == 2)  # it probes for itself
        (tmp_path / "go").touch()
        assert os.waitpid(pid, 0)[1] == 0
        assert statuses(future.result()) == ["ok"]
        assert len(children()) == 1  # our warm child is still ours


@linux
@pytest.mark.parametrize(
    "setting",
    [
        "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "import signal; signal.signal(signal.SIGPIPE, signal.SIG_DFL)",
        "os.close(0); os.close(1); os.close(2)",
        "import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (2048, r.getrlimit(r.RLIMIT_NOFILE)[1]))\n"
        "for _ in range(1500): os.dup(0)",
        "os.environ.update(HOME='/nonexistent', TMPDIR='/proc')",
        "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')",
        "open('struct.py', 'w').write('raise SystemExit')",
        "sys.executable = '/bin/false'",
        "sys.executable = ''; sys.frozen = True",
    ],
)
def test_hosts_set_up_as_services_are(copies, tmp_path, setting):
    copies.build(on_load("abort();"))
    code = f"out = os.dup(1)\n{setting}\n"
    code += "lib = safeload.load('widget', search=sys.argv[1:], check=lambda lib: True)\n"
    code += "os.write(out, os.fsencode(lib.path))"
    assert python(code, *copies.search, cwd=tmp_path) == str(copies.second)


@linux
def test_a_crash_writes_no_core_file(copies, tmp_path, monkeypatch):
    import resource

    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    resource.setrlimit(resource.RLIMIT_CORE, (hard, hard))
    monkeypatch.chdir(tmp_path)
    copies.build(on_load(SEGFAULT))
    copies.falls_through("crashed")
    assert not list(tmp_path.glob("*core*"))
    assert safeload.probe(
        copies.second, check=lambda _: resource.getrlimit(resource.RLIMIT_CORE)[0] <= 1
    ).ok


@linux
def test_out_of_descriptors_is_no_verdict(copies):
    import resource

    limits, outcomes = resource.getrlimit(resource.RLIMIT_NOFILE), []
    for spare in range(24):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (psutil.Process().num_fds() - 1 + spare, limits[1])
        )
        try:
            outcomes.append(safeload.probe("widget", search=copies.search).ok)
        except safeload.ProbeUnavailableError:
            outcomes.append(None)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (outcomes[0], outcomes[-1], False in outcomes, children()) == (None, True, False, [])


@linux
def test_out_of_memory_is_no_verdict(copies):
    import resource

    copies.build("char room[1500 << 20];")
    resource.setrlimit(resource.RLIMIT_AS, (1 << 30, resource.RLIM_INFINITY))
    with pytest.raises(safeload.ProbeUnavailableError, match=copies.first.name):
        copies.load()


@linux
def test_out_of_processes_is_no_verdict():
    code = """
        import resource
        if os.geteuid() == 0:  # to whom no limit applies
            os.setuid(65534)
        resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
        try: safeload.probe("libBrokenLocale.so.1")
        except safeload.ProbeUnavailableError as error: print(error)
    """
    said = python(code, env={"SAFELOAD_PYTHON": "/bin/sh"})  # which any user may run
    assert said.startswith(f"cannot start a child with /bin/sh: {os.strerror(errno.EAGAIN)}")


@linux
@pytest.mark.parametrize(
    "script",
    [
        "exit 0",
        "echo junk >&4; sleep 99",
        "exec {python} -c 'import safeload; safeload.probe(\"{target}\")'",
    ],
    ids=["exits", "babbles", "is-the-host-again"],
)
def test_interpreter_that_is_none(copies, tmp_path, monkeypatch, script):
    program = tmp_path / "program"
    body = script.format(python=sys.executable, target=copies.second)
    program.write_text(f"#!/bin/sh\necho >> {tmp_path}/starts\n{body}")
    program.chmod(0o755)
    monkeypatch.setenv("SAFELOAD_PYTHON", str(program))
    with pytest.raises(safeload.ProbeUnavailableError, match="SAFELOAD_PYTHON"):
        copies.load()
    assert (marks(tmp_path / "starts"), is_loaded(copies.second)) == (1, False)


def test_import_is_lean_and_so_is_a_healthy_load(copies):
    code = """
        safeload.load(sys.argv[1])
        heavy = "asyncio argparse psutil packaging cloudpickle logging dataclasses typing re"
        print(set(heavy.split()) & set(sys.modules) - before)
    """
    code = "import sys; before = set(sys.modules); import safeload\n" + textwrap.dedent(code)
    done = command("-c", code, copies.second)
    allowed = ["set()", "{'re'}"] if WINDOWS else ["set()"]  # where subprocess imports it
    assert done.stdout.strip() in allowed


@linux
def test_another_system_fails_on_use_and_not_on_import():
    code = """
        for name in [name for name in sys.modules if name.startswith("safeload")]: del sys.modules[name]
        sys.platform = "darwin"
        import safeload
        try: safeload.load("z")
        except safeload.SafeloadError as error: print(error)
    """
    assert python(code).startswith("darwin is not supported")


def test_late_cancellation_leaves_no_child(copies):
    async def main(loader):
        task = asyncio.create_task(loader.aload(copies.second))
        await asyncio.sleep(0)
        wait_until(lambda: threading.active_count() == threads)  # while the loop is blocked
        task.cancel()
        await asyncio.wait([task])

    threads = threading.active_count()
    with safeload.Loader() as loader:
        asyncio.run(main(loader))
    assert not children()
