"""Intel's libraries, from its real wheels and in its other layouts."""

import ctypes
import os
import shutil
from pathlib import Path

import pytest

import safeload
from support import (
    LIB,
    PART,
    USES_PART,
    WINDOWS,
    build,
    conflicts_of,
    failure,
    is_loaded,
    kinds,
    package,
    preload,
    python,
    statuses,
    touch,
    wheel,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux

VERSIONS = {"mkl": "2026.2.2", "tbb": "2023.2.0", "iomp5": "2026.2.1"}
if WINDOWS:
    FILES = {"mkl": "mkl_rt.3.dll", "tbb": "tbb12.dll", "iomp5": "libiomp5md.dll"}
    PREFIX_LIB, SITE = "Library/bin", "Lib/site-packages"
else:
    FILES = {"mkl": "libmkl_rt.so.3", "tbb": "libtbb.so.12", "iomp5": "libiomp5.so"}
    PREFIX_LIB, SITE = "lib", "lib/python3.99/site-packages"


def real(name):
    return package("intel") / PREFIX_LIB / FILES[name]


@pytest.fixture
def wheels(on_path):
    on_path(next(package("intel").rglob("mkl-*.dist-info")).parent)


@pytest.mark.parametrize("name", VERSIONS)
def test_each_library_loads_from_its_wheel(wheels, name):
    library = safeload.load(name.upper())
    found = (library.name, library.path, library.found_via, library.version)
    assert found == (name, str(real(name)), "wheel", VERSIONS[name])
    assert safeload.load(FILES[name]).handle == library.handle


@pytest.mark.portable
@pytest.mark.quick
def test_mkl_computes(wheels):
    dot = safeload.load("mkl").cdll.cblas_ddot
    dot.restype = ctypes.c_double
    vector = (ctypes.c_double * 3)(1, 2, 3)
    assert dot(3, vector, 1, vector, 1) == 14


def link_mkl(root, *left_out):
    """An installation that no package owns."""
    (root / LIB).mkdir()
    for file in real("mkl").parent.glob("*mkl*"):
        if not any(word in file.name for word in left_out):
            os.link(file, root / LIB / file.name)
    return root / LIB / FILES["mkl"]


@pytest.fixture
def mklroot(monkeypatch):
    """A folder on the wheels' file system, so that their files can be linked into it."""
    root = package("intel").with_name(f"mklroot-{os.getpid()}")
    root.mkdir()
    monkeypatch.setenv("MKLROOT", str(root))
    yield root
    shutil.rmtree(root)


@pytest.mark.safeload(per="module")
@linux
def test_mkl_under_mklroot_reports_its_own_version(mklroot):
    path = link_mkl(mklroot)  # as in oneAPI, the OpenMP runtime is not beside it
    result = safeload.probe("mkl", version=">=2026")
    assert (result.path, result.version, statuses(result)) == (str(path), "2026.2", ["ok"])
    assert result.attempts[0].found_via == "toolkit"


@linux
def test_mkl_without_its_core_ends_only_the_child(mklroot):
    path = link_mkl(mklroot, "mkl_core")
    error = failure(path)
    assert (statuses(error), "libmkl_core" in str(error)) == (["exited"], True)
    assert not is_loaded(path)


@pytest.mark.safeload(per="module")
def test_tbb_reports_its_own_version(tmp_path):
    assert safeload.probe(shutil.copy(real("tbb"), tmp_path)).version == VERSIONS["tbb"]


@pytest.mark.safeload(per="module")
@pytest.mark.parametrize("name", FILES)
def test_each_library_is_found_in_conda(tmp_path, monkeypatch, name):
    path = touch(tmp_path / PREFIX_LIB / FILES[name])
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path))
    assert safeload.find(name)[0] == safeload.Candidate(str(path), "conda")


