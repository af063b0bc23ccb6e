"""`safeload doctor`."""

import os

from support import WINDOWS, as_json, cli, file_name, package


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
        "warning nvrtc: a copy was passed over",
        "is empty",
    ):
        assert words in screen


def test_doctor_fails_for_a_library_with_no_usable_copy(tmp_path):
    (tmp_path / file_name("custabilizer")).touch()
    done = cli("doctor", env={"SAFELOAD_PATH": tmp_path})
    assert (done.returncode, "error custabilizer: no usable copy" in done.stdout) == (1, True)


def test_doctor_imports_in_order_until_one_fails(tmp_path):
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
    ]
    assert report["imports"][1]["attempts"][0]["exit_code"] == 3
    assert "ModuleNotFoundError" in cli("doctor", "--import", "nosuchmodule").stdout
    assert "No NVIDIA library" in cli("doctor", "--import", "json").stdout


def test_doctor_shows_what_the_chosen_major_rules_out():
    done = cli("doctor", env={"PYTHONPATH": package("cuda13"), "SAFELOAD_CUDA": 9})
    assert (done.returncode, "CUDA 9 was asked for" in done.stdout) == (1, True)
