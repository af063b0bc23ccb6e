"""Listing the libraries of this process, and of another."""

import os
import sys
from pathlib import Path

import pytest

import safeload
from support import file_name, mutations, preload, python, start_host

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@pytest.mark.quick
@linux
def test_scope_told_by_symbols_agrees_with_the_loaders_own(copies, monkeypatch):
    from safeload.already_loaded import libraries, linux_link_map

    def scopes():
        telling = [each for each in libraries() if any(each.binary.plain_exports())]
        return {os.path.basename(each.path): each.is_global for each in telling}

    shared = "".join(f"int same{n};" for n in range(300))
    for stem, scope in (("earlier", "global"), ("shadowed", "global"), ("private", "local")):
        preload(copies.other("host", stem, f"{shared} int {stem};"), scope)
    own = scopes()
    assert [own[file_name(stem)] for stem in ("earlier", "shadowed", "private")] == [
        True,
        True,
        False,
    ]
    monkeypatch.setattr(linux_link_map, "global_ranks", dict)  # as on a loader that has none
    assert scopes() == own


@linux
def test_host_may_load_and_unload_meanwhile(copies):
    churner = """#include <dlfcn.h>
        #include <pthread.h>
        static void *churn(void *path) { for (;;) dlclose(dlopen(path, RTLD_NOW)); }
        void start(char *path) { pthread_t t; pthread_create(&t, 0, churn, strdup(path)); }
    """
    plugin = copies.other("host", "plugin")
    preload(copies.other("host", "churner", churner, flags=["-pthread"])).start(bytes(plugin))
    for _ in range(200):
        assert any("churner" in module.path for module in safeload.loaded())
    copies.build()
    copies.takes_first()


@linux
def test_damaged_maps_give_a_result():
    from safeload.already_loaded import linux_maps

    maps = b"".join(Path("/proc/self/maps").read_bytes().splitlines(keepends=True)[:12])
    assert linux_maps.parse(maps)[0].locate() == (os.path.realpath(sys.executable), False)
    for mutant in mutations(maps, 1500):
        assert all(file.locate()[0].startswith("/") for file in linux_maps.parse(mutant))


@pytest.mark.quick
def test_a_process_that_is_gone_is_an_error():
    with start_host("") as host:
        pass
    with pytest.raises(safeload.SafeloadError, match=f"no running process with the id {host.pid}"):
        safeload.conflicts(host.pid)
    with pytest.raises(ValueError, match="pid"):
        safeload.loaded(-1)


@linux
def test_another_users_process_is_an_error():
    code = """
        safeload.loaded()  # while this user can still read Python's files
        if os.geteuid() == 0: os.setuid(65534)
        try: safeload.loaded(1)
        except safeload.SafeloadError as error: print(error)
    """
    assert python(code).startswith("permission to read process 1 is denied")
