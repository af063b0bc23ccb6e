"""SAFELOAD_CACHE: a pass is remembered only while everything that it rested on is unchanged."""

import os
import platform
import re
import shutil
import subprocess
import sys

import pytest

from safeload.engine.cache import folder as cache_folder
from support import (
    HANG,
    NULL_SLOT,
    PART,
    ROOT,
    USES_PART,
    USES_SLOT,
    WINDOWS,
    c_string,
    cli,
    command,
    extension,
    leave_mark,
    marks,
    on_exit,
    on_load,
    package,
    runpath,
    start_host,
    wait_until,
)

linux = pytest.mark.linux
ABORTS = on_load("abort();")
# Root gives up its right to write anywhere.
AS_A_USER = "import struct; ctypes.CDLL(None).capset(struct.pack('II', 0x20080522, 0), bytes(24))"
HOST = """
import ctypes, os, sys, safeload
from safeload.system import process
start, children = process.Process.start, []
process.Process.start = lambda *arguments: children.append(start(*arguments))
path = sys.argv[1]
{first}
try:
    result = {call}
except OSError:
    result = "blocked"
print("blocked" if result == "blocked" else "probed" if children else "recalled", flush=True)
"""
CALLS = {
    "load": "safeload.load(path)",
    "guard": "safeload.guard() and ctypes.CDLL(path)",
    "Loader": "safeload.Loader().load(path)",
    "load_all": "safeload.load_all([sys.argv[2], path])",
}
each_caller = pytest.mark.parametrize(
    "call", [CALLS["load"], CALLS["guard"]], ids=["load", "guard"]
)


class Hosts:
    """Starts hosts that share one cache, and that each load the first copy."""

    def __init__(self, copies):
        self.cache = copies.root / "cache"
        self.arguments = [copies.first, copies.other("host", "other")]

    def run(self, call=CALLS["load"], first="", **variables):
        """Whether the host has probed, recalled, blocked or died."""
        env = {"SAFELOAD_CACHE": self.cache} | variables
        done = command("-c", HOST.format(call=call, first=first), *self.arguments, env=env)
        assert "Traceback" not in done.stderr
        return done.stdout.strip() or "died"

    def fill(self, *arguments, **options):
        assert [self.run(*arguments, **options) for _ in range(2)] == ["probed", "recalled"]

    @property
    def passes(self):
        return list(self.cache.glob("*.pass"))


@pytest.fixture
def hosts(copies):
    return Hosts(copies)


@pytest.mark.quick
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_next_host_needs_no_child(copies, hosts, runs, call):
    copies.build(on_load(leave_mark(runs)))
    assert hosts.run(call) == "probed"
    runs.unlink()
    assert (hosts.run(call, NVM_DIR="1"), marks(runs)) == ("recalled", 1)
    assert list((hosts.cache / "loading").iterdir()) == []


@pytest.mark.portable
@pytest.mark.parametrize(
    ("call", "variables"),
    [
        (CALLS["load"], {"SAFELOAD_CACHE": ""}),
        (CALLS["load"], {"SAFELOAD_CACHE": "0"}),
        (CALLS["load"], {"SAFELOAD_CACHE": "1"}),
        ("safeload.load(path, check=bool)", {}),
        ("safeload.probe(path)", {}),
    ],
)
def test_what_is_never_remembered(copies, hosts, call, variables):
    copies.build()
    assert [hosts.run(call, **variables) for _ in range(2)] == ["probed"] * 2
    assert not hosts.cache.exists()


@pytest.mark.portable
def test_probe_and_a_check_ignore_a_remembered_pass(copies, hosts):
    copies.build()
    hosts.fill()
    assert hosts.run("safeload.probe(path)") == "probed"
    assert hosts.run("safeload.load(path, check=lambda library: False)") == "blocked"


@pytest.mark.portable
def test_a_failure_is_not_remembered(copies, hosts):
    copies.build(on_load(f"if (access({c_string(copies.root / 'mended')}, 0)) abort();"))
    assert hosts.run() == "blocked"
    (copies.root / "mended").touch()
    hosts.fill()


