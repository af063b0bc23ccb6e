"""The child's loader has the same folders and variables as the host's."""

import ctypes
import os
import re
import time

import pytest

import safeload
from support import (
    PART,
    SEGFAULT,
    USES_PART,
    build,
    command,
    failure,
    file_name,
    is_loaded,
    on_load,
    preload,
    python,
    runpath,
    statuses,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@linux
def test_constructors_see_the_environment_that_native_code_set(copies):
    ctypes.CDLL(None).setenv(b"WIDGET_MODE", b"fatal", 1)
    copies.build(on_load('if (getenv("WIDGET_MODE")) abort();'))
    copies.falls_through("crashed")


@pytest.mark.safeload(per="module")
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


@pytest.mark.quick
@pytest.mark.safeload(per="module")
@linux
def test_preload_is_that_of_the_start(copies):
    wrapper = copies.other("host", "wrapper", "long random(void) { return -5; }")
    copies.build(on_load("if (random() == -5) abort();"))
    code = "del os.environ['LD_PRELOAD']; print(safeload.probe(sys.argv[1]).attempts[0].culprit)"
    assert python(code, copies.first, env={"LD_PRELOAD": wrapper}) == str(wrapper)


@pytest.mark.quick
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


@pytest.mark.safeload(per="module")
@linux
def test_a_folder_that_the_hosts_loader_gave_up_on_still_serves(copies, tmp_path):
    bad = copies.other("old", "part", on_load("abort();"))
    copies.build("", copies.other("staged", "part"))
    code = "os.rename('staged', 'new'); print(safeload.load(sys.argv[1]).cdll.answer())"
    env = {"LD_LIBRARY_PATH": f"{tmp_path / 'new'}:{bad.parent}"}
    assert python(code, copies.first, env=env, cwd=tmp_path) == "42"


@linux
def test_a_dependency_installed_since_the_loader_last_looked_is_found(copies):
    preload(
        copies.other("host", "early", "", flags=["-lBrokenLocale", *runpath(copies.root / "new")])
    )
    copies.build(USES_PART, part := copies.other("new", "part", PART), flags=runpath(part.parent))
    copies.takes_first()


@pytest.mark.safeload(per="module")
@linux
@pytest.mark.parametrize("soname", ["libpart.so", ""])
@pytest.mark.parametrize("how", ["renamed", "parent-renamed", "linked"])
def test_a_folder_that_came_into_place_never_lets_an_unprobed_copy_in(
    copies, tmp_path, how, soname
):
    """The host's loader has given up on the new folder, so it would take the old, fatal copy."""
    build(tmp_path / "old/libpart.so", on_load("abort();"), soname=soname)
    good = build(tmp_path / "staged/lib/libpart.so", soname=soname)
    copies.build(flags=["-lpart", f"-L{good.parent}"])
    moves = {
        "renamed": "os.mkdir('new'); os.rename('staged/lib', 'new/lib')",
        "parent-renamed": "os.rename('staged', 'new')",
        "linked": "os.symlink('staged', 'new')",
    }
    code = f"""
        {moves[how]}
        try:
            print(safeload.load(sys.argv[1]).cdll.answer())
        except safeload.ProbeUnavailableError as error:
            print(str(error).rpartition("Fix: ")[2])
    """
    time.sleep(0.05)  # the start time of a process is known only to 10 ms
    env = {"LD_LIBRARY_PATH": f"{tmp_path / 'new/lib'}:{tmp_path / 'old'}"}
    said = python(code, copies.first, env=env, cwd=tmp_path)
    assert said == ("42" if soname else "restart this process")


@pytest.mark.safeload(per="module")
@linux
def test_every_tunable_reaches_the_child(copies):
    model = '__attribute__((tls_model("initial-exec")))'
    copies.build(f"__thread char big[8192] {model}; char *use(void) {{ return big; }}")
    code = "os.environ.pop('GLIBC_TUNABLES', 0); print(safeload.probe(sys.argv[1]).ok)"
    tunables = "glibc.malloc.arena_max=2:glibc.rtld.optional_static_tls=65536"
    assert python(code, copies.first) == "False"
    assert python(code, copies.first, env={"GLIBC_TUNABLES": tunables}) == "True"


@pytest.mark.safeload(per="module")
@linux
def test_the_copy_for_this_processor_is_taken_as_ctypes_takes_it(tmp_path):
    folders = ["", "glibc-hwcaps/x86-64-v2", "glibc-hwcaps/x86-64-v3", "glibc-hwcaps/power10"]
    for number, folder in enumerate(folders):
        build(
            tmp_path / folder / "libwidget.so", exports=f"int answer(void) {{ return {number}; }}"
        )
    env = {"LD_LIBRARY_PATH": tmp_path}
    plain = python("import ctypes; print(ctypes.CDLL('libwidget.so').answer())", env=env)
    assert python("print(safeload.load('libwidget.so').cdll.answer())", env=env) == plain != "3"


@linux
@pytest.mark.parametrize("token", ["$LIB", "${PLATFORM}"])
def test_tokens_in_a_runpath_mean_what_they_mean_to_the_loader(copies, tmp_path, token):
    part = copies.other("staged", "part", PART)
    copies.build(USES_PART, part, flags=runpath(f"{tmp_path}/sub/{token}"))
    trace = command("-c", f"import ctypes; ctypes.CDLL('{copies.first}')", env={"LD_DEBUG": "libs"})
    tried = re.findall(rf"trying file=({tmp_path}/sub/.*)", trace.stderr)
    os.renames(part, tried[-1])
    copies.other("second", "part", on_load("abort();"))  # which a search would find
    copies.takes_first()
    assert is_loaded(tried[-1])


@linux
def test_a_path_with_a_token_in_it_is_never_opened(tmp_path):
    """The loader would open another file than the one that was read."""
    (attempt,) = failure(build(tmp_path / "$LIB" / "libwidget.so")).attempts
    assert (attempt.status, "rename that folder" in attempt.message) == ("bad-file", True)


@linux
def test_a_dependency_is_found_for_a_loader_that_ignores_the_cache(copies):
    # The C compiler needs this library, and no Python brings a copy of its own.
    (mpfr, *_) = safeload.find("libmpfr.so.6")
    source = "char *mpfr_get_version(void);" + on_load("mpfr_get_version();")
    copies.build(source, mpfr.path, flags=["-Wl,-z,nodefaultlib"])
    assert command("-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", copies.first).returncode
    assert python("print(safeload.load(sys.argv[1]).cdll.answer())", copies.first) == "42"
