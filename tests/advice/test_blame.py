"""The right party is named, and the evidence is shown."""

import json
import sys

import pytest

from support import (
    PART,
    USES_PART,
    as_json,
    build,
    cli,
    command,
    extension,
    failure,
    file_name,
    native_wheel,
    on_load,
    wheel,
)

pytestmark = pytest.mark.linux


def problem_of(site, *words, status=1, **variables):
    report = as_json(
        "check", *words, status=status, env={"PYTHONPATH": site, **variables}, cwd=site
    )
    (problem,) = report["problems"]
    return problem


@pytest.mark.parametrize(
    ("version", "requires"), [("2.8+cu128", []), ("2.8", ["nvidia-cublas-cu12==12.8"])]
)
def test_a_build_for_another_kind_of_gpu_is_the_cause(site, tmp_path, version, requires):
    native_wheel(site, "tensor", version=version, requires=requires)
    hip = build(tmp_path / "libamdhip64.so.6")
    native_wheel(site, "vision", "", hip, version="0.23+rocm6.4", requires=["tensor"])
    problem = problem_of(site, "vision")
    assert f"is a rocm build, and tensor {version} is a cu12 build" in problem["message"]
    assert problem["remedy"].startswith("install the cu12 build of vision")


def test_a_project_is_named_instead_of_its_files(site, tmp_path):
    parts = [build(tmp_path / f"lib{name}.so.60") for name in ("avutil", "avcodec", "swscale")]
    native_wheel(site, "player", "", *parts)
    problem = problem_of(site, "player")
    assert "needs FFmpeg (libavutil.so.60 and 2 more)" in problem["message"]
    assert problem["remedy"].startswith("install ffmpeg ")


@pytest.mark.safeload
def test_a_violated_requirement_of_condas_picks_the_suspect(tmp_path):
    def record(name, version, file, depends=()):
        fields = {
            "name": name,
            "version": version,
            "files": [f"lib/{file.name}"],
            "depends": depends,
        }
        (tmp_path / "conda-meta").mkdir(exist_ok=True)
        (tmp_path / f"conda-meta/{name}-{version}-0.json").write_text(json.dumps(fields))

    libraries = [build(tmp_path / "lib" / file_name(name)) for name in ("fine", "old")]
    user = build(tmp_path / "lib/libuser.so", USES_PART, *libraries, flags=["-Wl,-rpath,$ORIGIN"])
    record("fine", "2.0", libraries[0]), record("old", "1.2", libraries[1])
    record("user", "1.0", user, ["fine >=1,<3.0a0", "old >=1.5,<2.0a0 h0_*", "__glibc >=2.17"])
    text = str(failure(user))
    assert f"defines: {libraries[1]} " in text
    assert "user 1.0 requires old<2.0a0,>=1.5, and old 1.2 is installed" in text


def test_of_two_owners_the_one_whose_file_works_is_kept(site):
    part = build(site / "store" / file_name("part"), PART)
    wheel(site, "store-lib", "5.0", part)
    native_wheel(site, "ledger", USES_PART, part)
    wheel(site, "store-tools", "3.0", build(part))
    problem = problem_of(site, "ledger", LD_LIBRARY_PATH=part.parent)
    assert problem["remedy"].startswith("uninstall store-tools, and then restore store-lib")


def test_a_standard_extension_that_python_lacks(site):
    (site / "sitecustomize.py").write_text("import sys; sys.modules.pop('_lzma', 0)")
    native_wheel(site, "unpacker")
    (site / "unpacker/__init__.py").write_text(
        "raise ModuleNotFoundError(\"No module named '_lzma'\", name='_lzma')"
    )
    assert "liblzma" in problem_of(site, "unpacker")["message"]
    done = cli("explain", sys.executable, "-c", "import unpacker", cwd=site)
    assert "built on liblzma" in done.stderr


def test_a_library_that_gives_up_under_a_limit_is_quoted_and_cured(site):
    gives_up = 'if (!getenv("OMP_NUM_THREADS")) { fputs("no thread", stderr); raise(SIGINT); }'
    native_wheel(site, "algebra", "#include <signal.h>\n" + on_load(gives_up))
    limited = "sh", "-c", 'ulimit -v 8000000; exec "$@"', "-", sys.executable
    done = command("-m", "safeload", "check", "algebra", program=limited, cwd=site)
    assert done.returncode == 1
    assert all(
        each in done.stdout
        for each in ("no thread", "MiB on its address space", "OMP_NUM_THREADS=1")
    )
    words = "-m", "safeload", "explain", "--try-fixes", sys.executable, "-c", "import algebra"
    text = command(*words, program=limited, cwd=site).stderr
    assert ("MiB on its address space" in text, "succeeded):\n      OMP_NUM_THREADS=1" in text) == (
        True,
        True,
    )


def test_an_import_that_was_asked_for_must_work(site):
    native_wheel(site, "fast")
    (site / "app.py").write_text("import no_such_package")
    assert problem_of(site, "fast", "--import", "app")["severity"] == "error"


def test_a_package_that_must_follow_its_user_is_fully_checked(site):
    native_wheel(site, "db_binary")
    (site / "db_binary/__init__.py").write_text(
        "import sys\nif 'db' not in sys.modules: raise ImportError('import db first')"
    )
    (site / "db.py").write_text("import db_binary")
    wheel(site, "db", "1.0", site / "db.py", requires=['db-binary; extra == "binary"'])
    assert as_json("check", "db-binary", cwd=site)["problems"] == []


def test_a_plug_in_that_needs_its_core_set_up_is_only_a_note(site):
    core = build(site / "pack/libcore.so", "int *table;")
    source = "extern int *table;" + on_load("*table = 1;")
    build(site / "pack/libplug.so", source, core, flags=["-Wl,-rpath,$ORIGIN"])
    wheel(site, "pack", "1.0", site / "pack")
    problem = problem_of(site, "pack", "--strict", status=0)
    assert (problem["severity"], problem["remedy"]) == ("note", "")


def test_check_takes_a_timeout(site):
    native_wheel(site, "slow", on_load("sleep(60);"))
    problem = problem_of(site, "slow", "--timeout", 2)
    assert "hung for 2 s" in problem["message"]
    assert problem["remedy"] == "if it is only slow, raise the timeout"


def test_the_name_for_this_system_is_blamed_although_others_are_tried_later(site):
    (site / "audio.py").write_text(
        "import ctypes.util\n"
        "if not any(ctypes.util.find_library(each) for each in ['sniff', 'bin/sniff.dll', 'lib/libsniff.dylib']):\n"
        "    raise OSError('not found')"
    )
    wheel(site, "audio", "1.0", site / "audio.py")
    assert "needs libsniff.so," in problem_of(site, "audio")["message"]


def test_explain_finds_a_top_level_extension_whose_init_imports_another(site):
    native_wheel(site, "tree")
    declarations = "void *PyImport_ImportModule(char *), *PyErr_NoMemory(void);"
    refusal = 'PyImport_ImportModule("tree"); return PyErr_NoMemory()'
    wheel(site, "signer", "1.0", extension(site, "signer", declarations, on_init=refusal))
    done = cli("explain", sys.executable, "-c", "import signer", cwd=site)
    assert "Fix: upgrade signer and tree together" in done.stderr


def test_explain_diagnoses_a_standard_extension_that_does_not_load(tmp_path):
    (folder := tmp_path / "lib-dynload").mkdir()
    extension(folder, "_store", USES_PART)
    done = cli("explain", sys.executable, "-c", "import _store", env={"PYTHONPATH": folder})
    assert "needs part, which is not defined" in done.stderr
