"""`check`, `doctor` and `run` reach a Python that has nothing of safeload's."""

import json
import sys
import venv
from pathlib import Path

import msgpack
import packaging
import psutil
import pytest

import safeload
from support import (
    PART,
    USES_PART,
    as_json,
    build,
    cli,
    command,
    extension,
    file_name,
    native_wheel,
    on_load,
    wheel,
)

pytestmark = pytest.mark.linux
ABORTS = on_load("abort();")


class Environment:
    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin/python"
        (self.site,) = (folder / "lib").glob("*/site-packages")

    def check(self, status):
        return as_json("check", "--python", self.folder, status=status)

    def conda_record(self, name, files, depends=()):
        relatives = [str(each.relative_to(self.folder)) for each in files if each.is_file()]
        record = {"name": name, "version": "1", "files": relatives, "depends": list(depends)}
        (self.folder / "conda-meta").mkdir(exist_ok=True)
        (self.folder / f"conda-meta/{name}-1-0.json").write_text(json.dumps(record))


@pytest.fixture
def other(tmp_path):
    return Environment(tmp_path / "other")


@pytest.mark.quick
def test_check_sees_only_the_other_environment_and_names_it(other):
    native_wheel(other.site, "sound")
    (other.site / "plain.py").write_text("raise SystemExit")
    wheel(other.site, "plain", "1", other.site / "plain.py")
    report = as_json("check", "--python", other.python)
    assert [each["name"] for each in report["packages"]] == ["sound"]
    assert "/other (Python 3." in report["environment"]
    assert (
        as_json("doctor", "--import", "sound", "--python", other.folder)["environment"]
        == report["environment"]
    )


def test_the_environments_own_copy_of_a_lent_package_is_the_one_checked(other):
    native_wheel(other.site, "psutil", ABORTS)
    (problem,) = [each for each in other.check(status=1)["problems"] if each["severity"] == "error"]
    assert (problem["kind"], problem["packages"]) == ("import-failed", ["psutil"])


def test_a_package_with_no_native_file_is_checked_if_it_uses_ctypes(other):
    (other.site / "magic.py").write_text("import ctypes; ctypes.CDLL('libabsent.so.1')")
    wheel(other.site, "python-magic", "1", other.site / "magic.py")
    assert other.check(status=1)["problems"][0]["paths"][1] == "libabsent.so.1"


@pytest.mark.parametrize(
    ("answer", "words"),
    [("cpython 3 9 0", "not CPython 3.10"), ("pypy 3 11 0", "is pypy"), ("", "not a working")],
)
def test_an_old_or_foreign_python_is_refused(tmp_path, answer, words):
    program = tmp_path / "python"
    program.write_text(f"#!/bin/sh\necho {answer}\n")
    program.chmod(0o755)
    for path, expected in {
        program: words,
        tmp_path: "not a Python env",
        "nope": "no Python",
    }.items():
        done = cli("check", "--python", path)
        assert (done.returncode, expected in done.stderr) == (2, True)


def test_a_script_that_is_installed_apart_takes_the_active_environment(tmp_path, other):
    tool = Environment(tmp_path / "tool")
    wheel(tool.site, "safeload", "1")
    (tool.site / "a.pth").write_text("\n".join(sys.path))

    def environment_of(code):
        words = "-c", code, "doctor", "--json", "--import", "os"
        done = command(*words, program=[tool.python], env={"VIRTUAL_ENV": other.folder})
        return Path(json.loads(done.stdout)["environment"].split()[0]).name

    script = "from safeload.commands.cli import main; main()"
    assert [environment_of(script), environment_of("import safeload.__main__")] == ["other", "tool"]
    wheel(tool.site, "numpy", "1")
    assert environment_of(script) == "tool"


def test_an_editable_with_a_finder_of_its_own_is_checked(other, tmp_path):
    core = extension(tmp_path / "build", "_core", ABORTS)
    (tmp_path / "__init__.py").write_text("from . import _core")
    (other.site / "a.pth").write_text("import _editable_loader")
    (other.site / "_editable_loader.py").write_text(f"""
import importlib.util, sys
class Finder:
    def find_spec(self, name, path=None, target=None):
        spec = importlib.util.spec_from_file_location
        if name == "sklearn":
            return spec(name, "{tmp_path}/__init__.py", submodule_search_locations=["virtual"])
        return spec(name, "{core}") if name == "sklearn._core" else None
sys.meta_path.insert(0, Finder())
""")
    info = wheel(other.site, "scikit-learn", "1", other.site / "_editable_loader.py")
    (info / "direct_url.json").write_text('{"dir_info": {"editable": true}}')
    assert other.check(status=1)["problems"][0]["packages"] == ["scikit-learn"]