@linux
@pytest.mark.large
def test_tbb_loads_from_conda_forge(monkeypatch):
    monkeypatch.setenv("CONDA_PREFIX", str(package("conda")))
    library = safeload.load("tbb", version=">=2021")
    assert (library.found_via, Path(library.path).parent) == ("conda", package("conda") / "lib")


@pytest.mark.portable
@pytest.mark.safeload(per="module")
def test_a_damaged_file_under_the_prefix_names_its_wheel(tmp_path, on_path):
    path = build(tmp_path / PREFIX_LIB / FILES["tbb"])
    wheel(tmp_path / SITE, "tbb", "2022.1.0", path)
    on_path(tmp_path / SITE)
    os.truncate(path, 2000)
    (attempt, *_) = safeload.probe("tbb").attempts
    assert (attempt.path, attempt.found_via, attempt.status) == (str(path), "wheel", "bad-file")
    assert " tbb==2022.1.0" in attempt.message


@pytest.mark.safeload(per="module")
def test_a_prefix_is_searched_only_for_the_wheels_that_it_has(tmp_path, on_path, monkeypatch):
    path = touch(tmp_path / PREFIX_LIB / FILES["tbb"])
    other = touch(tmp_path / "root" / LIB / ("widget.dll" if WINDOWS else "libwidget.so"))
    (tmp_path / SITE).mkdir(parents=True)
    on_path(tmp_path / SITE)
    monkeypatch.setenv("MKLROOT", str(other.parent.parent))
    assert str(path) not in [candidate.path for candidate in safeload.find("tbb")]
    assert safeload.find("widget") == []


@pytest.mark.portable
def test_a_second_copy_may_be_loaded_by_its_path(tmp_path):
    preload(build(tmp_path / "a" / FILES["tbb"]))
    assert not safeload.load(build(tmp_path / "b" / FILES["tbb"])).reused


@linux
def test_llvms_runtime_may_stand_in_for_intels(tmp_path):
    (tmp_path / FILES["iomp5"]).symlink_to(build(tmp_path / "libomp.so.5"))
    assert statuses(safeload.probe("iomp5", search=tmp_path)) == ["ok"]


@pytest.mark.safeload(per="module")
@linux
def test_a_dependent_gets_the_tbb_that_the_loader_would_give_it(tmp_path):
    own = build(tmp_path / "path" / FILES["tbb"], PART)
    dependent = build(tmp_path / "libwidget.so", USES_PART, own)
    site = next(package("intel").rglob("tbb-*.dist-info")).parent
    code = "safeload.load(sys.argv[1]); print(safeload.load('tbb').path)"
    assert python(code, dependent, env={"PYTHONPATH": site, "LD_LIBRARY_PATH": own.parent}) == str(
        own
    )


@pytest.mark.safeload(per="module")
def test_two_openmp_runtimes_are_a_warning(tmp_path):
    names = ("libiomp5md.dll", "libomp.dll") if WINDOWS else ("libiomp5.so", "libomp-a34b3233.so.5")
    found = conflicts_of(*[build(tmp_path / name) for name in names])
    assert kinds(found) == [("openmp", "warning")]


@pytest.mark.parametrize(
    ("name", "variable", "on_linux", "on_windows"),
    [
        ("tbb", "TBBROOT", "lib/intel64/gcc4.8/libtbb.so.12", "redist/intel64/vc14/tbb12.dll"),
        (
            "iomp5",
            "CMPLR_ROOT",
            "linux/compiler/lib/intel64_lin/libiomp5.so",
            "windows/redist/intel64_win/compiler/libiomp5md.dll",
        ),
    ],
)
def test_the_folders_of_oneapi_2023(tmp_path, monkeypatch, name, variable, on_linux, on_windows):
    monkeypatch.setenv(variable, str(tmp_path))
    file = touch(tmp_path / (on_windows if WINDOWS else on_linux))
    assert safeload.Candidate(str(file), "toolkit") in safeload.find(name)
