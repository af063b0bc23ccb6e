"""`load` as the author of a binding uses it."""

import os
import sys

import pytest

import safeload
from support import LIB, build, cli, command, extension, failure, file_name, need, wheel

linux = pytest.mark.linux


@linux
@pytest.mark.safeload
def test_a_library_of_debians_has_its_upstream_version_when_one_is_asked_for():
    need(os.path.exists("/var/lib/dpkg/status"), "Debian or Ubuntu")
    packaged = command(
        "-W", "-f=${source:Upstream-Version}", "libbz2-1.0", program=["dpkg-query"]
    ).stdout
    assert safeload.probe("libbz2.so.1.0", version=">=1").version == packaged
    safeload.load("libbz2.so.1.0")
    assert safeload.load("libbz2.so.1.0", version=">=1").version == packaged
    assert f"is version {packaged}" in str(failure("libbz2.so.1.0", version=">=9"))


@pytest.mark.portable
@pytest.mark.parametrize(
    ("name", "version", "number", "expected"),
    [("soundfile", "0.14", 1, None), ("player", "1.5", 12, None), ("tensorrt", "10.3", 10, "10.3")],
)
def test_only_a_wheels_own_library_has_its_version(site, name, version, number, expected):
    wheel(site, name, version, path := build(site / "data" / file_name("codec", number)))
    assert safeload.probe(path).version == expected


@pytest.mark.portable
def test_a_prefix_is_searched(tmp_path):
    path = build(tmp_path / LIB / file_name("acme"))
    assert [each.path for each in safeload.find("acme", search=tmp_path)] == [str(path)]


@pytest.mark.portable
def test_a_failure_that_is_caught_prints_nothing():
    code = "import logging, safeload\nlogging.basicConfig()\ntry: safeload.load('nosuchthing')\nexcept OSError: pass"
    done = command("-c", code)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@linux
def test_a_short_name_gets_the_systems_package_and_no_unrelated_guess():
    assert "libportaudio2" in str(failure("portaudio"))
    assert "Did you mean" not in str(failure("libqqq.so.0"))


@pytest.mark.portable
def test_run_warns_once_of_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    done = cli(
        "run",
        sys.executable,
        "-c",
        "import sqlite3, ssl",
        env={"SAFELOAD_CACHE": tmp_path / "file/cache"},
    )
    assert (done.returncode, done.stderr.count("cannot write to")) == (0, 1)


@linux
def test_the_cache_serves_a_packages_own_modules_in_any_order(site, tmp_path):
    for number in range(4):
        extension(site / "stats", f"m{number}")
    code = "import sys\nfor number in sys.argv[1]: __import__(f'stats.m{number}')"
    env = {"PYTHONPATH": site, "SAFELOAD_CACHE": tmp_path / "cache"}
    assert cli("run", sys.executable, "-c", code, "0123", env=env).returncode == 0
    done = cli(
        "run",
        "--strict",
        sys.executable,
        "-c",
        code,
        "2301",
        env=env | {"SAFELOAD_PYTHON": "/none"},
    )
    assert done.returncode == 0, done.stderr
