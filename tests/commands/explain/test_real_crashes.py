"""`safeload explain` on real packages."""

import os

import pytest

from support import package

pytestmark = [pytest.mark.linux, pytest.mark.large]


def test_triton_after_tensorflow(explain):
    crash = explain.run("import tensorflow, triton", PYTHONPATH=package("tensorflow")).crash
    assert (crash["phase"], crash["package"]) == ("loading", "triton")
    assert explain.fix.startswith("import triton before tensorflow")
    assert "libtensorflow_framework" in explain.text


def test_lightgbm_after_a_fork(explain):
    code = """
        import lightgbm, numpy
        def train():
            rows = numpy.random.rand(2000, 10)
            lightgbm.train({"verbose": -1, "num_threads": 2}, lightgbm.Dataset(rows, rows[:, 0]), 5)
        train()
        os.wait() if os.fork() else train()
    """
    explain.run(code, "--timeout", 25, PYTHONPATH=package("popular"))
    assert ("lib_lightgbm.so" in explain.text, "'spawn'" in explain.fix) == (True, True)


def test_onnxruntime_falls_back_to_the_processor(explain):
    code = """
        import onnxruntime, onnxruntime.datasets
        model = onnxruntime.datasets.get_example("sigmoid.onnx")
        onnxruntime.InferenceSession(model, providers=["CUDAExecutionProvider"])
    """
    explain.run(
        code,
        PYTHONPATH=os.pathsep.join(str(package(each)) for each in ("onnxruntime-gpu", "all12")),
    )
    assert (explain.status, "nvidia/cudnn/lib" in explain.fix) == (0, True)


def test_torch_is_healthy(explain):
    explain.run("import torch", PYTHONPATH=package("torch"))
    assert (explain.status, len(explain.text.splitlines())) == (0, 1)


def test_a_crash_in_a_worker_of_pytorchs_data_loader(explain):
    explain.engine("void go(void) { *(volatile int *)0 = 1; }")
    code = """
        import torch
        list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda _: library().go()))
    """
    crash = explain.run(code, PYTHONPATH=f"{explain.site}:{package('torch')}").crash
    assert (crash["package"], crash["native"][0]["symbol"]) == ("engine", "go")
