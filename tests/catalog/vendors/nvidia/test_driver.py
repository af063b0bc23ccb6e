"""The driver as real machines have it: compiled stand-ins, and a real libcuda with no GPU."""

import os

import pytest

import safeload
from safeload.catalog.vendors.nvidia import driver
from safeload.commands import driver_faults
from safeload.commands.machines import Machine
from safeload.system import headers, loader
from support import (
    HANG,
    SEGFAULT,
    WINDOWS,
    as_json,
    build,
    c_string,
    cli,
    conflicts_of,
    install,
    leave_mark,
    marks,
    need,
    package,
    python,
    script,
    start_host,
    truncate,
)

linux = pytest.mark.linux


def stand_in_driver(folder, on_init="return 0;", name="libcuda.so.1.1", on_version="", cuda=13020):
    source = f"int cuInit(int flags) {{ {on_init} }}"
    source += f"int cuDriverGetVersion(int *v) {{ {on_version} *v = {cuda}; return 0; }}"
    if WINDOWS:
        return build(folder / "nvcuda.dll", source)
    path = build(folder / name, source, soname="libcuda.so.1")
    if not (folder / "libcuda.so.1").exists():
        (folder / "libcuda.so.1").symlink_to(name)
    return path


def doctors_problems(folder, status, **env):
    report = as_json("doctor", env={"LD_LIBRARY_PATH": folder, **env}, status=status)
    return [each for each in report["problems"] if each["kind"] == "driver"]


@pytest.mark.portable
@pytest.mark.parametrize(
    ("on_init", "problem", "remedy"),
    [
        ("return 34;", "is only a stub", "off the library path"),
        ("return 802;", "not ready", "fabricmanager"),
        ("return 803;", "does not fit", "reboot"),
        ("return 804;", "compatibility package", "off the library path"),
        ("return 999;", "unknown error", "dmesg"),
        ("return 12345;", "cuInit gives 12345", "cuda.h"),
        (SEGFAULT, "in cuInit", "install the driver again"),
        (HANG, "hung for 3 s in cuInit", "raise the timeout"),
    ],
)
def test_each_failure_of_cuinit_has_its_meaning_and_fix(
    tmp_path, monkeypatch, on_init, problem, remedy
):
    monkeypatch.setenv("SAFELOAD_TIMEOUT", "3")
    (found,) = conflicts_of(stand_in_driver(tmp_path, on_init))
    assert (found.kind, found.severity) == ("driver", "error")
    assert (problem in found.message, remedy in found.remedy) == (True, True)


@linux
def test_doctor_starts_a_driver_of_any_owner(tmp_path):
    need(os.geteuid() == 0, "root")
    os.chown(stand_in_driver(tmp_path, "return 803;", "libcuda.so.595.45.04"), 65534, 65534)
    assert len(doctors_problems(tmp_path, status=1)) == 1


@linux
def test_another_users_driver_is_not_run_for_that_users_process(tmp_path, runs):
    need(os.geteuid() == 0, "root")
    path = stand_in_driver(tmp_path, leave_mark(runs) + "return 803;")
    os.chown(path, 65534, 65534)
    code = "ctypes.CDLL(sys.argv[1]); os.setuid(65534); ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)"
    with start_host(code, path) as host:
        assert host.stdout.readline()
        assert (safeload.conflicts(host.pid), marks(runs)) == ([], 0)


@linux
def test_no_device_is_a_fault_only_if_the_machine_has_one(tmp_path, monkeypatch):
    binary = headers.read(str(stand_in_driver(tmp_path, "return 100;")))

    def severities():
        return [
            each.severity for each in driver_faults.of_process(Machine(), [binary], lambda _: True)
        ]

    monkeypatch.setattr(driver_faults, "_has_gpu_on_bus", lambda: False)
    assert severities() == []
    monkeypatch.setattr(driver_faults, "_has_gpu_on_bus", lambda: True)
    assert severities() == ["error"]
    for visible, severity in {"": "warning", "-1": "warning", "0": "error", "0,1": "error"}.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert severities() == [severity]


def checks_problems(folder, *packages, **env):
    report = as_json("check", *packages, env={"LD_LIBRARY_PATH": folder, **env}, status=1)
    return [each for each in report["problems"] if each["kind"] == "driver"]


@linux
def test_check_reports_a_damaged_driver(tmp_path):
    truncate(stand_in_driver(tmp_path))
    (problem,) = checks_problems(tmp_path, "psutil")
    assert ("truncated" in problem["message"], problem["severity"]) == (True, "error")


