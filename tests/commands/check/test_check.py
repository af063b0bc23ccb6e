"""`check_environment` finds each fault once, and is quiet about what works."""

import os
import pickle
import subprocess

import psutil
import pytest

import safeload
from support import (
    HANG,
    PART,
    USES_PART,
    WINDOWS,
    build,
    children,
    extension,
    file_name,
    is_gone,
    is_loaded,
    kinds,
    native_package,
    native_wheel,
    on_exit,
    on_load,
    python,
    script,
    truncate,
    wait_until,
    wheel,
)

linux = pytest.mark.linux
ABORTS = on_load("abort();")
DRIVER = "nvcuda.dll" if WINDOWS else "libcuda.so.1"


def problems(*names):
    return [each for each in safeload.check_environment(names).problems if each.kind != "driver"]


def the_problem(kind, severity, *names):
    found = problems(*names)
    assert kinds(found) == [(kind, severity)], found
    return found[0]


@pytest.mark.quick
def test_a_healthy_package_is_quiet_and_stays_out_of_this_process(site):
    core = native_wheel(site, "fast", version="2.3")
    report = safeload.check_environment("FAST", strict=True)
    assert (report.format, report.ok, report.problems) == (1, True, ())
    ((name, version, (file,)),) = [each.values() for each in report.packages]
    assert (name, version, file["path"]) == ("fast", "2.3", f"fast/{core.name}")
    assert (file["size"], len(file["build_id"]) > 8) == (core.stat().st_size, True)
    assert (is_loaded(core), children(), pickle.loads(pickle.dumps(report))) == (False, [], report)


def test_nvidias_real_wheels_are_healthy(on_path):
    on_path("cuda13")
    names = ["nvidia-cuda-runtime", "nvidia_cuda_nvrtc", "NVIDIA.nvJitLink", "nvidia-cuda-cupti"]
    assert {each.severity for each in problems(*names)} <= {"note"}


@pytest.mark.portable
def test_an_unknown_package_is_an_error_with_a_hint(site):
    native_package(site, "cv2")
    wheel(site, "opencv-python", "4.0", site / "cv2")
    for name, hint in {"cv2": "belongs to opencv-python", "opencv-pyton": "Did you mean"}.items():
        with pytest.raises(ValueError, match=hint):
            safeload.check_environment([name])


@pytest.mark.quick
def test_one_damaged_file_is_one_problem_whatever_it_breaks(site):
    part = build(site / "fast" / file_name("part"), PART)
    extension(site / "fast", "_other", USES_PART, part)
    native_wheel(site, "fast", USES_PART, part)
    native_wheel(site, "user", requires=["fast"])
    (site / "user/__init__.py").write_text("import fast")
    truncate(part)
    for names in (["fast", "user"], ["user"]):
        problem = the_problem("damaged", "error", *names)
        assert (problem.paths, problem.remedy.split()[-1]) == ((str(part),), "fast==1.0")
        assert "also affects user" in problem.message


@linux
def test_a_stripped_file_that_works_is_fine_and_one_that_crashes_is_damaged(site, tmp_path):
    core = native_wheel(site, "fast")
    subprocess.run(["strip", core], check=True)
    assert problems("fast") == []
    core.write_bytes(extension(tmp_path, "_core", ABORTS).read_bytes())
    the_problem("damaged", "error", "fast")


def test_a_file_that_was_shipped_for_another_system_is_fine(site):
    (site / "fast").mkdir()
    (site / "fast" / file_name("other")).write_bytes(b"\xcf\xfa\xed\xfe" + bytes(99))
    native_wheel(site, "fast")
    assert problems("fast") == []


@pytest.mark.portable
def test_a_lost_file_is_one_problem(site):
    native_wheel(site, "fast").unlink()
    assert "fast==1.0" in the_problem("missing-file", "error", "fast").remedy


@pytest.mark.quick
@pytest.mark.portable
def test_two_wheels_that_wrote_one_file_are_one_problem(site):
    for name, source in {"engine-gpu": "int gpu = 1;", "engine": ABORTS}.items():
        wheel(site, name, "1.0", native_package(site, "engine", source).parent)
    problem = the_problem("overwritten", "error", "engine", "engine-gpu")
    assert problem.packages == ("engine", "engine-gpu")
    assert problem.remedy.startswith("uninstall engine, and then restore engine-gpu")
    assert problem.remedy.endswith("engine-gpu==1.0")


