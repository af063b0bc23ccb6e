"""The child's loader has the same folders and variables as the host's."""

import ctypes
import os

import pytest

import safeload
from support import (
    PART,
    SEGFAULT,
    USES_PART,
    build,
    failure,
    file_name,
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
