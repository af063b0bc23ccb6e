"""`Loader` keeps a child warm between loads."""

import _ctypes
import asyncio
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import safeload
from support import (
    SEGFAULT,
    children,
    is_gone,
    on_load,
    preload,
    script,
    spawns,
    start_host,
    statuses,
    wait_until,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@pytest.mark.quick
def test_warm_child_replays_once_and_follows_the_host(copies, monkeypatch):
    started = spawns(monkeypatch)
    part = copies.other("host", "part", "int part(void) { return 1; }")
    with safeload.Loader(search=copies.search) as loader:
        loader.load("widget")
        (child,) = children()
        preload(part)
        loader.load(copies.other("first", "user", "int part(void);" + on_load("part();"), part))
        loader.load_all([copies.other("first", "a"), copies.other("first", "b")])
        asyncio.run(loader.aload(copies.other("first", "c")))
        assert (children(), len(started)) == ([child], 1)
    assert not children()


@pytest.mark.portable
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


@pytest.mark.quick
@pytest.mark.portable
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
    with start_host(script("probe_that_hangs"), hanging, runs, "fork" if forks else "") as host:
        host.stdout.readline()
        (child,) = [
            each
            for each in psutil.Process(host.pid).children()
            if any("hanging" in module.path for module in safeload.loaded(each.pid))
        ]
        host.kill()
        wait_until(lambda: is_gone(child))


@pytest.mark.portable
def test_a_wrong_keyword_names_the_loader():
    with pytest.raises(TypeError, match="Loader got an unexpected keyword argument 'verison'"):
        safeload.Loader().load("z", verison="1")
