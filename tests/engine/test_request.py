"""Untidy input is understood, and bad input is refused by name."""

import os
import threading

import pytest

import safeload
from support import build, cli, file_name, found, touch

linux = pytest.mark.linux


@pytest.mark.parametrize(
    "name",
    [
        "two words",
        "it's [here]",
        "\u00fc\u4e2d",
        pytest.param('\udcff"\n', marks=linux, id="bytes"),
    ],
)
def test_untidy_paths_are_understood(tmp_path, name):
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


def test_the_home_folder_is_expanded(copies, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(copies.root))
    assert found("widget", search="~/second") == found(f"~/second/{copies.second.name}")
    monkeypatch.setenv("SAFELOAD_PATH", os.pathsep.join(["~/none", "~/second"]))
    assert found("widget") == [copies.second]
    monkeypatch.setenv("SAFELOAD_LIB_PINNED", f"~/second/{copies.second.name}")
    assert found("pinned") == [copies.second]


def test_a_file_in_the_working_directory_is_suggested_as_a_path(copies):
    name, folder = copies.second.name, copies.second.parent
    done = cli("probe", name, cwd=folder)
    suggestion = done.stdout.split()[-1]
    assert (done.returncode, suggestion) == (1, os.path.join(os.curdir, name))
    assert cli("probe", suggestion, cwd=folder).returncode == 0


@linux
def test_dot_dot_follows_a_link(tmp_path):
    wanted = touch(tmp_path / "real/libwidget.so")
    (tmp_path / "real/inner").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real/inner")
    assert found(tmp_path / "link/../libwidget.so") == [wanted]


@pytest.mark.portable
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
        ({"strict": "yes"}, TypeError, "strict"),
        ({"check": True}, TypeError, "check"),
        ({"check": threading.Lock().acquire}, TypeError, "cannot send check"),
    ],
)
def test_a_bad_argument_is_named(copies, keywords, error, words):
    with pytest.raises(error, match=words):
        safeload.load(**{"target": copies.second} | keywords)


@pytest.mark.portable
def test_a_bad_member_of_a_set_is_named():
    with pytest.raises(TypeError, match="'scope'"):
        safeload.load_all({"z": {"scope": "global"}})


@pytest.mark.portable
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("SAFELOAD_TIMEOUT", "soon"),
        ("SAFELOAD_TIMEOUT", "-1"),
        ("SAFELOAD_CUDA", "12.4"),
        ("SAFELOAD_STRICT", "2"),
    ],
)
def test_a_malformed_variable_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable}.*{value}"):
        safeload.load("widget")
    done = cli("probe", "widget")
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
