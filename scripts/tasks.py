"""Sets up what the project's scripts need under .work/, and runs them. Standard library only.

tasks.py run [ARGUMENTS]          the demonstration, or the safeload command
tasks.py test [--large] [PYTEST]  the test suite
tasks.py test --quick [PYTEST]    a selection from every file of it
tasks.py test-lowest [PYTEST]     the core tests, on the lowest declared versions
tasks.py lint                     ruff, and mypy for Linux and for Windows
tasks.py benchmark | soak [explain]
tasks.py windows-packages FOLDER PYTHON_VERSION   for scripts/test-wine
"""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / ".work"
PACKAGES = WORK / "packages"

_SMALL = ("cuda-runtime", "cuda-nvrtc", "nvjitlink")
# Each set goes into a folder of its own, which a test puts on sys.path.
SMALL = {
    "cuda13": [f"nvidia-{name}==13.5.*" for name in (*_SMALL, "cuda-cupti")],
    "cuda12": [f"nvidia-{name}-cu12==12.9.*" for name in (*_SMALL, "cuda-cupti")],
    "peer": ["--ignore-requires-python", "cuda-pathfinder==1.10.2"],  # it asks for 3.11
}
INTEL = ["--no-deps", "mkl==2026.2.2", "tbb==2023.2.0", "intel-openmp==2026.2.1"]
SMALL_LINUX = {
    "nvrtc13.0": ["nvidia-cuda-nvrtc==13.0.88"],
    **{f"peer{each}": [f"cuda-pathfinder=={each}.*"] for each in ("1.1", "1.3")},
    **{f"pytest{each}": [f"pytest=={each}.*"] for each in (6, 7)},
    "bindings": ["--no-deps", "cuda-bindings==13.*"],
    "uv": ["uv"],
}
LARGE = {
    "all13": ["cuda-toolkit[all]==13.5.*", "nvidia-cudnn-cu13==9.29.*", "cutensor-cu13"],
    "products13": ["--no-deps", "nvidia-cudss-cu13", "custatevec-cu13", "nvidia-libmathdx-cu13"],
    "all12": ["cuda-toolkit[all]==12.9.*", "nvidia-cudnn-cu12==9.29.*", "cutensor-cu12"],
    "cublasmp": ["--no-deps", "nvidia-cublasmp-cu13", "nvidia-nccl-cu13"],
    "old12": [
        *("--no-deps", "nvidia-nvjitlink-cu12==12.1.105", "nvidia-cuda-runtime-cu12==12.1.105"),
        *("nvidia-cublas-cu12==12.1.3.1", "nvidia-cudnn-cu12==9.1.0.70"),
    ],
    "tensorflow": ["tensorflow==2.21.0", "triton==3.7.1"],
    "torch": ["torch==2.14.1", "scipy", "scikit-learn", "pyarrow"],
    "popular": [  # beside the two sets above
        *("jax", "opencv-python-headless", "pandas", "polars", "PySide6-Essentials", "grpcio"),
        *("cryptography", "numba", "lxml", "pillow", "matplotlib", "h5py", "psycopg2-binary"),
        *("pyzmq", "orjson", "pydantic", "regex", "tokenizers", "safetensors", "shapely"),
        *("duckdb", "zstandard", "bcrypt", "pynacl", "aiohttp", "uvloop", "soundfile", "lightgbm"),
        *("onnxruntime", "scipy", "scikit-learn", "pyarrow", "hypothesis"),
    ],
    "onnxruntime-gpu": ["onnxruntime-gpu==1.23.2"],
    "onnxruntime": ["--no-deps", "onnxruntime==1.23.2"],
    "old-torchvision": ["--no-deps", "torchvision==0.20.1", "torchaudio==2.5.1", "pillow"],
    "old-nccl": ["nvidia-nccl-cu13==2.27.7"],
    "nccl12": ["nvidia-nccl-cu12==2.27.7"],
    "cupy": ["cupy-cuda13x", "cuda-pathfinder==1.10.2"],
    "ucx": ["--no-deps", "libucx-cu12==1.22.0"],
    "service": ["fastapi", "uvicorn", "libclang"],
}
LARGE_WINDOWS = {"math13": ["nvidia-cublas==13.*", "nvidia-cudnn-cu13==9.*"]}
CONDA = ["cuda-version=12.9", "cuda-libraries-dev", "cuda-nvcc-tools", "cuda-nvvm-impl"]
CONDA += ["cuda-cupti-dev", "cuda-cudart-static", "cuda-cccl", "cutensor", "tbb"]
CONDA_DRIVER = ["cuda-compat-impl=595.45.04"]  # a real libcuda, which loads without a GPU
CONDA_PYTHON = ["python=3.12", "numpy", "scipy", "pillow", "pyarrow-core"]
CONDA_PYTHON += ["psutil", "packaging", "cloudpickle", "msgpack-python"]
OLD_HEADERS = ["python=3.12.3"]  # built with kernel headers that lack CLOCK_BOOTTIME and O_PATH
_FOR_ONE_PYTHON = ("bindings", "tensorflow", "torch", "popular", "service", "old-torchvision")
_FOR_ONE_PYTHON += ("onnxruntime", "onnxruntime-gpu", "cupy", "pandas")
CORE_TESTS = ("pytest_plugin", "commands/check", "commands/test_run_isolated.py", "test_parent.py")
CORE_TESTS += tuple(f"catalog/test_{name}.py" for name in ("wheels", "conda"))
CORE_TESTS += tuple(f"guarding/test_{name}.py" for name in ("blocking", "import_module"))
CORE_TESTS += tuple(f"engine/test_{name}.py" for name in ("load", "sets", "faulty_libraries"))
_PROJECT_FILES = "pyproject.toml", "src/safeload/base/__init__.py"  # the second has the version
_TAG = "py{}.{}".format(*sys.version_info)


