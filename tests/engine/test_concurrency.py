"""Loads under asyncio, threads and forks."""

import asyncio
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import safeload
from support import (
    c_string,
    children,
    is_loaded,
    leave_mark,
    marks,
    on_load,
    preload,
    spawns,
    statuses,
    wait_until,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@pytest.mark.quick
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


def test_late_cancellation_leaves_no_child(copies):
    async def main(loader):
        task = asyncio.create_task(loader.aload(copies.second))
        await asyncio.sleep(0)
        wait_until(lambda: not is_loading())  # while the loop is blocked
        task.cancel()
        await asyncio.wait([task])

    def is_loading():
        return any(thread.name == "safeload" for thread in threading.enumerate())

    with safeload.Loader() as loader:
        asyncio.run(main(loader))
    assert not children()


@pytest.mark.quick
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


@pytest.mark.portable
def test_a_hanging_probe_holds_up_no_other_library(copies, hanging, runs):
    async def main():
        task = asyncio.create_task(safeload.aload(hanging, timeout=999))
        await asyncio.to_thread(wait_until, lambda: marks(runs))
        assert [copies.load().reused for _ in range(2)] == [False, True]
        assert not task.done()

    asyncio.run(main())


@linux
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_in_the_middle_of_a_probe_probes_for_itself(copies, runs, tmp_path):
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


@pytest.mark.portable
@pytest.mark.parametrize("how", ["threads", "asyncio"])
def test_of_two_concurrent_loads_that_clash_one_fails(copies, how):
    registry = copies.other(
        "first", "registry", "static int n; void claim(void) { if (n++) abort(); }"
    )
    preload(registry)
    source = "void claim(void);" + on_load("nap(200); claim();")
    files = [copies.other("first", name, source, registry) for name in "ab"]

    async def both():
        load = safeload.aload if how == "asyncio" else partial(asyncio.to_thread, safeload.load)
        return await asyncio.gather(*map(load, files), return_exceptions=True)

    winner, error = sorted(asyncio.run(both()), key=lambda each: isinstance(each, Exception))
    assert error.attempts[0].culprit == winner.path


@linux
def test_concurrent_loads_start_at_most_about_two_children_each(copies, monkeypatch):
    started = spawns(monkeypatch)
    files = [copies.other("first", f"global{n}", f"int only{n};") for n in range(16)]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(partial(safeload.load, scope="global"), files))
    assert 16 <= len(started) < 3 * 16


@pytest.mark.portable
def test_quick_loads_do_not_starve_a_slow_one(copies, runs):
    copies.build(on_load(leave_mark(runs) + "nap(700);"))
    others = [copies.other("first", f"quick{n}") for n in range(12)]
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(copies.load)
        while others and not slow.done():
            safeload.load(others.pop())
            time.sleep(0.2)
        assert statuses(slow.result()) == ["ok"]
    assert marks(runs) <= 4  # two children and the host, and one more on a busy machine


@pytest.mark.portable
def test_aload_outside_asyncio_loads_nothing(copies):
    with pytest.raises(RuntimeError, match="needs a running asyncio loop"):
        safeload.aload(copies.second).send(None)
    assert (is_loaded(copies.second), children()) == (False, [])
