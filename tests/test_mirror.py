"""The child looks like the host: what fails only here is caught, and what works only here passes."""

import ctypes
import mmap
import os
import shutil

import pytest

import safeload
from support import (
    HANG,
    PART,
    SEGFAULT,
    USES_PART,
    build,
    c_string,
    failure,
    file_name,
    leave_mark,
    marks,
    on_load,
    preload,
    python,
    runpath,
    statuses,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux

NULL_SLOT = "int *slot(void) { return 0; }"
USES_SLOT = "static int x; int *slot(void) { return &x; }" + on_load("*slot() = 1;")


def takes_lock(copies, otherwise):
    file = c_string(copies.root / "lock")
    return on_load(
        f"if (flock(open({file}, O_CREAT | O_RDWR, 0600), LOCK_EX | LOCK_NB)) {{ {otherwise} }}"
    )


def test_state_left_by_a_host_library(copies):
    registry = copies.other(
        "host", "registry", f"static int n; void claim(void) {{ if (n++) {SEGFAULT} }}"
    )
    claims = "void claim(void);" + on_load("claim();")
    preload(copies.other("host", "other", claims, registry, flags=runpath(registry.parent)))
    copies.build(claims, registry)
    copies.falls_through("crashed")


@linux
@pytest.mark.parametrize("how", ["global", "promoted", "dependency-of-global"])
def test_global_symbol_shadows(copies, how):
    other = copies.other("host", "other", NULL_SLOT)
    preload(other, "global" if how == "global" else "local")
    if how == "promoted":
        ctypes.CDLL(str(other), os.RTLD_NOLOAD | os.RTLD_GLOBAL)
    elif how == "dependency-of-global":
        preload(copies.other("host", "top", "", other), "global")
    copies.build(USES_SLOT)
    copies.falls_through("crashed")


@linux
def test_scope_told_by_symbols_agrees_with_the_loaders_own(copies, monkeypatch):
    from safeload.already_loaded import linux_scope, residents

    def scopes():
        telling = [each for each in residents() if any(each.binary.plain_exports())]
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
    monkeypatch.setattr(linux_scope, "global_ranks", dict)  # as on a loader that has none
    assert scopes() == own


@linux
def test_first_global_definition_wins(copies):
    preload(copies.other("host", "zgood", "static int y; int *slot(void) { return &y; }"), "global")
    preload(copies.other("host", "abad", NULL_SLOT), "global")
    copies.build(USES_SLOT)
    copies.takes_first()


def test_local_symbol_does_not_shadow(copies):
    preload(copies.other("host", "other", NULL_SLOT))
    copies.build(USES_SLOT)
    copies.takes_first()


@linux
def test_needs_a_global_symbol(copies):
    preload(copies.other("host", "api", PART), "global")
    copies.build(USES_PART)
    copies.takes_first()


def test_needs_a_dependency_that_only_the_host_has(copies):
    part = copies.other("host", "part", PART)
    preload(part)
    copies.build(USES_PART, part)
    copies.takes_first()


def test_older_dependency_got_there_first(copies):
    preload(copies.other("host", "part", "int abi(void) { return 1; }"))
    part = copies.other("first", "part", "int abi(void) { return 2; }")
    copies.build("int abi(void);" + on_load(f"if (abi() != 2) {SEGFAULT}"), part)
    copies.falls_through("crashed")


@linux
def test_lazily_bound_host_library_is_replayed(copies):
    source = "int nowhere(void); int never(void) { return nowhere(); }" + PART
    part = copies.other("host", "part", source, flags=["-Wl,-z,lazy"])
    assert ctypes.CDLL(None).dlopen(bytes(part), os.RTLD_LAZY)
    copies.build(USES_PART, part)
    copies.takes_first()


@linux
def test_host_library_loaded_by_a_relative_path(copies, monkeypatch):
    part = copies.other("host", "part", PART)
    monkeypatch.chdir(part.parent)
    ctypes.CDLL(f"./{part.name}")
    monkeypatch.chdir("/")
    copies.build(USES_PART, part)
    copies.takes_first()


@linux
def test_a_file_that_is_only_mapped_is_not_replayed(copies, tmp_path):
    other = copies.other("host", "other", on_load(leave_mark(tmp_path / "runs")))
    copies.build()
    with other.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY):
        copies.takes_first()
        assert str(other) not in [module.path for module in safeload.loaded()]
    assert marks(tmp_path / "runs") == 0


@linux
@pytest.mark.parametrize("otherwise", ["abort();", HANG, "raise(SIGKILL);"])
def test_host_library_that_loads_once_is_left_out_visibly(copies, caplog, otherwise):
    count = copies.root / "runs"
    single = copies.other("host", "single", takes_lock(copies, leave_mark(count) + otherwise))
    preload(single)
    copies.build()
    assert safeload.probe(copies.first, timeout=1).ok
    assert str(single) in caplog.text
    deaths = marks(count)
    copies.takes_first(timeout=1)
    assert marks(count) == deaths > 0


@linux
@pytest.mark.parametrize("fate", ["loads-once", "deleted"])
def test_no_verdict_without_a_library_that_cannot_be_replayed(copies, fate):
    part = copies.other(
        "host", "part", PART + (takes_lock(copies, "abort();") * (fate != "deleted"))
    )
    preload(part)
    copies.build(USES_PART, part, flags=runpath(part.parent))
    if fate == "deleted":
        part.unlink()
    for call in (safeload.load, safeload.probe):
        with pytest.raises(safeload.ProbeUnavailableError, match=part.name):
            call(copies.first)
    copies.falls_through("conflict")