def call(*command, **options):
    if status := subprocess.call(list(map(str, command)), **options):
        sys.exit(status)


def once(folder, recipe, make):
    """Make `folder`, unless it was already made in full from this same recipe."""
    stamp, digest = folder / ".made", hashlib.sha256(repr(recipe).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        sys.stderr.write(f"Setting up {folder.relative_to(ROOT)}\n")  # one write, beside threads
        shutil.rmtree(folder, ignore_errors=True)
        make()
        stamp.write_text(digest)
    return folder


def pip(python, *arguments):
    """Install quietly: stdout belongs to the command that follows."""
    command = [python, "-m", "pip", "install", "--disable-pip-version-check", *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)


def environment(name, *requirements):
    folder = WORK / f"{name}-{_TAG}"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

    def make():
        call(sys.executable, "-m", "venv", folder)
        pip(python, *requirements)

    project = [(ROOT / name).read_text() for name in _PROJECT_FILES]
    once(folder, (requirements, project), make)
    return python


def install(python, sets, where=PACKAGES, options=()):
    def install_set(name, requirements):
        folder = where / name
        recipe = requirements, _TAG if name in _FOR_ONE_PYTHON else None
        once(folder, recipe, lambda: pip(python, "--target", folder, *options, *requirements))

    with ThreadPoolExecutor(3) as pool:  # so that one downloads while another unpacks
        list(pool.map(install_set, sets, sets.values()))


def install_intel(python):
    """These wheels put their libraries under the prefix, and `pip --target` drops those."""
    folder = PACKAGES / "intel"
    once(folder, INTEL, lambda: pip(python, "--ignore-installed", "--prefix", folder, *INTEL))


def install_conda(environments):
    command = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge", "-p"]
    for name, packages in environments.items():
        once(PACKAGES / name, packages, partial(call, *command, PACKAGES / name, *packages))


def development():
    return environment("test", "--no-compile", "-e", f"{ROOT}[test]")


def run(*arguments):
    wheels = [f"nvidia-{name}==13.*" for name in (*_SMALL, "nvjpeg")]
    python = environment("run", "-e", ROOT, *wheels)
    call(python, *(["-m", "safeload", *arguments] if arguments else [ROOT / "scripts/demo.py"]))


def test(*arguments):
    python, is_large = development(), "--large" in arguments
    install(python, SMALL | (SMALL_LINUX if os.name == "posix" else {}))
    if platform.machine() in ("x86_64", "AMD64"):
        install_intel(python)
    if sys.platform == "linux" and shutil.which("micromamba"):
        install_conda({"old-headers": OLD_HEADERS})
    if is_large:
        if not shutil.which("micromamba"):
            sys.exit("--large needs micromamba, to make a conda-forge environment")
        install(python, LARGE)
        install_conda({"conda": CONDA, "conda-python": CONDA_PYTHON, "driver": CONDA_DRIVER})
    # One worker more than cores, since many tests wait for a timeout.
    workers = min(os.cpu_count() or 1, 4) + 1
    call(python, "-m", "pytest", "-n", workers, "--dist", "worksteal", *arguments, cwd=ROOT)


def test_lowest(*arguments):
    """Run the core tests with each requirement at the lowest version that pyproject.toml allows."""
    declared = re.findall(r'"(\w+)>=([\d.]+)(;.*?)?"', (ROOT / "pyproject.toml").read_text())
    pins = [
        f"{name}=={version}{marker}" for name, version, marker in declared if name != "hatchling"
    ]
    plugins = "pytest-cov", "pytest-timeout", "pytest-xdist"
    python = environment("lowest", "-e", ROOT, *pins, *plugins, "cffi")
    install(python, SMALL)
    folders = [f"tests/{name}" for name in CORE_TESTS]
    call(
        python,
        "-m",
        "pytest",
        "-n",
        2,
        "-k",
        "not (greenlets or dask)",
        *folders,
        *arguments,
        cwd=ROOT,
    )


def lint():
    python = environment("lint", "--no-compile", "-e", f"{ROOT}[lint]", "pytest")
    call(python, "-m", "ruff", "check", cwd=ROOT)
    call(python, "-m", "ruff", "format", "--check", cwd=ROOT)
    for system in ("linux", "win32"):
        call(python, "-m", "mypy", "--platform", system, cwd=ROOT)


def benchmark(*arguments):
    # Installed as a user would, and not editable: that would add to safeload's side alone.
    python = environment("benchmark", *SMALL["peer"], "cuda-toolkit[cudart,nvrtc,cublas]==13.5.*")
    pip(python, ROOT)
    # Each apart, since scikit-learn would import pandas if it could.
    install(python, {"torch": LARGE["torch"], "pandas": ["pandas", "pytest"]})
    call(python, ROOT / "scripts/benchmark.py", PACKAGES, *arguments)


def soak(*arguments):
    if arguments[:1] in (("explain",), ("executor",)):
        call(development(), ROOT / f"scripts/soak_{arguments[0]}.py", *arguments[1:])
    else:
        call(development(), ROOT / "scripts/soak.py", *arguments)


def windows_packages(site, version, *pytest_arguments):
    """pip installs for another system, though it still evaluates markers for this one."""
    options = ["--platform", "win_amd64", "--python-version", version, "--only-binary", ":all:"]
    options.append("--no-compile")  # the bytecode would be for this Python
    python = environment("pip", "pip")  # its own, so that `test` can set up at the same time
    install(python, SMALL | {"intel": INTEL}, WORK / "packages-windows", options)
    if "--large" in pytest_arguments:
        install(python, LARGE_WINDOWS, WORK / "packages-windows", options)
    needs = ["msgpack", "psutil", "packaging", "cloudpickle", "pyelftools", "pefile", "colorama"]
    needs += ["pytest", "pytest-cov", "pytest-timeout", "pytest-xdist", "cffi"]
    if not (Path(site) / "msgpack").exists():
        pip(python, "--target", site, *options, *needs)
    for record in Path(site).glob("safeload-*.dist-info"):  # pip leaves another version's behind
        shutil.rmtree(record)
    pip(python, "--target", site, "--upgrade", "--no-deps", "--no-compile", ROOT)


TASKS = run, test, test_lowest, lint, benchmark, soak, windows_packages

if __name__ == "__main__":
    tasks = {t.__name__.replace("_", "-"): t for t in TASKS}
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("safeload needs Python 3.10 or later; name one in the variable PYTHON")
    if len(sys.argv) < 2 or sys.argv[1] not in tasks:
        sys.exit(__doc__)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # every child would compile its imports anew
    try:
        tasks[sys.argv[1]](*sys.argv[2:])
    except KeyboardInterrupt:
        sys.exit(130)