@each_caller
def test_a_changed_dependency_is_probed(copies, hosts, call):
    copies.build(USES_PART, copies.other("first", "part", PART), flags=runpath("$ORIGIN"))
    hosts.fill(call)
    copies.other("first", "part", PART + ABORTS)
    assert hosts.run(call) == "blocked"


@linux
@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_change_that_keeps_the_size_and_the_start_is_probed(copies, hosts, is_replaced):
    copies.build('char word[] = "sound";' + on_load("if (*word != 115) abort();"))
    hosts.fill()
    before, faulty = copies.first.stat(), copies.first.read_bytes().replace(b"sound", b"fault")
    if is_replaced:  # within the same second
        copies.first.rename(copies.root / "old")
    copies.first.write_bytes(faulty)
    os.utime(copies.first, ns=(before.st_atime_ns, before.st_mtime_ns + is_replaced))
    assert hosts.run() == "blocked"


@linux
@each_caller
@pytest.mark.parametrize("how", ["LD_LIBRARY_PATH", "RUNPATH", "inherited RPATH"])
def test_a_new_file_earlier_on_the_search_path_is_probed(copies, hosts, call, how):
    part, folders = copies.other("late", "part", PART), f"{copies.root}/early:{copies.root}/late"
    (copies.root / "early").mkdir()
    variables = {how: folders} if how == "LD_LIBRARY_PATH" else {}
    if how == "inherited RPATH":
        middle = copies.other("late", "middle", USES_PART, part)
        copies.build("", middle, flags=[f"-Wl,--disable-new-dtags,-rpath,{folders}"])
    else:
        copies.build(USES_PART, part, flags=[] if variables else runpath(folders))
    hosts.fill(call, **variables)
    copies.other("early", "part", PART + on_load("abort();").replace("on_load", "start"))
    # `load` passes over the faulty copy if it can choose another.
    assert hosts.run(call, **variables) in ("blocked", "probed")


@linux
def test_a_new_file_on_the_library_path_counts_if_it_comes_before_an_rpath(copies, hosts):
    part, early = copies.other("late", "part", PART), copies.root / "early"
    copies.build(USES_PART, part, flags=[f"-Wl,--disable-new-dtags,-rpath,{part.parent}"])
    hosts.fill(CALLS["guard"], LD_LIBRARY_PATH=early)
    copies.other("early", "part", PART + ABORTS)
    expected = "recalled" if platform.libc_ver()[0] == "glibc" else "blocked"
    assert hosts.run(CALLS["guard"], LD_LIBRARY_PATH=early) == expected


@linux
def test_a_file_that_only_the_version_call_opens_counts(copies, hosts):
    core = copies.other("first", "core")
    source = f"""
        void *dlopen(const char *, int);
        char *TBB_runtime_version(void) {{ dlopen({c_string(core)}, 2); return "2023.1"; }}
    """
    hosts.arguments[0] = copies.other("first", "tbb", source)
    call = "safeload.load(path, version='==2023.1')"
    hosts.fill(call)
    copies.other("first", "core", ABORTS)
    assert hosts.run(call) == "blocked"


def opens(name, then=""):
    """C that opens a plug-in as it loads."""
    return "void *dlopen(const char *, int);" + on_load(f"{then}(dlopen({c_string(name)}, 2));")


@linux
@each_caller
@pytest.mark.parametrize("then", ["", "dlclose"])
def test_a_plug_in_that_a_constructor_opens_counts(copies, hosts, call, then):
    copies.build(opens(copies.other("first", "plugin"), then))
    assert [hosts.run(call) for _ in range(2)] == ["probed", "probed" if then else "recalled"]
    copies.other("first", "plugin", ABORTS)
    assert hosts.run(call) == "blocked"


@linux
def test_a_new_plug_in_earlier_on_a_dependencys_search_path_is_probed(copies, hosts):
    plugin, folders = copies.other("late", "plugin"), f"{copies.root}/early:{copies.root}/late"
    middle = copies.other("first", "middle", opens(plugin.name), flags=runpath(folders))
    copies.build("", middle, flags=runpath("$ORIGIN"))
    hosts.fill()
    copies.other("early", "plugin", ABORTS)
    assert hosts.run() == "blocked"


