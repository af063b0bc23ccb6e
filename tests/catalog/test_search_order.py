"""Where libraries are looked for. Nothing here loads one."""

import os

import pytest

from support import LIB, WINDOWS, build, failure, file_name, found, python, touch

linux = pytest.mark.linux


def test_places_are_searched_in_the_documented_order(tmp_path):
    places = [
        ("argument", "search"),
        ("variable", "search"),
        (f"site/nvidia/cu13/{LIB}", "wheel"),
        (f"site/nvidia/widget/{LIB}", "wheel"),
        (f"later/nvidia/cu13/{LIB}", "wheel"),
        ("conda/Library/bin" if WINDOWS else "conda/lib", "conda"),
        ("path", "library-path"),
        (f"cuda [1]/{LIB}", "toolkit"),
        (f"home/{LIB}", "toolkit"),
    ]
    expected = [f"{via} {touch(tmp_path / place / file_name('widget'))}" for place, via in places]
    path = "PATH" if WINDOWS else "LD_LIBRARY_PATH"
    env = {
        "SAFELOAD_PATH": tmp_path / "variable",
        "CONDA_PREFIX": tmp_path / "conda",
        path: f"{tmp_path / 'path'}{os.pathsep}{os.environ.get(path, '')}",
        "CUDA_PATH": f'"{tmp_path / "cuda [1]"}{os.sep}" ',
        "CUDA_HOME": tmp_path / "home",
    }
    code = """
        sys.path += sys.argv[2:]
        for c in safeload.find("widget", search=sys.argv[1]): print(c.found_via, c.path)
    """
    folders = [tmp_path / name for name in ("argument", "site", "later")]
    assert python(code, *folders, env=env).splitlines() == expected


def test_the_newest_comes_first_by_number(tmp_path):
    files = [touch(tmp_path / file_name("widget", n)) for n in ("10", "9.10", "9.2", "2")]
    assert found("widget", search=tmp_path) == files


def test_only_whole_names_match(tmp_path):
    for stem in ("widget_stub", "widgets", "mywidget"):
        touch(tmp_path / file_name(stem))
    touch(tmp_path / (file_name("widget") + ".debug"))
    assert found("widget", search=tmp_path) == []


@linux
def test_a_soname_is_one_major(tmp_path):
    files = [touch(tmp_path / f"libwidget.so.{number}") for number in ("1.2.3", "10", "2")]
    assert found("libwidget.so.1", search=tmp_path) == files[:1]


@linux
def test_one_file_reached_twice_is_one_candidate(tmp_path):
    real = touch(tmp_path / "a/libwidget.so.1.2.3")
    for link in ("a/libwidget.so", "a/libwidget.so.1", "libwidget.so.1"):
        (tmp_path / link).symlink_to(real)
    assert found("widget", search=[real.parent, tmp_path, real.parent]) == [
        tmp_path / "a/libwidget.so.1"
    ]


@linux
def test_of_a_wheels_three_copies_the_soname_comes_first(tmp_path):
    named = build(tmp_path / "libwidget.so.1")
    for copy in ("libwidget.so", "libwidget.so.1.2.3"):
        (tmp_path / copy).write_bytes(named.read_bytes())
    assert found("widget", search=tmp_path)[0] == named


def test_the_working_directory_is_never_searched(tmp_path):
    build(tmp_path / file_name("widget"))
    empty = os.pathsep * 2
    path = "PATH" if WINDOWS else "LD_LIBRARY_PATH"
    env = {"SAFELOAD_PATH": empty, "CUDA_PATH": " ", path: empty + os.environ.get(path, "")}
    code = (
        f"print(safeload.find('widget', search=['', ' ']), safeload.find({file_name('widget')!r}))"
    )
    assert python(code, env=env, cwd=tmp_path) == "[] []"


def test_a_pin_has_no_fallback(copies, monkeypatch):
    monkeypatch.setenv("SAFELOAD_LIB_WIDGET", str(touch(copies.root / "pinned")))
    error = failure("widget", search=copies.search)
    assert [(a.found_via, a.status) for a in error.attempts] == [("pin", "bad-file")]
    monkeypatch.setenv("SAFELOAD_LIB_WIDGET", str(copies.root / "absent"))
    assert "SAFELOAD_LIB_WIDGET" in str(failure("widget", search=copies.search))
