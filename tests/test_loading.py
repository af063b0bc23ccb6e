"""Reuse, requirements, plans and sets."""

import _ctypes
import ctypes
import logging
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import safeload
from support import (
    PART,
    SEGFAULT,
    USES_PART,
    WINDOWS,
    build,
    c_string,
    children,
    failure,
    forbid_children,
    is_loaded,
    leave_mark,
    marks,
    on_load,
    preload,
    python,
    runpath,
    statuses,
    wait_until,
    wheel,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


def test_result(copies, caplog):
    caplog.set_level(logging.INFO, "safeload")
    library = copies.load()
    assert library.to_dict() == {
        "name": "widget",
        "path": str(copies.second),
        "handle": library.cdll._handle,
        "version": None,
        "found_via": "search",
        "reused": False,
        "attempts": [library.attempts[0].to_dict()],
    }
    assert f"loaded widget from {copies.second} (search) in " in caplog.text
    with pytest.raises(AttributeError):
        library.path = "elsewhere"
    with pytest.raises(TypeError, match="another process"):
        pickle.dumps(library)


def test_probe_and_find_load_nothing(copies, tmp_path):
    copies.build(on_load(leave_mark(tmp_path / "runs")))
    assert [c.path for c in safeload.find("widget", search=copies.search)] == [
        str(copies.first),
        str(copies.second),
    ]
    assert marks(tmp_path / "runs") == 0
    result = safeload.probe("widget", search=copies.search)
    assert (result.ok, result.path, marks(tmp_path / "runs")) == (True, str(copies.first), 1)
    assert not is_loaded(copies.first)
    assert pickle.loads(pickle.dumps(result)) == result


def test_a_real_system_library():
    name, symbol = ("winmm", "timeGetTime") if WINDOWS else ("z", "zlibVersion")
    assert hasattr(safeload.load(name, symbols=symbol).cdll, symbol)


def test_second_load_starts_no_child(copies, monkeypatch):
    first = copies.load()
    forbid_children(monkeypatch)
    for target in ("widget", copies.second.name, copies.second):
        again = safeload.load(target, symbols=["answer"])
        assert (again.reused, again.found_via, again.handle) == (True, "loaded", first.handle)


def test_reuse_whoever_loaded_it(copies, monkeypatch):
    copies.build()
    handle = preload(str(copies.second).upper() if WINDOWS else copies.second)._handle
    forbid_children(monkeypatch)
    assert copies.load().handle == handle


@linux
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_reuse_through_any_link(copies, tmp_path, monkeypatch, link):
    link(copies.second, tmp_path / "plugin.bin")
    link(copies.second, tmp_path / "libalias.so")
    handle = preload(tmp_path / "plugin.bin")._handle
    forbid_children(monkeypatch)
    for target in ("widget", copies.second, "alias"):
        assert safeload.load(target, search=tmp_path).handle == handle


@linux
def test_reuse_of_a_deleted_file_goes_by_its_soname(copies, tmp_path):
    preload(gone := shutil.copy(copies.second, tmp_path / "unpacked.tmp"))
    os.unlink(gone)
    assert copies.load(symbols="answer").reused
    assert safeload.Module(str(gone), copies.second.name, True) in safeload.loaded()


def test_a_path_means_that_very_file(copies):
    preload(copies.second)
    assert not safeload.load(copies.build()).reused


def test_library_stays_when_its_handle_is_closed(copies):
    library = copies.load()
    for _ in range(2):
        (_ctypes.FreeLibrary if WINDOWS else _ctypes.dlclose)(library.handle)
    assert is_loaded(copies.second)
    assert copies.load().cdll.answer() == 42


def test_a_loaded_copy_that_falls_short_is_a_conflict(copies):
    copies.build("int extra;")
    preload(copies.second)
    for requirement in ({"symbols": "extra"}, {"version": ">=1"}, {"check": lambda lib: False}):
        (attempt,) = failure("widget", search=copies.search, **requirement).attempts
        assert (attempt.status, attempt.culprit) == ("conflict", str(copies.second))
    assert not is_loaded(copies.first)


@linux
def test_scope(copies):
    copies.load()
    assert not hasattr(ctypes.CDLL(None), "answer")
    assert copies.load(scope="global").reused
    assert ctypes.CDLL(None).answer() == 42


def test_symbols_must_be_its_own(copies):
    part = copies.other("first", "part", PART)
    copies.build(USES_PART, part)
    build(copies.second, PART)
    assert "part" in copies.falls_through("rejected", symbols=["answer", "part"]).message


@pytest.mark.parametrize(
    ("source", "status"),
    [("return 0;", "rejected"), ("return -1;", "rejected"), ("_exit(1);", "exited")],
)
def test_check(copies, source, status):
    copies.build(exports=f"int answer(void) {{ {source} }}")
    host = os.getpid()
    copies.falls_through(
        status, check=lambda lib: os.getpid() != host and 42 // (lib.answer() + 1) == 0
    )


def test_check_may_return_nothing(copies):
    assert copies.load(check=lambda lib: None).path == str(copies.second)


def test_check_from_a_module_that_loads_at_import(copies, tmp_path):
    module = "import safeload, sys\ndef good(lib): return lib.answer() == 42\n"
    (tmp_path / "user.py").write_text(module + "lib = safeload.load(sys.argv[1], check=good)")
    assert python("import user; print(user.lib.reused)", copies.second, cwd=tmp_path) == "False"


def test_version_is_that_of_the_owning_wheel(copies):
    wheel(copies.root, "old-widget", "1.9", copies.build())
    wheel(copies.root, "widget", "1.10", copies.second)
    assert "is version 1.9" in copies.falls_through("rejected", version=">=1.10,<2").message
    assert copies.load().version == "1.10"


def test_dependencies_that_the_loader_would_miss(copies):
    deep = copies.other("second", "deep", "int deep(void) { return 1; }")
    part = copies.other("first", "part", "int deep(void); int part(void) { return deep(); }", deep)
    copies.build(USES_PART, part)
    copies.takes_first()
    assert is_loaded(deep)


@linux
def test_sibling_beats_the_library_path(copies):
    old = copies.other("old", "part")
    copies.build(USES_PART, copies.other("first", "part", PART), flags=runpath("$ORIGIN"))
    code = "print(safeload.load(sys.argv[1]).cdll.answer())"
    assert python(code, copies.first, env={"LD_LIBRARY_PATH": old.parent}) == "42"


@linux
def test_dependency_that_needs_its_user(copies):
    part = copies.other("first", "part", "int hook(void); int part(void) { return hook(); }")
    copies.build(USES_PART + "int hook(void) { return 1; }", part, flags=runpath("$ORIGIN"))
    copies.takes_first()


@linux
def test_cyclic_dependencies(copies):
    part = copies.other("first", "part", PART, copies.build(), flags=runpath("$ORIGIN"))
    copies.build(USES_PART, part, flags=runpath("$ORIGIN"))
    copies.takes_first()


@linux
def test_absurdly_deep_dependencies_are_refused(tmp_path):
    link = build(tmp_path / "libd00.so", "", build(tmp_path / "libd01.so")).read_bytes()
    for n in range(80):
        image = link.replace(b"libd01", b"libX%02d" % (n + 1)).replace(b"libd00", b"libX%02d" % n)
        (tmp_path / f"libX{n:02}.so").write_bytes(image)
    assert "limit of 64 levels" in str(failure(tmp_path / "libX00.so"))


def pauses(tmp_path):
    """C that says it has begun, and then waits for the test's word."""
    return leave_mark(tmp_path / "runs") + f"while (access({c_string(tmp_path / 'go')}, 0)) nap(5);"


def during_the_probe(tmp_path, load, action):
    with ThreadPoolExecutor() as pool:
        future = pool.submit(load)
        wait_until(lambda: marks(tmp_path / "runs"))
        action()
        (tmp_path / "go").touch()
        return future.result()


@linux
@pytest.mark.parametrize("swapped", ["widget", "part"])
def test_file_swapped_after_its_probe_is_probed_again(copies, tmp_path, swapped):
    part = copies.other("first", "part")
    copies.build(on_load(pauses(tmp_path)), part, flags=runpath("$ORIGIN"))
    bad = copies.other("new", swapped, on_load(SEGFAULT))
    library = during_the_probe(
        tmp_path, copies.load, lambda: bad.replace(copies.first.with_name(bad.name))
    )
    assert statuses(library) == ["crashed", "ok"]


@linux
def test_global_library_gained_meanwhile_is_probed_with(copies, tmp_path):
    copies.build(
        "static int x; int *slot(void) { return &x; }" + on_load(pauses(tmp_path) + "*slot() = 1;")
    )
    other = copies.other("host", "other", "int *slot(void) { return 0; }")
    library = during_the_probe(tmp_path, copies.load, lambda: preload(other, "global"))
    assert statuses(library) == ["crashed", "ok"]


def test_namesake_of_a_dependency_gained_meanwhile_is_probed_with(copies, tmp_path):
    part = copies.other("first", "part", PART)
    copies.build("int part(void);" + on_load(pauses(tmp_path) + "part();"), part)
    old = copies.other("host", "part", f"int part(void) {{ {SEGFAULT} }}")
    library = during_the_probe(tmp_path, copies.load, lambda: preload(old))
    assert statuses(library) == ["crashed", "ok"]


@linux
def test_a_file_that_always_changes_gets_no_verdict(copies):
    copies.build(on_load(leave_mark(copies.first)))
    with pytest.raises(safeload.ProbeUnavailableError, match="changed during each of"):
        copies.load()
    assert not is_loaded(copies.first)


def test_load_all_is_keyed_as_given(copies):
    other = copies.other("second", "other", "int other;")
    targets = {"widget": {"check": lambda lib: lib.answer() == 42}, other: {"symbols": "other"}}
    loaded = safeload.load_all(targets, search=copies.search)
    assert {key: library.path for key, library in loaded.items()} == {
        "widget": str(copies.second),
        other: str(other),
    }
    assert safeload.load_all("widget")["widget"].reused
    assert safeload.load_all([]) == {}


def test_load_all_loads_none_if_one_fails(copies):
    bad = copies.other("second", "other", on_load(SEGFAULT))
    for member, error in ((bad, safeload.LoadError), ("nosuchthing", safeload.NotFoundError)):
        with pytest.raises(error):
            safeload.load_all(["widget", member], search=copies.search)
        assert not is_loaded(copies.second)
    assert not children()


def test_load_all_member_that_is_also_a_dependency(copies):
    part = copies.other("second", "part", PART)
    build(copies.second, USES_PART, part)
    loaded = safeload.load_all(["widget", "part"], search=copies.search)
    assert (loaded["part"].path, loaded["part"].found_via, loaded["part"].reused) == (
        str(part),
        "search",
        False,
    )


@pytest.mark.parametrize("old", ["", f"int part(void) {{ {SEGFAULT} }}"], ids=["lacks", "crashes"])
def test_load_all_takes_back_an_earlier_choice(copies, old):
    unfit = copies.other("first", "part", old)
    part = copies.other("second", "part", PART)
    build(copies.second, USES_PART, part)
    loaded = safeload.load_all(["part", "widget"], search=copies.search)
    assert (loaded["part"].path, statuses(loaded["part"])) == (str(part), ["rejected", "ok"])
    assert not is_loaded(unfit)


def test_a_crashing_dependency_does_not_hide_a_sound_copy(copies, caplog):
    bad = copies.other("bad", "part", PART + on_load(SEGFAULT))
    good = copies.other("good", "part", PART)
    safeload.load(copies.build(USES_PART, good), search=[bad.parent, good.parent])
    assert (is_loaded(bad), is_loaded(good), str(bad) in caplog.text) == (False, True, True)


@linux
def test_dependency_that_needs_its_sibling_without_saying_so(copies):
    underlinked = copies.other("deps", "underlinked", USES_PART)
    copies.build(
        "", underlinked, copies.other("deps", "part", PART), flags=runpath(underlinked.parent)
    )
    copies.takes_first()


@linux
def test_a_replaced_library_is_judged_as_it_was_loaded(copies):
    preload(copies.build("int old;"))
    copies.other("new", "widget", "int new;").replace(copies.first)
    assert copies.load(symbols="old").reused
    assert statuses(failure("widget", symbols="new")) == ["conflict"]
    with pytest.raises(safeload.ProbeUnavailableError):
        copies.load(check=lambda lib: lib.new)