def test_a_conda_package_with_two_records_overwrites_nothing(other):
    core = native_wheel(other.site, "cv2")
    wheel(other.site, "opencv-headless", "1", other.site / "cv2")
    core.write_bytes(core.read_bytes() + b"as conda has patched it")
    wheel(other.site, "cv2", "1.0", other.site / "cv2")
    other.conda_record("py-opencv", other.site.rglob("*"))
    assert [each["name"] for each in other.check(status=0)["packages"]] == ["py-opencv"]


def test_a_library_that_a_conda_package_does_not_require_is_optional(other, tmp_path):
    extension(other.site / "arrow", "_flight", USES_PART, build(tmp_path / file_name("part"), PART))
    (other.site / "arrow/flight.py").write_text("from . import _flight")
    native_wheel(other.site, "arrow")
    other.conda_record("arrow", other.site.rglob("*"), ["libarrow >=1", "__glibc"])
    other.check(status=1)  # a requirement was removed by force
    other.conda_record("libarrow", [])
    assert other.check(status=0)["problems"][0]["severity"] == "note"


@pytest.mark.quick
def test_run_guards_it_and_leaves_no_trace(other):
    native_wheel(other.site, "fast", ABORTS, requires=["absent>1"])
    code = """
import importlib.util, sys
try: import fast
except ImportError: print("blocked")
print(sys.path, *map(importlib.util.find_spec, ["psutil", "packaging", "msgpack", "cloudpickle"]))
"""
    plain = command("-c", code.replace("import fast", "pass"), program=[other.python])
    guarded = cli("run", other.python, "-c", code)
    assert (guarded.returncode, guarded.stdout) == (0, "blocked\n" + plain.stdout)


def test_a_python_whose_own_safeload_cannot_start_borrows_this_one(other):
    (other.site / "safeload.py").write_text("raise ValueError('settings of another version')")
    done = cli("run", "--strict", other.python, "-c", "print('ran')")
    assert (done.returncode, done.stdout, done.stderr) == (0, "ran\n", "")


def test_a_python_that_cannot_be_guarded_runs_only_without_strict(other):
    (other.site / "blocker.pth").write_text("import sys; sys.modules['_ctypes'] = None\n")
    done = cli("run", other.python, "-c", "print('ran')")
    (warning,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout, "runs unguarded" in warning) == (0, "ran\n", True)
    done = cli("run", "--strict", other.python, "-c", "print('ran')")
    assert (done.returncode, done.stdout) == (126, "")


@pytest.mark.parametrize(
    ("options", "status"),
    [("-X dev -uI -c 1", 2), ("--check-hash-based-pycs never -S -c 1", 2), ("-WIgnore -c 1 -I", 0)],
)
def test_strict_refuses_the_options_that_keep_the_guard_out(options, status):
    assert cli("run", "--strict", sys.executable, *options.split()).returncode == status


def test_a_tool_takes_the_projects_environment_and_never_checks_its_own(tmp_path):
    tool = Environment(tmp_path / "tool")
    wheel(tool.site, "safeload", "1")
    source = Path(safeload.__file__).parent
    for package in (source, *[Path(each.__file__).parent for each in (msgpack, packaging, psutil)]):
        (tool.site / package.name).symlink_to(package)
    (folder := tmp_path / "project/src").mkdir(parents=True)

    def check():
        code = "from safeload.commands.cli import main; raise SystemExit(main())"
        return command(
            "-c", code, "check", program=[tool.python], cwd=folder, env={"VIRTUAL_ENV": ""}
        )

    assert (check().returncode, "no environment to check" in check().stderr) == (2, True)
    native_wheel(Environment(tmp_path / "project/.venv").site, "fast", ABORTS)
    assert "import fast fails" in check().stdout