@linux
@each_caller
def test_a_file_that_is_replaced_while_the_host_loads_it_is_probed(copies, hosts, call):
    faulty = copies.other("upgrade", "widget", ABORTS)
    upgrade = f"rename({c_string(faulty)}, {c_string(copies.first)});"
    copies.build(on_load(f'if (!getenv("_SAFELOAD_DEPTH")) {upgrade}'))
    assert [hosts.run(call) for _ in range(2)] == ["probed", "blocked"]


@pytest.mark.portable
def test_a_shorter_timeout_probes(copies, hosts):
    copies.build(on_load("nap(700);"))
    hosts.fill()
    assert hosts.run(SAFELOAD_TIMEOUT=0.2) == "blocked"


@linux
@each_caller
@pytest.mark.parametrize("is_loaded_first", [False, True])
def test_a_host_with_another_scope_probes(copies, hosts, call, is_loaded_first):
    copies.build(USES_SLOT)
    local = f"ctypes.CDLL({str(copies.other('host', 'rival', NULL_SLOT))!r}"
    first = "safeload.guard();" * is_loaded_first + f"{local})"
    hosts.fill(call, first)
    assert hosts.run(call, f"{first}; {local}, ctypes.RTLD_GLOBAL)") == "blocked"


@linux
def test_a_library_that_native_code_loads_between_two_guarded_loads_counts(copies, hosts):
    registry = copies.other("host", "registry", "int claims; void claim(void) { claims++; }")
    rival = copies.other("host", "rival", "void claim(void);" + on_load("claim();"), registry)
    copies.build("extern int claims;" + on_load("if (claims) abort();"), registry)
    first = f"safeload.guard(); ctypes.CDLL({str(registry)!r})"
    hosts.fill("ctypes.CDLL(path)", first)
    behind_the_guard = f"{first}; ctypes.pythonapi.dlopen({bytes(rival)!r}, 2)"
    assert hosts.run("ctypes.CDLL(path)", behind_the_guard) == "blocked"


@pytest.mark.portable
@pytest.mark.parametrize("guard", ["", "safeload.guard();"])
def test_the_order_of_libraries_counts_but_not_that_of_imports(copies, hosts, guard):
    copies.build()
    for name in "ab":
        extension(copies.root / "site", name)
    a, b = (f"ctypes.CDLL({str(copies.other('host', name))!r});" for name in "ab")

    def last_load(first):
        return hosts.run(first=f"{guard}{first}; children.clear()", PYTHONPATH=copies.root / "site")

    orders = [a + b + "import a, b", a + b + "import b, a", b + a + "import a, b"]
    assert list(map(last_load, orders)) == ["probed", "recalled", "probed"]


@pytest.mark.portable
@pytest.mark.parametrize("name", ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "HSA_XNACK", "PATH"])
def test_a_host_with_other_variables_probes(copies, hosts, name):
    copies.build()
    hosts.fill()
    name = "LD_BIND_NOW" if name == "PATH" and not WINDOWS else name
    assert hosts.run(**{name: "1"}) == "probed"


@linux
def test_a_host_with_another_driver_probes(copies, hosts):
    copies.build()
    driver = copies.other("driver", "cuda")
    hosts.fill(LD_LIBRARY_PATH=driver.parent)
    copies.other("driver", "cuda", PART)
    assert hosts.run(LD_LIBRARY_PATH=driver.parent) == "probed"


@linux
def test_a_pass_that_only_the_hosts_own_state_gave_is_not_remembered(copies, hosts):
    base = copies.other("host", "base", "int is_ready; void prepare(void) { is_ready = 1; }")
    copies.build("extern int is_ready;" + on_load("if (!is_ready) abort();"), base)
    first = f"base = ctypes.CDLL({str(base)!r})"
    assert hosts.run(first=f"{first}; base.prepare()") == "probed"
    assert hosts.run(first=first) == "blocked"


@pytest.mark.portable
def test_a_hazard_is_remembered_with_the_pass(copies, hosts):
    copies.build(on_exit("abort();"))
    call = "print(*safeload.load(path).attempts[0].hazards, end=' ')"
    assert [hosts.run(call) for _ in range(2)] == ["fails-at-exit probed", "fails-at-exit recalled"]
    assert hosts.run("safeload.load(path, strict=True)") == "blocked"