@pytest.mark.portable
@pytest.mark.parametrize("fate", ["abort();", "_exit(0);", HANG])
def test_an_import_that_dies_is_charged_to_one_package(site, monkeypatch, fate):
    monkeypatch.setenv("SAFELOAD_TIMEOUT", "4")
    core = native_wheel(site, "fast", on_load(fate))
    native_wheel(site, "user", requires=["fast"])
    (site / "user/__init__.py").write_text("import fast")
    assert the_problem("import-failed", "error", "user", "fast").paths == (str(core),)


@pytest.mark.portable
def test_a_death_in_python_code_is_charged_to_the_required_package(site):
    for name, code in {"base": "import os; os._exit(4)", "user": "import base"}.items():
        native_wheel(site, name, requires=["base"] if name == "user" else [])
        (site / name / "__init__.py").write_text(code)
    assert the_problem("import-failed", "error", "user", "base").packages[0] == "base"


@pytest.mark.portable
def test_an_exception_is_an_error_only_if_native_code_raised_it(site):
    native_wheel(site, "plain")
    (site / "plain/__init__.py").write_text("import nosuchmodule")
    the_problem("import-failed", "note", "plain")
    core = native_wheel(site, "abi", on_init="PyErr_BadArgument(); return 0")
    assert the_problem("import-failed", "error", "abi").paths == (str(core),)


def test_extension_modules_for_another_python_are_an_error(site):
    core = native_package(site, "old")
    core.rename(core.with_name("_core.cp36-win_amd64.pyd" if WINDOWS else "_core.cpython-36m.so"))
    wheel(site, "old", "1.0", site / "old")
    assert "another Python" in the_problem("import-failed", "error", "old").message


@pytest.mark.portable
def test_a_swallowed_failure_counts_unless_it_is_optional_or_cured(site, tmp_path):
    part = build(tmp_path / file_name("part"), PART)
    ops = build(site / "vision" / file_name("ops"), USES_PART, part)
    native_wheel(site, "vision")
    code = f"""
import contextlib, ctypes
for name in ("libabsent.so.1", {str(ops)!r}):
    with contextlib.suppress(OSError): ctypes.CDLL(name)
"""
    (site / "vision/__init__.py").write_text(code)
    assert the_problem("load-failed", "error", "vision").paths == (str(ops), part.name)
    (site / "vision/__init__.py").write_text(f"{code}ctypes.CDLL({str(part)!r}), ctypes.CDLL(name)")
    assert problems("vision") == []


@pytest.mark.quick
@pytest.mark.portable
def test_a_violated_requirement_is_a_warning_or_the_root_of_an_error(site, tmp_path):
    base = build(site / "user" / file_name("base"), "void start(void) {}")
    wheel(site, "base", "2.0", base)
    core = native_package(site, "user", "", base, on_init="start()")
    wheel(site, "user", "1.0", core, core.with_name("__init__.py"), requires=["base<2"])
    assert the_problem("requirement", "warning", "user").packages == ("user", "base")
    assert [safeload.check_environment("user", strict=each).ok for each in (False, True)] == [
        True,
        False,
    ]
    for stem, expected in {"base_cuda": ["error"], "unrelated": ["error", "warning"]}.items():
        gone = build(tmp_path / file_name(stem, 1).replace("base_cuda64", "base64_1_cuda"), PART)
        native_package(site, "user", USES_PART, base, gone, on_init="start()")
        wheel(site, "user", "1.0", core, core.with_name("__init__.py"), requires=["base<2"])
        found = problems("user")
        assert [each.severity for each in found] == expected
        assert ("requires base<2" in found[0].message) == (stem == "base_cuda")


@pytest.mark.portable
@pytest.mark.quick
def test_files_that_no_import_opens_are_notes_unless_they_crash(site, tmp_path):
    outside = [build(tmp_path / name, PART) for name in (file_name("mpi", 999), DRIVER)]
    for number, library in enumerate([*outside, outside[0]]):
        build(site / "fast/plugins" / file_name(f"plugin{number}"), USES_PART, library)
    sibling = build(site / "fast/z" / file_name("sibling"), PART)
    build(site / "fast/a" / file_name("needy"), USES_PART, sibling)
    native_wheel(site, "fast")
    report = safeload.check_environment("fast", strict=True)
    assert (report.ok, {each.severity for each in report.problems}) == (True, {"note"})
    assert "needy" not in str(report.problems)

    lazy = extension(site / "fast", "_lazy", ABORTS)
    wheel(site, "fast", "1.0", site / "fast")
    assert [each.paths for each in problems("fast") if each.severity == "error"] == [(str(lazy),)]


