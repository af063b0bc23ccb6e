"""`safeload check` and `doctor` on real wheels, healthy and broken as users break them."""

import json
import os
import shutil
from pathlib import Path

import pytest

import safeload
from support import as_json, command, package

pytestmark = [pytest.mark.linux, pytest.mark.large, pytest.mark.timeout(900)]


def install(site, *sets):
    """Put sets of packages into one folder, each over the others, as pip would."""

    def link(source, target):
        Path(target).unlink(missing_ok=True)
        os.symlink(source, target)

    for name in sets:
        shutil.copytree(package(name), site, copy_function=link, dirs_exist_ok=True)
    return {"PYTHONPATH": site}


def serious(*arguments, env, status=1):
    report = as_json(*arguments, env=env, status=status)
    return [each for each in report["problems"] if each["severity"] != "note"]


def errors(*arguments, **options):
    return [each for each in serious(*arguments, **options) if each["severity"] == "error"]


def test_cuda_torch_and_its_companions_are_healthy():
    assert serious("check", env={"PYTHONPATH": package("torch")}, status=0) == []


def test_many_popular_packages_have_no_error():
    assert errors("check", env={"PYTHONPATH": package("popular")}, status=0) == []


def test_cupy_needs_no_cutensor_and_fits_common_gpus():
    # CuPy finds no wheel on PYTHONPATH, so the system loader must find the toolkit.
    env = {"PYTHONPATH": package("cupy"), "LD_LIBRARY_PATH": package("torch") / "nvidia/cu13/lib"}
    gpus = [f"--gpu={name}" for name in ("T4", "A100", "L4", "H100")]
    assert serious("check", "cupy-cuda13x", *gpus, env=env, status=0) == []


def test_a_conda_environment_is_healthy():
    env = {"PYTHONPATH": Path(safeload.__file__).parents[1]}
    program = [package("conda-python") / "bin/python"]
    done = command("-m", "safeload", "check", "--json", env=env, program=program)
    report = json.loads(done.stdout)
    assert [each for each in report["problems"] if each["severity"] == "error"] == []
    assert {"numpy", "libgcc", "pillow"} <= {each["name"] for each in report["packages"]}


def test_too_old_an_nccl_is_one_problem_with_its_pip_command(tmp_path):
    env = install(tmp_path, "torch", "old-nccl")
    (newer,) = package("torch").glob("nvidia_nccl*")
    shutil.rmtree(tmp_path / newer.name)
    version = newer.name.removesuffix(".dist-info").partition("-")[2]
    for words in (["check", "torch", "nvidia-nccl-cu13"], ["doctor"]):
        found = serious(*words, env=env, status=words != ["doctor"])
        (problem,) = [each for each in found if "nccl" in each["message"]]
        assert f" nvidia-nccl-cu13=={version}" in problem["remedy"]
    assert len(serious("check", "torch", env=env)) == 1


def test_the_other_majors_nccl_is_one_problem(tmp_path):
    env = install(tmp_path, "torch", "nccl12")
    for words in (["check", "torch"], ["doctor"]):
        (problem,) = errors(*words, env=env)
        assert problem["kind"] == "overwritten"
        assert " nvidia-nccl-cu13==" in problem["remedy"]


def test_onnxruntime_over_its_gpu_build_is_one_problem(tmp_path):
    env = install(tmp_path, "onnxruntime-gpu", "onnxruntime")
    (problem,) = serious("check", "onnxruntime", "onnxruntime-gpu", env=env)
    assert (problem["kind"], problem["remedy"].split()[-1]) == (
        "overwritten",
        "onnxruntime-gpu==1.23.2",
    )


@pytest.mark.parametrize("name", ["torchvision", "torchaudio"])
@pytest.mark.parametrize("has_cuda_12", [False, True])  # with it, the fault shows as a symbol
def test_an_extension_for_another_torch_is_one_problem(name, has_cuda_12):
    env = {"PYTHONPATH": os.pathsep.join(map(str, [package("old-torchvision"), package("torch")]))}
    if has_cuda_12:
        env["LD_LIBRARY_PATH"] = package("cuda12") / "nvidia/cuda_runtime/lib"
    (problem,) = errors("check", name, env=env)
    assert " torch==2.5.1\nOr: " in problem["remedy"]
    assert "torch 2.14.1 is installed" in problem["message"]


def test_tensorflow_and_triton_have_an_import_order():
    found = serious("check", env={"PYTHONPATH": package("tensorflow")}, status=0)
    (problem,) = [each for each in found if each["kind"] == "import-order"]
    assert (problem["packages"], problem["remedy"].splitlines()[0]) == (
        ["triton", "tensorflow"],
        "import triton before tensorflow (tried in a child)",
    )