@pytest.mark.portable
def test_a_warm_childs_pass_hides_no_hazard_of_the_exit(copies, hosts):
    copies.build(on_exit("abort();"))
    hosts.fill(CALLS["Loader"])
    assert hosts.run("safeload.load(path, strict=True)") == "blocked"


@each_caller
def test_a_pass_under_which_a_host_died_is_forgotten(copies, hosts, call):
    poison = copies.root / "poison"
    copies.build(on_load(f"if (!access({c_string(poison)}, 0)) abort();"))
    hosts.fill(call)
    poison.touch()
    assert [hosts.run(call) for _ in range(2)] == ["died", "blocked"]


@linux
def test_a_fatal_pass_that_cannot_be_removed_is_a_miss(copies, hosts):
    poison = copies.root / "poison"
    copies.build(on_load(f"if (!access({c_string(poison)}, 0)) abort();"))
    hosts.fill()
    poison.touch()
    hosts.cache.chmod(0o555)
    assert [hosts.run(first=AS_A_USER) for _ in range(3)] == ["died", "blocked", "blocked"]
    hosts.cache.chmod(0o755)


def test_a_load_in_progress_costs_no_other_host_the_pass_until_it_is_killed(copies, hosts):
    poison = copies.root / "poison"
    copies.build(on_load(f"if (!remove({c_string(poison)})) {HANG}"))
    hosts.fill()
    poison.touch()
    code = HOST.format(call=CALLS["load"], first="")
    with start_host(code, copies.first, env={"SAFELOAD_CACHE": hosts.cache}) as hanging:
        try:
            wait_until(lambda: not poison.exists())
            assert hosts.run() == "recalled"
        finally:
            hanging.kill()
    hosts.fill()


@pytest.mark.portable
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",  # these two are what a kill during a write leaves
        lambda data: data[: len(data) // 2],
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: b"another program's text",
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_written_again(copies, hosts, damage):
    copies.build()
    hosts.fill()
    (entry,) = hosts.passes
    entry.write_bytes(damage(entry.read_bytes()))
    hosts.fill()


@linux
def test_a_host_that_is_killed_during_a_write_leaves_a_miss(copies, hosts):
    copies.build()
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))"
    first = f"import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL); {limit}"
    assert hosts.run(first=f"sys.dont_write_bytecode = True; {first}") == "died"
    assert [entry.stat().st_size for entry in hosts.passes] == [40]
    hosts.fill()


@linux
@pytest.mark.parametrize("make", ["mkfifo", "mkdir", "ln -s victim"])
def test_an_entry_that_is_no_file_is_a_miss(copies, hosts, make):
    copies.build()
    hosts.fill()
    (entry,) = hosts.passes
    entry.unlink()
    assert command(entry, program=make.split()).returncode == 0
    assert (hosts.run(), (hosts.cache / "victim").exists()) == ("probed", False)


@pytest.mark.portable
def test_a_file_in_place_of_the_folder_is_a_miss(copies, hosts):
    copies.build()
    hosts.cache.write_text("mine")
    assert ([hosts.run(), hosts.run()], hosts.cache.read_text()) == (["probed"] * 2, "mine")


@linux
@each_caller
@pytest.mark.parametrize("is_filled", [False, True])
@pytest.mark.parametrize(
    "obstacle",
    [
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
        AS_A_USER,
        "sys.addaudithook(lambda event, given: event == 'open' and 'x' in str(given[1]) and 1 / 0)",
    ],
    ids=["full", "read-only", "forbidden by an audit hook"],
)
def test_a_cache_that_cannot_be_written_is_a_miss(copies, hosts, call, is_filled, obstacle):
    copies.build()
    (hosts.cache / "loading").mkdir(parents=True)
    if is_filled:
        hosts.fill(call)
    if obstacle == AS_A_USER:
        hosts.cache.chmod(0o555), (hosts.cache / "loading").chmod(0o555)
    first = f"sys.dont_write_bytecode = True; {obstacle}"
    assert [hosts.run(call, first) for _ in range(2)] == ["probed"] * 2
    hosts.cache.chmod(0o755), (hosts.cache / "loading").chmod(0o755)