@linux
def test_a_wheel_of_libraries_gets_its_dependencies_from_other_wheels(site):
    wheel(site, "parts", "1.0", part := build(site / "parts" / file_name("part"), PART))
    wheel(site, "solver", "1.0", build(site / "solver" / file_name("solver"), USES_PART, part))
    assert problems("solver") == []


@pytest.mark.portable
def test_a_sound_file_is_not_blamed_when_its_package_cannot_be_imported_again(site, tmp_path):
    faulty = build(site / "fast" / file_name("a"), ABORTS)
    sound = build(site / "fast" / file_name("sound"), PART)
    native_wheel(site, "fast")
    # The faulty file ends the first process, which leaves a stale lock for the second.
    (site / "fast/__init__.py").write_text(
        f"import os\nlock = {str(tmp_path / 'lock')!r}\n"
        "if os.path.exists(lock): os.abort()\n"
        "open(lock, 'w').close()\n"
    )
    blamed = {path for each in problems("fast") for path in each.paths}
    assert (str(faulty) in blamed, str(sound) in blamed) == (True, False)


@linux
def test_an_import_that_lacks_only_the_driver_is_a_note(site, tmp_path):
    if safeload.find("cuda"):
        pytest.skip("this machine has the driver")
    native_wheel(site, "gpu", USES_PART, build(tmp_path / DRIVER, PART))
    the_problem("load-failed", "note", "gpu")


@pytest.mark.portable
@pytest.mark.parametrize("source", [on_load('chdir("/");'), on_exit("abort();")])
def test_a_hazard_is_one_warning(site, source):
    native_wheel(site, "fast", source)
    native_wheel(site, "user", requires=["fast"])
    (site / "user/__init__.py").write_text("import fast")
    assert the_problem("hazard", "warning", "user", "fast").packages[0] == "fast"


@pytest.mark.portable
@pytest.mark.parametrize("first", ["a", "z"])
def test_an_order_of_imports_that_fails_is_found(site, first):
    state = "int flag; int is_set(void) { return flag; } void set(void) { flag = 1; }"
    for name, on_init in {first: "set()", "fussy": "if (is_set()) abort()"}.items():
        native_wheel(
            site, name, "", build(site / name / file_name("state"), state), on_init=on_init
        )
    native_wheel(site, "other")
    problem = the_problem("import-order", "warning", first, "fussy", "other")
    assert (problem.packages, problem.remedy.splitlines()[0]) == (
        ("fussy", first),
        f"import fussy before {first} (tried in a child)",
    )


@pytest.mark.portable
def test_the_culprit_is_found_where_an_init_function_runs_between_two_loads(site):
    state = "int flag, is_late; int is_set(void) { return flag; }"
    state += "void set(void) { flag = !is_late; } void settle(void) { is_late = 1; }"
    for name, source, on_init in (
        ("a", "", "set()"),
        *[(name, on_load("settle();"), "") for name in "bcde"],
        ("fussy", "", "if (is_set()) abort()"),
    ):
        library = build(site / name / file_name("state"), state)
        native_wheel(site, name, source, library, on_init=on_init)
    problem = the_problem("import-order", "warning", *"abcde", "fussy")
    assert (problem.packages, problem.remedy.splitlines()[0]) == (
        ("fussy", "a"),
        "import fussy before a (tried in a child)",
    )


@linux
def test_the_rules_of_conflicts_apply(site):
    for name in ("one", "two"):
        library = build(site / name / "libshared.so.1")
        native_wheel(site, name)
        (site / name / "__init__.py").write_text(f"import ctypes; ctypes.CDLL({str(library)!r})")
    assert set(the_problem("duplicate", "warning", "one", "two").packages) == {"one", "two"}


@pytest.mark.portable
def test_a_name_with_capitals_is_not_taken_for_a_renamed_copy(site):
    for name in ("one", "two"):
        library = build(site / name / file_name("Shared"))
        native_wheel(site, name)
        (site / name / "__init__.py").write_text(f"import ctypes; ctypes.CDLL({str(library)!r})")
    assert set(the_problem("duplicate", "warning", "one", "two").packages) == {"one", "two"}


