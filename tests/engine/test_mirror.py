"""The child looks like the host.

What fails only in this process is caught, and what works only in this process passes.
"""

import ctypes
import mmap
import os

import pytest

import safeload
from support import (
    NULL_SLOT,
    PART,
    SEGFAULT,
    USES_PART,
    USES_SLOT,
    build,
    children,
    command,
    leave_mark,
    marks,
    on_load,
    preload,
    python,
    runpath,
    system_libraries,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@pytest.mark.quick
def test_state_left_by_a_host_library_is_mirrored(copies):
    registry = copies.other(
        "host", "registry", f"static int n; void claim(void) {{ if (n++) {SEGFAULT} }}"
    )
    claims = "void claim(void);" + on_load("claim();")
    preload(copies.other("host", "other", claims, registry, flags=runpath(registry.parent)))
    copies.build(claims, registry)
    copies.falls_through("crashed")


@linux
@pytest.mark.parametrize("how", ["global", "promoted", "dependency-of-global"])
def test_a_global_symbol_shadows_the_candidates_own(copies, how):
    other = copies.other("host", "other", NULL_SLOT)
    preload(other, "global" if how == "global" else "local")
    if how == "promoted":
        ctypes.CDLL(str(other), os.RTLD_NOLOAD | os.RTLD_GLOBAL)
    elif how == "dependency-of-global":
        preload(copies.other("host", "top", "", other), "global")
    copies.build(USES_SLOT)
    copies.falls_through("crashed")


@pytest.mark.quick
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
def test_a_candidate_may_need_a_global_symbol(copies):
    preload(copies.other("host", "api", PART), "global")
    copies.build(USES_PART)
    copies.takes_first()


def test_a_candidate_may_need_a_dependency_that_only_the_host_has(copies):
    part = copies.other("host", "part", PART)
    preload(part)
    copies.build(USES_PART, part)
    copies.takes_first()


@pytest.mark.quick
def test_an_older_dependency_that_got_there_first_is_mirrored(copies):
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
@pytest.mark.parametrize(("binding", "status"), [("RTLD_NOW", "ok"), ("RTLD_LAZY", "crashed")])
def test_a_host_library_binds_when_it_did_in_the_host(copies, binding, status):
    source = "static int y; int *slot(void) { return &y; } int *get(void) { return slot(); }"
    early = copies.other("host", "early", source, flags=["-Wl,-z,lazy"])
    assert ctypes.CDLL(None).dlopen(bytes(early), getattr(os, binding))
    preload(copies.other("host", "later", NULL_SLOT), "global")
    copies.build("int *get(void);" + on_load("*get() = 1;"), early)
    assert safeload.probe(copies.first).attempts[0].status == status


@pytest.mark.safeload(per="module")
@linux
@pytest.mark.parametrize("soname", ["", "libdep.so.1"])
@pytest.mark.parametrize(("opened_by", "status"), [("name", "crashed"), ("path", "ok")])
def test_a_host_library_serves_the_name_that_it_was_opened_by(copies, soname, opened_by, status):
    old = build(copies.root / "old/libdep.so", NULL_SLOT, soname=soname)
    new = build(copies.root / "first/libdep.so", "static int y; int *slot(void) { return &y; }")
    rpath = ["-Wl,--disable-new-dtags,-rpath,$ORIGIN"]
    copies.build("int *slot(void);" + on_load("*slot() = 1;"), new, flags=rpath)
    code = """
        import ctypes
        ctypes.CDLL(sys.argv[1])
        print(safeload.probe(sys.argv[2]).attempts[0].status)
    """
    name = old.name if opened_by == "name" else old
    assert python(code, name, copies.first, env={"LD_LIBRARY_PATH": old.parent}) == status


@linux
def test_a_name_that_a_dependent_gave_a_host_library_is_replayed(copies):
    part = build(copies.root / "first/libpart.so", PART, soname="")
    flags = [f"-L{part.parent}", "-lpart", *runpath("$ORIGIN")]
    preload(part), preload(copies.other("first", "user", USES_PART, flags=flags))
    copies.build(USES_PART, flags=flags)
    copies.takes_first()


@linux
def test_host_library_loaded_by_a_relative_path_is_replayed(copies, monkeypatch):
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
def test_global_scope_is_in_the_order_of_promotion(copies):
    early = copies.other("host", "early", "static int y; int *slot(void) { return &y; }")
    preload(early)
    preload(copies.other("host", "later", NULL_SLOT), "global")
    preload(early, "global")
    copies.build(USES_SLOT)
    copies.falls_through("crashed")


@linux
def test_host_library_that_lives_in_memory_is_replayed(copies, caplog):
    part, descriptor = (
        copies.other("host", "part", PART),
        ctypes.CDLL(None).memfd_create(b"part", 0),
    )
    os.write(descriptor, part.read_bytes())
    preload(f"/proc/self/fd/{descriptor}")
    copies.build(USES_PART, part)
    copies.takes_first()
    assert (caplog.text, safeload.conflicts()) == ("", [])


@linux
def test_a_warm_child_follows_the_hosts_limits_and_umask(copies):
    import resource

    source = "#include <sys/resource.h>\n" + on_load(
        'struct rlimit r; getrlimit(RLIMIT_FSIZE, &r); printf("%ld %o", r.rlim_cur, umask(0));'
    )
    with safeload.Loader() as loader:
        loader.load(copies.second)
        before = children()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, resource.RLIM_INFINITY))
        os.umask(0o037)
        output = loader.load(copies.build(source)).attempts[0].output
        assert (output, children()) == (f"{1 << 30} 37", before)


@linux
@pytest.mark.parametrize("is_replayed", [False, True])
def test_what_a_library_has_set_does_not_override_the_hosts_variables(copies, is_replayed):
    setter = copies.other(
        "host", "setter", on_load('setenv("MODE", "safe", 1); setenv("NEW", "", 1);')
    )
    copies.build(on_load('printf("%s %d", getenv("MODE"), !getenv("NEW"));'))
    os.environ["MODE"] = "fast"
    with safeload.Loader() as loader:
        (preload if is_replayed else loader.load)(setter)
        os.environ["MODE"] = "fast"
        os.unsetenv("NEW")
        assert loader.load(copies.first).attempts[0].output == "fast 1"


@linux
def test_a_member_of_a_set_sees_what_an_earlier_member_has_set(copies):
    setter = copies.other("host", "setter", on_load('setenv("READY", "1", 1);'))
    copies.build(on_load('printf("%s", getenv("READY"));'))
    assert safeload.load_all([setter, copies.first])[copies.first].attempts[0].output == "1"


@linux
@pytest.mark.large
@pytest.mark.safeload
@pytest.mark.timeout(1200)
def test_probe_accepts_what_ctypes_loads():
    plain = "import ctypes, os, sys; ctypes.CDLL(sys.argv[1]); os._exit(42)"
    files = system_libraries()
    differences = [
        (path, result.attempts)
        for path in files
        if (result := safeload.probe(path)).ok != (command("-c", plain, path).returncode == 42)
    ]
    assert (differences, len(files) > 10) == ([], True)