def test_many_hosts_share_one_cache(copies, hosts, runs):
    libraries = [copies.other("first", f"many{n}", on_load(leave_mark(runs))) for n in range(8)]
    code = "import ctypes, sys; [ctypes.CDLL(path) for path in sys.argv[1:]]"
    words = [sys.executable, "-m", "safeload", "run", sys.executable, "-c", code, *libraries]
    env = os.environ | {"SAFELOAD_CACHE": str(hosts.cache)}

    def run_together(count):
        runs.unlink(missing_ok=True)
        started = [subprocess.Popen(words, env=env) for _ in range(count)]
        assert [each.wait() for each in started] == [0] * count

    run_together(3 if WINDOWS else 8)
    run_together(1)
    assert marks(runs) == len(libraries)
    if not WINDOWS:  # where concurrent appends to one file are not atomic
        run_together(8)
        assert marks(runs) == 8 * len(libraries)
    assert list((hosts.cache / "loading").iterdir()) == []


@linux
def test_a_cache_survives_being_copied_into_an_image(copies, hosts):
    copies.build(USES_PART, copies.other("first", "part", PART), flags=runpath("$ORIGIN"))
    hosts.fill()
    for folder in (copies.first.parent, hosts.cache):  # a layer is a tar file, with whole seconds
        layer = shutil.make_archive(copies.root / "layer", "tar", folder)
        folder.rename(f"{folder}.built")
        folder.mkdir()
        command("-xf", layer, "-C", folder, program=["tar"])
        for file in folder.iterdir():
            os.utime(file, (int(file.stat().st_mtime),) * 2)
    assert hosts.run() == "recalled"


@pytest.mark.quick
def test_the_oldest_passes_make_room(tmp_path):
    mine = tmp_path / "notes.pass"
    old = [tmp_path / f"{number:016x}.pass" for number in range(1, 41)]
    for age, file in enumerate([*old, mine], start=1):
        with file.open("wb") as opened:
            opened.truncate(cache_folder.MAX_BYTES // 32)
        os.utime(file, (1e9 - age,) * 2)
    slot = f"cache_folder.Slot({str(tmp_path)!r}, 16 * '0')"
    command("-c", f"from safeload.engine.cache import folder as cache_folder; {slot}.write(1)")
    assert [file.exists() for file in [*old, mine]] == [True] * 32 + [False] * 8 + [True]


@pytest.mark.portable
def test_run_keeps_a_relative_cache_in_one_place(copies):
    code = "import ctypes, os, sys; os.chdir('first'); ctypes.CDLL(sys.argv[1])"
    arguments = "run", sys.executable, "-c", code, copies.build()
    assert cli(*arguments, cwd=copies.root, env={"SAFELOAD_CACHE": "cache"}).returncode == 0
    assert [path.parent for path in copies.root.rglob("cache")] == [copies.root]


def test_nvidias_library_keeps_its_version(hosts):
    call = "print(safeload.load('nvrtc').version, safeload.load('cudart').version, end=' ')"
    first, second = (hosts.run(call, PYTHONPATH=package("cuda13")).split() for _ in range(2))
    assert (first[2], second) == ("probed", [*first[:2], "recalled"])


@pytest.mark.large
@pytest.mark.parametrize("modules", ["torch", "scipy.stats, sklearn.ensemble, pyarrow"])
def test_a_guarded_start_up_needs_no_child(hosts, modules):
    variables = {"PYTHONPATH": package("torch"), "PYTHONHASHSEED": 1}  # one order of imports
    hosts.fill("1", f"safeload.guard(); import {modules}", **variables)


@linux
def test_the_manuals_recipe_fills_the_cache(copies, hosts, runs):
    extension(copies.root, "app", on_load(leave_mark(runs)))
    page = (ROOT / "docs/cache.md").read_text("utf-8")
    (recipe,) = re.findall(r"^RUN (.*)", page, re.MULTILINE)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    options = {"cwd": copies.root, "env": {"SAFELOAD_CACHE": hosts.cache, "PATH": path}}
    assert command("-ec", recipe, program=["sh"], **options).returncode == 0
    runs.unlink()
    assert (cli("run", "python", "-c", "import app", **options).returncode, marks(runs)) == (0, 1)
