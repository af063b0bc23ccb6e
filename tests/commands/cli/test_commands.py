"""`probe`, `find` and `loaded`, and what all commands share."""

import os
import subprocess
import sys

import pytest

import safeload
from support import SEGFAULT, as_json, build, cli, file_name, on_load, package, start_host


@pytest.mark.quick
def test_probe_shows_verdicts_and_problems(copies):
    copies.build(on_load('puts("\\033[2J"); fflush(stdout); _exit(1);'))
    done = cli(
        "probe",
        "widget",
        "nosuchthing",
        env={"SAFELOAD_PATH": os.pathsep.join(map(str, copies.search))},
    )
    assert done.returncode == 1
    assert done.stdout.splitlines()[:3] == [
        "TARGET       VERDICT    VERSION  FROM    PATH",
        f"widget       ok         -        search  {copies.second}",
        "nosuchthing  not-found  -        -       -",
    ]
    assert "It printed: \\x1b[2J" in done.stdout
    assert "\x1b" not in done.stdout


def test_probe_a_folder_gives_each_file_its_own_child(tmp_path):
    once = on_load(f'if (getenv("TAKEN")) {SEGFAULT} putenv("TAKEN=1");')
    for stem, source in (("a", once), ("b", once), ("c", on_load(SEGFAULT))):
        build(tmp_path / file_name(stem), source)
    (tmp_path / "notes.txt").touch()
    results = as_json("probe", tmp_path, status=1)
    assert [(os.path.basename(r["target"]), r["ok"]) for r in results] == [
        (file_name("a"), True),
        (file_name("b"), True),
        (file_name("c"), False),
    ]
    assert list(results[0]) == ["target", "ok", "path", "version", "attempts", "error"]


@pytest.mark.portable
def test_no_verdict_on_one_target_loses_no_other(copies):
    copies.build().write_text("text")
    results = as_json(
        "probe",
        copies.first,
        copies.second,
        status=1,
        env={"SAFELOAD_PYTHON": copies.root / "absent"},
    )
    assert results[0]["attempts"][0]["status"] == "bad-file"
    assert "cannot start a child" in results[1]["error"]


@pytest.mark.portable
def test_find_prints_paths_or_fails(copies):
    copies.build()
    search = [word for folder in copies.search for word in ("--search", folder)]
    assert cli("find", "widget", *search).stdout == f"{copies.first}\n"
    assert cli("find", "widget", "--all", *search).stdout == f"{copies.first}\n{copies.second}\n"
    assert as_json("find", "widget", *search) == {"path": str(copies.first), "found_via": "search"}
    assert as_json("find", "nosuchthing", status=1)["error"] == "NotFoundError"
    done = cli("find", "nosuchthing")
    assert (done.returncode, done.stdout, "cannot find" in done.stderr) == (1, "", True)
    headers = cli("find", "nvrtc", "--kind", "headers", env={"PYTHONPATH": package("cuda13")})
    assert headers.stdout.strip() == str(package("cuda13") / "nvidia/cu13/include")


@pytest.mark.quick
def test_loaded_lists_another_process(tmp_path):
    path = build(tmp_path / file_name("widget"))
    path.parent.joinpath("\u4e2d").mkdir()
    path = path.rename(tmp_path / "\u4e2d" / path.name)
    with start_host("ctypes.CDLL(sys.argv[1])", path) as host:
        host.stdout.readline()
        expected = safeload.Module(str(path), path.name, False).to_dict()
        assert expected in as_json("loaded", "--pid", host.pid)
        assert str(path) in cli("loaded", "--pid", host.pid).stdout


@pytest.mark.portable
@pytest.mark.parametrize(
    "arguments",
    [[], ["probe"], ["probe", ""], ["probe", "z", "--timeout", "-1"], ["loaded", "--pid", "0"]],
)
def test_wrong_usage_exits_with_2(arguments):
    done = cli(*arguments)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (2, "", False)


def test_closed_pipe_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "safeload", "loaded"]
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=writer, stderr=subprocess.PIPE, check=False
    )
    os.close(writer)
    assert done.stderr == b""


@pytest.mark.linux
@pytest.mark.parametrize("no_colour", ["", "1"])
def test_colour_on_a_terminal_only(no_colour):
    ours, theirs = os.openpty()
    env = os.environ | {"NO_COLOR": no_colour, "TERM": "xterm"}
    subprocess.run(
        [sys.executable, "-m", "safeload", "probe", "c"], stdout=theirs, env=env, check=True
    )
    assert (b"\x1b[32mok" in os.read(ours, 9999)) != bool(no_colour)
    os.close(ours), os.close(theirs)


@pytest.mark.portable
def test_probe_says_what_subfolders_hold_and_looks_there_if_asked(copies):
    top = copies.second.parent
    copies.other("second/a/b", "deep", on_load("_exit(1);"))
    done = cli("probe", top)
    assert (done.returncode, "hold 1 more, which --recursive" in done.stdout) == (0, True)
    assert len(as_json("probe", top)) == 1
    assert [each["ok"] for each in as_json("probe", top, "--recursive", status=1)] == [False, True]
