"""The guard among real packages and servers."""

import ctypes
import os
import re
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import pytest

import safeload
from support import cli, command, package, script

pytestmark = [pytest.mark.linux, pytest.mark.large, pytest.mark.timeout(1200)]

POPULAR = [
    "aiohttp",
    "bcrypt",
    "cryptography.hazmat.primitives.hashes",
    "cv2",
    "duckdb",
    "grpc",
    "h5py",
    "jax.numpy",
    "lightgbm",
    "lxml.etree",
    "matplotlib.pyplot",
    "nacl.bindings",
    "numba",
    "numpy",
    "onnxruntime",
    "orjson",
    "pandas",
    "PIL.Image",
    "polars",
    "psycopg2",
    "pyarrow",
    "pydantic_core",
    "PySide6.QtCore",
    "regex",
    "safetensors",
    "scipy.stats",
    "shapely",
    "sklearn.ensemble",
    "soundfile",
    "tokenizers",
    "uvloop",
    "zmq",
    "zstandard",
]
IMPORTS = """
import os, sys
for name in sys.argv[1:]:
    __import__(name)
with open("/proc/self/maps") as maps:
    print(*sorted({word for word in maps.read().split() if ".so" in word and "/packages/" in word}))
"""


def plain_and_guarded(*arguments, packages, cwd=None):
    options = {"env": {"PYTHONPATH": os.pathsep.join(map(str, map(package, packages)))}, "cwd": cwd}
    plain = command(*arguments, **options)
    guarded = cli("run", "--strict", sys.executable, *arguments, **options)
    assert (plain.returncode, guarded.returncode) == (0, 0), guarded.stdout + guarded.stderr
    return plain, guarded


@pytest.mark.parametrize(
    ("packages", "names"),
    [
        *[(["popular"], [name]) for name in POPULAR],
        (["popular"], POPULAR),
        (["torch"], ["torch"]),
        (["tensorflow"], ["tensorflow"]),
        (["tensorflow"], ["triton", "tensorflow"]),
    ],
    ids=lambda value: value[0] if len(value) == 1 else "several",
)
def test_a_popular_package_loads_the_same_files_and_raises_no_alarm(packages, names):
    plain, guarded = plain_and_guarded("-c", IMPORTS, *names, packages=packages)
    assert guarded.stdout == plain.stdout != "\n"
    assert len(guarded.stderr.splitlines()) == len(plain.stderr.splitlines()), guarded.stderr


@pytest.mark.parametrize(
    "suites",
    [
        ["numpy.fft", "numpy.tests.test_ctypeslib", "numpy.random.tests.test_direct"],
        ["scipy._lib.tests.test_ccallback", "scipy.ndimage.tests.test_c_api", "scipy.cluster"],
    ],
    ids=["numpy", "scipy"],
)
def test_a_projects_own_tests_have_the_same_results(suites, tmp_path):
    arguments = "-m", "pytest", "-p", "no:cacheprovider", "-rA", "--pyargs", *suites
    plain, guarded = [
        re.findall(r"^(?:PASSED|SKIPPED|XFAIL) .*", done.stdout, re.MULTILINE)
        for done in plain_and_guarded(*arguments, packages=["popular"], cwd=tmp_path)
    ]
    assert (guarded, len(plain) > 100) == (plain, True)


def test_an_unchanged_program_survives_triton_after_tensorflow():
    code = "import tensorflow\ntry: import triton\nexcept ImportError as error: print(error)"
    env = {"PYTHONPATH": package("tensorflow")}
    assert command("-c", code, env=env).returncode < 0
    done = cli("run", sys.executable, "-c", code, env=env)
    assert (done.returncode, "Fix: import triton before tensorflow " in done.stdout) == (0, True)


@pytest.mark.safeload
@pytest.mark.parametrize("is_guarded", [False, True])
def test_onnxruntimes_cuda_provider_loads_after_its_import(on_path, is_guarded):
    on_path("onnxruntime-gpu", "all12")
    __import__("onnxruntime")
    provider = package("onnxruntime-gpu") / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    if is_guarded:
        with safeload.guard(strict=True):
            for name in ("cublasLt", "cublas", "nvrtc", "curand", "cufft", "cudart", "cudnn"):
                ctypes.CDLL(safeload.find(name, cuda=12)[0].path)
            assert ctypes.CDLL(provider).GetProvider
    else:
        assert safeload.load(provider).cdll.GetProvider


@pytest.mark.parametrize(
    "server",
    [
        "uvicorn --fd {} parser_service:app",
        "gunicorn --preload -w 2 -k uvicorn.workers.UvicornWorker -b fd://{} parser_service:app",
    ],
    ids=["uvicorn", "gunicorn"],
)
def test_a_service_outlives_a_truncated_library(server, tmp_path):
    shutil.copy(script("parser_service"), tmp_path)
    for folder in (*package("service").glob("libclang-*"), package("service") / "clang"):
        shutil.copytree(folder, tmp_path / folder.name)
    libclang = tmp_path / "clang/native/libclang.so"
    os.truncate(libclang, 1 << 20)

    with socket.create_server(("127.0.0.1", 0)) as listener, (tmp_path / "log").open("w") as log:
        program = [sys.executable, "-m", *server.format(listener.fileno()).split()]
        process = subprocess.Popen(
            [sys.executable, "-m", "safeload", "run", *program],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(package("service")), "HOME": str(tmp_path)},
            pass_fds=[listener.fileno()],
            stderr=log,
        )
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            get = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            for _ in range(3):
                with pytest.raises(urllib.error.HTTPError, match="500"):
                    get(f"{url}/parse", timeout=60)
                assert get(f"{url}/health", timeout=60).read() == b'"fine"'
        finally:
            process.terminate()
            process.wait()
    said = (tmp_path / "log").read_text()
    assert re.search(f"{re.escape(str(libclang))}.* is truncated.*Fix: .*pip .* libclang==", said)
    assert "SIGBUS" not in said
