"""`safeload doctor`."""

import os

import pytest

from support import WINDOWS, as_json, build, cli, file_name, install, native_wheel, on_exit, package


@pytest.mark.portable
def test_doctor_shows_chosen_shadowed_and_broken_copies(tmp_path):
    (tmp_path / file_name("nvrtc", 13)).touch()
    path = os.pathsep.join(map(str, [package("cuda13"), package("cuda12")]))
    env = {"PYTHONPATH": path, "SAFELOAD_PATH": tmp_path}
    report = as_json("doctor", env=env)
    nvrtc = next(each for each in report["libraries"] if each["name"] == "nvrtc")
    assert (nvrtc["ok"], nvrtc["cuda"], nvrtc["package"]) == (True, 13, "nvidia-cuda-nvrtc")
    assert nvrtc["shadowed"][0]["cuda"] == 12
    screen = cli("doctor", env=env).stdout
    for words in (
        "Shadowed copies:",
        "Driver:",
        "warning bad-file: a copy of nvrtc was passed over",
        "is empty",
    ):
        assert words in screen


@pytest.mark.quick
def test_doctor_fails_for_a_library_with_no_usable_copy(tmp_path):
    (tmp_path / file_name("custabilizer")).touch()
    done = cli("doctor", env={"SAFELOAD_PATH": tmp_path})
    assert (done.returncode, "error bad-file: custabilizer does not load" in done.stdout) == (
        1,
        True,
    )


@pytest.mark.portable
def test_doctor_imports_in_order_and_goes_on_after_a_failure(tmp_path):
    cudart = next(package("cuda13").rglob("cudart*.dll" if WINDOWS else "libcudart.so*"))
    (tmp_path / "fine.py").write_text(
        f"import ctypes; print('noise'); ctypes.CDLL({str(cudart)!r})"
    )
    (tmp_path / "fatal.py").write_text("import os; os._exit(3)")
    env = {"PYTHONPATH": tmp_path}
    assert [
        each["name"] for each in as_json("doctor", "--import", "fine", env=env)["libraries"]
    ] == ["cudart"]
    report = as_json(
        "doctor", "--import", "fine", "--import", "fatal", "--import", "os", env=env, status=1
    )
    assert [(each["module"], each["ok"]) for each in report["imports"]] == [
        ("fine", True),
        ("fatal", False),
        ("os", True),
    ]
    assert [each["name"] for each in report["libraries"]] == ["cudart"]
    assert report["imports"][1]["attempts"][0]["exit_code"] == 3
    assert "ModuleNotFoundError" in cli("doctor", "--import", "nosuchmodule").stdout
    assert "No NVIDIA library" in cli("doctor", "--import", "json").stdout


@pytest.mark.portable
def test_doctor_shows_what_the_chosen_major_rules_out():
    done = cli("doctor", env={"PYTHONPATH": package("cuda13"), "SAFELOAD_CUDA": 9})
    assert (done.returncode, "CUDA 9 was asked for" in done.stdout) == (1, True)


@pytest.mark.portable
def test_doctor_keeps_a_packages_advice_and_output(tmp_path):
    (tmp_path / "fussy.py").write_text(
        "import ctypes; print('looking for a backend')\n"
        "try: ctypes.CDLL('libbackend.so.3')\n"
        "except OSError: pass\n"
        "raise ImportError('no backend\\nRead INSTALL.txt')"
    )
    screen = cli("doctor", "--import", "fussy", env={"PYTHONPATH": tmp_path}).stdout
    for words in ("no backend", "Read INSTALL.txt", "looking for a", "needs libbackend.so.3"):
        assert words in screen


@pytest.mark.portable
def test_doctor_names_the_import_that_spoils_the_exit(tmp_path):
    library = build(tmp_path / file_name("late"), on_exit("abort();"))
    (tmp_path / "late.py").write_text(f"import ctypes; ctypes.CDLL({str(library)!r})")
    imports = ["--import", "json", "--import", "late", "--import", "csv"]
    (problem,) = as_json("doctor", *imports, env={"PYTHONPATH": tmp_path})["problems"]
    assert (problem["kind"], problem["severity"]) == ("hazard", "warning")
    assert (problem["paths"], "import late" in problem["message"]) == ([str(library)], True)


@pytest.mark.portable
def test_doctor_compares_nvidias_wheels_with_their_records(tmp_path):
    lost = install(tmp_path, "nccl", 12, "2.1", 2)
    native_wheel(tmp_path, "trainer", requires=["nvidia-nccl-cu12>=2.2"])
    lost.unlink()
    problems = as_json("doctor", env={"PYTHONPATH": tmp_path}, status=1)["problems"]
    assert {"missing-file", "requirement"} <= {each["kind"] for each in problems}


@pytest.mark.linux
def test_doctor_warns_of_what_would_not_work_together():
    env = {"PYTHONPATH": os.pathsep.join(map(str, [package("nvrtc13.0"), package("cuda13")]))}
    (headers,) = [
        each for each in as_json("doctor", env=env)["problems"] if each["kind"] == "mixed-release"
    ]
    assert (headers["severity"], "headers of CUDA 13.5" in headers["message"]) == ("warning", True)
    same = as_json("doctor", env={"PYTHONPATH": package("cuda13")})["problems"]
    assert "mixed-release" not in [each["kind"] for each in same]


@pytest.mark.quick
@pytest.mark.portable
def test_doctor_gives_the_warnings_of_conflicts(tmp_path):
    install(tmp_path, "nvrtc", 12, "12.9"), install(tmp_path, "nvJitLink", 12, "12.1")
    problems = as_json("doctor", env={"PYTHONPATH": tmp_path})["problems"]
    assert ("too-old", "warning") in [(each["kind"], each["severity"]) for each in problems]