@linux
def test_no_verdict_without_a_global_symbol_that_cannot_be_replayed(copies):
    preload(api := copies.other("host", "api", PART), "global")
    api.unlink()
    with pytest.raises(safeload.ProbeUnavailableError, match="needs part"):
        safeload.load(copies.build(USES_PART))


@linux
def test_upgraded_host_library_warns_and_goes_on(copies, caplog):
    part = copies.other("host", "part", PART)
    preload(part)
    os.replace(shutil.copy(part, copies.root / "new"), part)
    copies.build(USES_PART, part)
    copies.takes_first()
    assert f"{part} has changed on disk" in caplog.text


@linux
def test_host_refuses_what_an_inexact_child_took(copies):
    part = copies.other("host", "part")
    preload(part)
    os.replace(build(copies.root / "new" / part.name, PART), part)
    copies.build(USES_PART, part)
    copies.falls_through("undefined-symbol")


@linux
def test_library_that_takes_a_lock_is_free_for_the_host(copies):
    copies.build(takes_lock(copies, "abort();"))
    with safeload.Loader(search=copies.search) as loader:
        assert loader.load("widget").path == str(copies.first)


@linux
def test_constructors_see_the_environment_that_native_code_set(copies):
    ctypes.CDLL(None).setenv(b"WIDGET_MODE", b"fatal", 1)
    copies.build(on_load('if (getenv("WIDGET_MODE")) abort();'))
    copies.falls_through("crashed")


@linux
@pytest.mark.parametrize(
    "change",
    [
        "os.environ['LD_LIBRARY_PATH'] = sys.argv[2]",
        "del os.environ['LD_LIBRARY_PATH']",
        "import setproctitle; setproctitle.setproctitle('x' * 9999)",
    ],
)
def test_library_path_is_that_of_the_start(copies, change):
    bad = copies.other("at start", "part", on_load("abort();"))
    good = copies.other("edited", "part")
    copies.build("", good)
    code = f"{change}\nprint(safeload.probe(sys.argv[1]).attempts[0].status)"
    assert python(code, copies.first, good.parent, env={"LD_LIBRARY_PATH": bad.parent}) == "crashed"


@linux
def test_library_path_set_later_is_not_believed(copies, monkeypatch):
    part = copies.other("edited", "part")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(part.parent))
    assert statuses(failure(copies.build("", part))) == ["missing-dependency"]


@linux
def test_preload_is_that_of_the_start(copies):
    wrapper = copies.other("host", "wrapper", "long random(void) { return -5; }")
    copies.build(on_load("if (random() == -5) abort();"))
    code = "del os.environ['LD_PRELOAD']; print(safeload.probe(sys.argv[1]).attempts[0].culprit)"
    assert python(code, copies.first, env={"LD_PRELOAD": wrapper}) == str(wrapper)


@linux
def test_origin_follows_the_spelling(copies, tmp_path):
    part = copies.other("first/private", "part", PART)
    real = build(
        tmp_path / "store" / file_name("widget"), USES_PART, part, flags=runpath("$ORIGIN/private")
    )
    copies.first.symlink_to(real)
    copies.takes_first()


@pytest.mark.windows
def test_dll_directories_are_mirrored(copies):
    part = copies.other("added", "part", PART)
    late = f'if (!LoadLibraryExA("{part.name}", 0, 0x1000 /* the default folders */)) {SEGFAULT}'
    copies.build(on_load(late))
    assert not safeload.probe(copies.first).ok
    with os.add_dll_directory(part.parent):
        copies.takes_first()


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
def test_global_scope_is_in_the_order_of_promotion(copies):
    early = copies.other("host", "early", "static int y; int *slot(void) { return &y; }")
    preload(early)
    preload(copies.other("host", "later", NULL_SLOT), "global")
    preload(early, "global")
    copies.build(USES_SLOT)
    copies.falls_through("crashed")


@linux
def test_a_slow_host_library_is_left_out_only_for_the_impatient(copies):
    preload(copies.other("host", "slow", NULL_SLOT + on_load("nap(2500);")), "global")
    assert safeload.probe(copies.second, timeout=1).ok
    copies.build(USES_SLOT)
    copies.falls_through("crashed")


@linux
def test_folder_that_the_hosts_loader_has_given_up_on(copies, tmp_path):
    bad = copies.other("old", "part", on_load("abort();"))
    copies.build("", copies.other("staged", "part"))
    code = "os.rename('staged', 'new'); print(safeload.load(sys.argv[1]).cdll.answer())"
    env = {"LD_LIBRARY_PATH": f"{tmp_path / 'new'}:{bad.parent}"}
    assert python(code, copies.first, env=env, cwd=tmp_path) == "42"


@linux
def test_dependency_installed_since_the_loader_last_looked(copies):
    preload(
        copies.other("host", "early", "", flags=["-lBrokenLocale", *runpath(copies.root / "new")])
    )
    copies.build(USES_PART, part := copies.other("new", "part", PART), flags=runpath(part.parent))
    copies.takes_first()


@linux
def test_host_library_that_lives_in_memory(copies, caplog):
    part, descriptor = (
        copies.other("host", "part", PART),
        ctypes.CDLL(None).memfd_create(b"part", 0),
    )
    os.write(descriptor, part.read_bytes())
    preload(f"/proc/self/fd/{descriptor}")
    copies.build(USES_PART, part)
    copies.takes_first()
    assert (caplog.text, safeload.conflicts()) == ("", [])
