"""Culprits and conflicts among TensorFlow, Triton, PyTorch and whole toolkits."""

import os

import pytest

import safeload
from support import cli, conflicts_of, failure, kinds, package, preload

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@linux
@pytest.mark.large
class TestRealPackages:
    def test_tensorflow_is_blamed_for_tritons_crash(self, on_path):
        on_path("tensorflow")
        import tensorflow  # noqa: F401

        with pytest.raises(safeload.UnsafeImportError) as caught:
            safeload.import_module("triton")
        for error in (caught.value, failure(package("tensorflow") / "triton/_C/libtriton.so")):
            assert "libtensorflow" in os.path.basename(error.attempts[0].culprit)

    def test_doctor_says_the_same_and_its_remedy_works(self):
        env = {"PYTHONPATH": package("tensorflow")}
        done = cli("doctor", "--import", "tensorflow", "--import", "triton", env=env)
        assert done.returncode == 1
        assert "Fix: import triton before tensorflow " in done.stdout
        assert "libtensorflow" in done.stdout
        assert (
            cli("doctor", "--import", "triton", "--import", "tensorflow", env=env).returncode == 0
        )

    def test_cublas_12_1_over_cublaslt_12_9_is_a_mixed_release(self):
        files = [package("all12") / "nvidia/cublas/lib/libcublasLt.so.12"]
        files.append(package("old12") / "nvidia/cublas/lib/libcublas.so.12")
        list(map(preload, files))
        assert (
            kinds(safeload.conflicts())
            == kinds(conflicts_of(*files))
            == [("mixed-release", "error")]
        )

    def test_sqlite_has_no_hazard_beside_torch(self, on_path):
        on_path("torch")
        __import__("torch")
        sqlite = safeload.load("sqlite3", strict=True)
        assert (sqlite.reused, sqlite.attempts[0].hazards) == (False, ())

    def test_no_false_alarm_with_torch(self, on_path):
        on_path("torch")
        for name in ("torch", "scipy.linalg", "sklearn.cluster"):
            __import__(name)
        assert [c for c in safeload.conflicts() if c.severity == "error"] == []
        cublas = safeload.load("cublas")
        assert cublas.reused
        assert cublas.path.startswith(str(package("torch")))
        assert safeload.load("sqlite3").cdll.sqlite3_libversion_number() > 3_000_000
        assert safeload.import_module("pyarrow").array([1]).to_pylist() == [1]