@linux
def test_a_copy_that_a_wheel_has_renamed_is_only_a_note(site):
    for name, file in (("one", "libshared.so.1"), ("two", "libshared.0123abcd.so.1")):
        library = build(site / name / "libshared.so.1").rename(site / name / file)
        native_wheel(site, name)
        (site / name / "__init__.py").write_text(f"import ctypes; ctypes.CDLL({str(library)!r})")
    assert the_problem("duplicate", "note", "one", "two").remedy == ""


@linux
def test_extension_modules_with_one_soname_are_only_a_note(site):
    for name in ("one", "two"):
        source = "void *PyInit_libcompiler(void) { return 0; }"
        library = build(site / name / "libcompiler.so", source)
        native_wheel(site, name)
        (site / name / "__init__.py").write_text(f"import ctypes; ctypes.CDLL({str(library)!r})")
    assert the_problem("duplicate", "note", "one", "two").remedy == ""


@linux
def test_a_daemon_that_an_import_starts_is_ended(site, tmp_path):
    native_wheel(site, "server")
    command = f"sleep 999 > /dev/null 2>&1 & echo $! >> {tmp_path / 'pids'}"
    code = f"import subprocess; subprocess.run({command!r}, shell=True, start_new_session=True)"
    (site / "server/__init__.py").write_text(code)
    assert problems("server") == []
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        wait_until(lambda pid=pid: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


def test_the_machine_names_no_user_and_no_other_variable(site, monkeypatch):
    native_wheel(site, "fast")
    monkeypatch.setenv("CUDA_HOME", os.path.expanduser(os.path.join("~", "cuda")))
    monkeypatch.setenv("LD_SDK_KEY", "secret")
    machine = safeload.check_environment("fast").machine
    assert machine["variables"]["CUDA_HOME"] == os.path.join("~", "cuda")
    assert ("secret" in str(machine), machine["safeload"]) == (False, safeload.__version__)
    assert machine["features"]


@linux
def test_each_dask_worker_returns_its_report(site):
    native_wheel(site, "fast", ABORTS)
    said = python(script("dask_reports"), "fast", env={"PYTHONPATH": site})
    assert said == str([["import-failed"]] * 2)


@pytest.mark.portable
def test_three_wheels_that_overlap_are_one_problem(site):
    for number, name in enumerate(["cv", "cv-contrib", "cv-headless"]):
        files = [native_package(site, "cv2", f"int n = {number};"), site / "cv2/__init__.py"]
        if name != "cv-headless":
            files.append(build(site / "cv2" / file_name("qt"), f"int n = {number};"))
        wheel(site, name, "1.0", *files)
    assert len(the_problem("overwritten", "error", "cv", "cv-headless").packages) == 3


def test_an_extension_for_another_processor_is_a_warning(site):
    lazy = extension(site / "fast", "_lazy")
    data = bytearray(lazy.read_bytes())
    machine = int.from_bytes(data[0x3C:0x40], "little") + 4 if WINDOWS else 18
    data[machine] ^= 0x0F
    lazy.write_bytes(data)
    native_wheel(site, "fast")
    assert "this processor" in the_problem("load-failed", "warning", "fast").remedy


@pytest.mark.portable
def test_an_import_that_calls_sys_exit_is_only_a_note(site):
    native_wheel(site, "fussy")
    (site / "fussy/__init__.py").write_text("import sys; sys.exit('needs a config')")
    assert "needs a config" in the_problem("import-failed", "note", "fussy").message


@pytest.mark.portable
def test_an_exception_that_cannot_be_printed_is_still_reported(site):
    source = "class Mute(Exception):\n    __str__ = None\nraise Mute"
    native_wheel(site, "mute")
    (site / "mute/__init__.py").write_text(source)
    assert "raises Mute: <unprintable>" in the_problem("import-failed", "note", "mute").message


@linux
def test_the_report_names_no_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", "/home/al")
    monkeypatch.setenv("CUDA_HOME", "/home/al/a /home/al:/home/alex:/x/home/al/b")
    variables = safeload.check_environment("psutil").machine["variables"]
    assert variables["CUDA_HOME"] == "~/a ~:/home/alex:/x/home/al/b"


def test_a_script_that_mentions_no_native_code_is_not_run(site, runs):
    (site / "utils.py").write_text("import ctypes, os\nos.abort()\nctypes.CDLL('libc.so.6')")
    (site / "reset_db.py").write_text(f"open({str(runs)!r}, 'w')")
    wheel(site, "project", "1.0", site / "utils.py", site / "reset_db.py")
    problem, *_ = safeload.check_environment("project").problems
    assert ("import utils" in problem.message, runs.exists()) == (True, False)
