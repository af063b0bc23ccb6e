"""Where libraries are looked for, and how input is taken. Nothing here loads one."""

import os
import pickle
import sys
import threading
from pathlib import Path

import pytest

import safeload
from support import LIB, WINDOWS, build, cli, failure, file_name, python, statuses, touch

linux = pytest.mark.linux


def found(target, **keywords):
    return [Path(candidate.path) for candidate in safeload.find(target, **keywords)]


def test_order_of_places(tmp_path):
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


def test_newest_first_by_number(tmp_path):
    files = [touch(tmp_path / file_name("widget", n)) for n in ("10", "9.10", "9.2", "2")]
    assert found("widget", search=tmp_path) == files


def test_whole_names_only(tmp_path):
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


@pytest.mark.parametrize(
    "name",
    [
        "two words",
        "it's [here]",
        "\u00fc\u4e2d",
        pytest.param('\udcff"\n', marks=linux, id="bytes"),
    ],
)
def test_untidy_paths(tmp_path, name):
    plain = build(tmp_path / "plain" / file_name("widget"))
    plain.parent.rename(tmp_path / name)
    path = tmp_path / name / plain.name
    for search in (
        path.parent,
        os.fsencode(path.parent),
        f"{path.parent}{os.sep}",
        [f' "{path.parent}/" '],
    ):
        assert found("widget", search=search) == [path]
    for target in (path, os.fsencode(path), f"'{path}'"):
        assert safeload.probe(target, symbols="answer").path == str(path)


@linux
def test_dot_dot_after_a_link(tmp_path):
    wanted = touch(tmp_path / "real/libwidget.so")
    (tmp_path / "real/inner").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real/inner")
    assert found(tmp_path / "link/../libwidget.so") == [wanted]


def test_a_pin_has_no_fallback(copies, monkeypatch):
    monkeypatch.setenv("SAFELOAD_LIB_WIDGET", str(touch(copies.root / "pinned")))
    error = failure("widget", search=copies.search)
    assert [(a.found_via, a.status) for a in error.attempts] == [("pin", "bad-file")]
    monkeypatch.setenv("SAFELOAD_LIB_WIDGET", str(copies.root / "absent"))
    assert "SAFELOAD_LIB_WIDGET" in str(failure("widget", search=copies.search))


def test_absent(copies):
    assert safeload.find("widgit", search=copies.search) == []
    assert safeload.probe("widgit") == safeload.ProbeResult(False, None, None, ())
    error = failure("widgit", search=copies.search)
    assert isinstance(error, safeload.NotFoundError)
    assert f"2. {copies.search[1]} (search)" in str(error)
    assert "Did you mean 'widget'?" in str(error)
    assert isinstance(failure(copies.first), safeload.NotFoundError)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"target": ""}, ValueError, "empty"),
        ({"target": "  "}, ValueError, "empty"),
        ({"target": "a\0b"}, ValueError, "NUL"),
        ({"target": None}, TypeError, "target"),
        ({"search": ["a\0"]}, ValueError, "NUL"),
        ({"search": 5}, TypeError, "search"),
        ({"timeout": -1}, ValueError, "timeout"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"timeout": "5"}, TypeError, "timeout"),
        ({"scope": "public"}, ValueError, "scope"),
        ({"version": "12.4"}, ValueError, "specifier"),
        ({"version": 12}, TypeError, "version"),
        ({"cuda": "12"}, TypeError, "cuda"),
        ({"cuda": 12040}, ValueError, "cuda"),
        ({"symbols": [""]}, ValueError, "symbol"),
        ({"check": True}, TypeError, "check"),
        ({"check": threading.Lock().acquire}, TypeError, "cannot send check"),
    ],
)
def test_bad_arguments(copies, keywords, error, words):
    with pytest.raises(error, match=words):
        safeload.load(**{"target": copies.second} | keywords)


def test_bad_member_of_a_set():
    with pytest.raises(TypeError, match="'scope'"):
        safeload.load_all({"z": {"scope": "global"}})


@pytest.mark.parametrize(
    ("variable", "value"),
    [("SAFELOAD_TIMEOUT", "soon"), ("SAFELOAD_TIMEOUT", "-1"), ("SAFELOAD_CUDA", "12.4")],
)
def test_malformed_variable(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable}.*{value}"):
        safeload.load("widget")
    done = cli("probe", "widget")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Path.mkdir, "a folder"),
        pytest.param(lambda path: os.mkfifo(path), "a FIFO", marks=linux),
        pytest.param(lambda path: path.symlink_to("nowhere"), "dangling link", marks=linux),
        pytest.param(lambda path: path.symlink_to(path), "unreadable", marks=linux),
        pytest.param(lambda path: path.symlink_to("/dev/zero"), "a device", marks=linux),
        (lambda path: path.write_bytes(Path(sys.executable).read_bytes()), "a program"),
    ],
)
def test_odd_things_under_a_librarys_name(tmp_path, make, words):
    make(path := tmp_path / file_name("widget"))
    for target in (path, "widget"):
        error = failure(target, search=tmp_path)
        assert (statuses(error), words in str(error)) == (["bad-file"], True)


def test_errors_pickle(copies):
    touch(copies.first)
    errors = [
        failure(copies.first),
        failure("nosuchthing"),
        safeload.ProbeUnavailableError("no"),
        safeload.UnsafeImportError("no", failure(copies.first).attempts, "name"),
        safeload.ChildDiedError("no", 11, None, "said"),
    ]
    for error in errors:
        copy = pickle.loads(pickle.dumps(error))
        assert isinstance(copy, safeload.SafeloadError)
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