@linux
def test_the_timeout_of_check_bounds_the_start_of_the_driver(tmp_path):
    stand_in_driver(tmp_path, HANG)
    (problem,) = checks_problems(tmp_path, "psutil", "--timeout", 3)
    assert "hung for 3 s" in problem["message"]


@linux
def test_check_reports_a_driver_that_is_too_old_for_a_wheel_that_nothing_imports(tmp_path):
    stand_in_driver(tmp_path, cuda=12060)
    (problem,) = checks_problems(tmp_path, "nvidia-cuda-runtime", PYTHONPATH=package("cuda13"))
    assert "the driver for CUDA 12.6 is too old for CUDA 13" in problem["message"]


@linux
def test_a_driver_that_the_loader_cannot_find_is_a_warning(tmp_path, monkeypatch):
    need(loader.resolve(driver.SONAME) is None, "a machine with no driver")
    stand_in_driver(tmp_path)
    monkeypatch.setattr(driver, "LAYOUT", driver.LAYOUT._replace(driver_folders=(str(tmp_path),)))
    (problem,) = [
        each for each in driver_faults.of_machine(Machine(), []) if "by name" in each.message
    ]
    assert problem.severity == "warning"
    assert f"LD_LIBRARY_PATH={tmp_path}" in str(problem.fixes[0])


@pytest.mark.quick
@linux
def test_a_stub_on_the_library_path_is_reported(tmp_path):
    stub = build(tmp_path / "stubs/libcuda.so", soname="libcuda.so.1")
    assert [each["paths"] for each in doctors_problems(stub.parent, status=0)] == [[str(stub)]]


@linux
def test_wsls_shim_and_its_driver_are_no_duplicates(tmp_path):
    copies = [stand_in_driver(tmp_path / "wsl" / folder) for folder in ("lib", "drivers/nv.inf")]
    assert conflicts_of(*copies) == []


@pytest.mark.quick
@linux
def test_the_driver_is_the_file_that_its_soname_names(tmp_path):
    in_use = stand_in_driver(tmp_path, name="libcuda.so.535.183.01")
    stand_in_driver(tmp_path, name="libcuda.so.550.54.15")
    (found,) = [
        each for each in safeload.find("cuda", search=tmp_path) if each.found_via == "search"
    ]
    assert os.path.samefile(found.path, in_use)


@pytest.mark.parametrize(("majors", "chosen", "asked"), [((13, 12), 12, 1), ((13,), 13, 0)])
def test_the_driver_is_asked_once_and_only_if_there_is_a_choice(
    site, tmp_path, runs, majors, chosen, asked
):
    path = stand_in_driver(tmp_path / "driver", "abort();", on_version=leave_mark(runs), cuda=12060)
    for major in majors:
        for name in ("cudart", "nvrtc"):
            install(site, name, major, f"{major}.0")
    code = """
        if os.name == "nt": os.add_dll_directory(os.environ["LD_LIBRARY_PATH"])
        print(*[safeload.probe(name).version for name in ("cudart", "nvrtc")])
    """
    said = python(code, env={"PYTHONPATH": site, "LD_LIBRARY_PATH": path.parent})
    assert (said, marks(runs)) == (f"{chosen}.0 {chosen}.0", asked)


@linux
@pytest.mark.large
@pytest.mark.timeout(900)
@pytest.mark.parametrize("sets", [["all12"], ["all13", "cublasmp", "products13"]], ids=["12", "13"])
def test_no_probe_starts_the_real_driver(tmp_path, runs, sets):
    real = next(package("driver").rglob(driver.SONAME))
    watcher = build(
        tmp_path / "libwatch.so",
        "#include <sys/syscall.h>\n"
        + "".join(
            f'int watch_{name}(char *path, int flags, int mode) __asm__("{name}");'
            f'int watch_{name}(char *path, int flags, int mode) {{ if (strstr(path, "/dev/nvidia")) '
            f"mkdir({c_string(runs)}, 0700); return syscall(SYS_openat, -100, path, flags, mode); }}"
            for name in ("open", "open64")
        ),
    )
    env = {
        "PYTHONPATH": os.pathsep.join(str(package(name)) for name in sets),
        "LD_LIBRARY_PATH": real.parent,
        "LD_PRELOAD": watcher,
        "CUDA_MPS_PIPE_DIRECTORY": tmp_path,
    }
    passed = python(script("probe_every_nvidia_library"), env=env).split()
    assert ({"cuda", "cudnn", "cublas"} <= set(passed), runs.exists()) == (True, False)
    assert ("cudss" in passed) == ("products13" in sets)
    cli("doctor", env=env)
    assert runs.exists()  # so the watcher does see cuInit
