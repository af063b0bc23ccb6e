"""Whether an environment fits a GPU and a driver. No test needs either."""

import json
import struct
import sys

import pytest

import safeload
from safeload.catalog.vendors.nvidia import gpus
from safeload.system import fatbin, headers
from safeload.system.binary import BadBinary
from support import (
    LIB,
    WINDOWS,
    as_json,
    build,
    cli,
    command,
    extension,
    file_name,
    install,
    mutations,
    native_wheel,
    package,
    touch,
    wheel,
)

linux = pytest.mark.linux
PTX, CUBIN, ONLY, FAMILY = 1, 2, 0x100000, 0x200000


def entry(kind, architecture, version=(1, 8), flags=0, size=8192):
    fields = kind, 64, 8, *version[::-1], architecture, flags, size
    return struct.pack("<H2xIQ8xHHI8xQ8xQ", *fields) + bytes(8)


def kernels(*entries, damage=b""):
    """C source for one container."""
    body = b"".join(entries)
    data = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body + damage
    section = ".nv_fatb" if WINDOWS else ".nv_fatbin"
    return f'__attribute__((used, aligned(8), section("{section}"))) const unsigned char code[] = {{{str(list(data))[1:-1]}}};'


def driver(folder, capability, cuda=13000):
    """A stand-in with one GPU. Returns the variables that make it the machine's driver."""
    source = f"""
        int cuInit(int flags) {{ return 0; }}
        int cuDriverGetVersion(int *v) {{ *v = {cuda}; return 0; }}
        int cuDeviceGetCount(int *n) {{ *n = 1; return 0; }}
        int cuDeviceGet(int *d, int i) {{ *d = i; return 0; }}
        int cuDeviceGetName(char *s, int n, int d) {{ sprintf(s, "Model"); return 0; }}
        int cuDeviceGetAttribute(int *v, int a, int d) {{ *v = a == 75 ? {capability // 10} : {capability % 10}; return 0; }}"""
    return {"LD_LIBRARY_PATH": build(folder / "driver/libcuda.so.1", source).parent}


def problems(*names, **machine):
    found = safeload.check_environment(names, **machine).problems
    return [(each.kind, each.severity) for each in found], " ".join(
        f"{each.message} {each.remedy}" for each in found
    )


@pytest.mark.portable
@pytest.mark.parametrize(
    ("name", "architecture"),
    {
        "8.6": 86,
        "sm_90a": 90,
        "120": 120,
        "T4": 75,
        "Tesla V100-SXM2-16GB": 70,
        "NVIDIA A100-SXM4-80GB": 80,
        "a10g": 86,
        "NVIDIA L40S": 89,
        "NVIDIA H100 80GB HBM3": 90,
        "GH200": 90,
        "rtx5090": 120,
        "4090": 89,
        "NVIDIA GeForce RTX 3060 Laptop GPU": 86,
        "GTX 1080 Ti": 61,
        "gtx1080ti": 61,
        "Quadro RTX 5000": 75,
        "NVIDIA RTX 6000 Ada Generation": 89,
        "NVIDIA RTX A4000": 86,
        "RTX 2000E Ada": 89,
        "NVIDIA RTX PRO 6000 Blackwell": 120,
    }.items(),
)
def test_a_gpu_is_named_as_people_name_it(name, architecture):
    assert gpus.parse_gpu(name).architecture == architecture


@pytest.mark.portable
@pytest.mark.parametrize(
    "words",
    [
        ("--gpu", "Voodoo 2"),
        ("--gpu", "A100,H100"),
        ("--gpu", "a2-highgpu-1g"),
        ("--gpu", ""),
        ("--driver", "12.4"),
    ],
)
def test_an_unknown_name_is_wrong_usage(words):
    done = cli("check", *words)
    assert (done.returncode, repr(words[1]) in done.stderr) == (2, True)


@pytest.mark.portable
@pytest.mark.parametrize(
    ("target", "fitting"),
    [
        (fatbin.GpuTarget(80), [80, 86]),
        (fatbin.GpuTarget(86, ptx=(8, 0)), [86, 90, 100, 103, 120]),
        (fatbin.GpuTarget(100, "a"), [100]),
        (fatbin.GpuTarget(90, "a", (8, 0)), [90]),
        (fatbin.GpuTarget(100, "f", (8, 8)), [100, 103]),
    ],
)
def test_which_gpus_a_target_reaches(target, fitting):
    known = [gpus.Gpu("", number) for number in (75, 80, 86, 90, 100, 103, 120)]
    assert [each.architecture for each in known if gpus.fit_of(target, each, None)] == fitting


@pytest.mark.quick
def test_packages_that_lack_one_gpu_are_one_problem(site):
    for name in ("fast", "faster"):
        native_wheel(site, name, kernels(entry(CUBIN, 80), entry(CUBIN, 90, flags=ONLY)))
    kinds, text = problems("fast", "faster", gpus=["A100", "T4"])
    assert kinds == [("gpu-code", "error")]
    assert ("T4 (7.5)" in text, "faster 1.0 has code for 8.0 9.0a" in text) == (True, True)


@pytest.mark.portable
def test_ptx_is_a_note_unless_the_driver_cannot_compile_it(site):
    native_wheel(site, "fast", kernels(entry(CUBIN, 80), entry(PTX, 80, (8, 7))))
    assert problems("fast", gpus="H100", driver="570.86.10")[0] == [("gpu-code", "note")]
    kinds, text = problems("fast", gpus="H100", driver="550")
    assert (kinds, "branch 570" in text) == ([("gpu-code", "error")], True)
    build(site / "fast" / file_name("hopper"), kernels(entry(CUBIN, 90)))
    wheel(site, "fast", "1.0", site / "fast")
    assert problems("fast", gpus="H100", driver="550")[0] == [("gpu-code", "warning")]


@pytest.mark.portable
@pytest.mark.parametrize(
    "source",
    [
        kernels(entry(CUBIN, 90, size=900)),
        kernels(entry(8, 90)),
        kernels(entry(CUBIN, 90), damage=b"x" * 16),
    ],
    ids=["placeholder", "input for a linker", "damaged"],
)
def test_no_verdict_without_kernels_that_can_be_read(site, source):
    native_wheel(site, "fast", source)
    assert problems("fast", gpus="T4")[0] == []


@pytest.mark.portable
def test_ptx_shows_the_cuda_of_a_static_runtime(site):
    native_wheel(site, "fast", kernels(entry(CUBIN, 90), entry(PTX, 90, (9, 0))))
    assert problems("fast", driver="580")[0] == []
    assert "branch 580" in problems("fast", driver="535")[1]


@linux
def test_this_machines_gpus_come_from_its_driver_and_a_baseline_shows_a_change(site, tmp_path):
    native_wheel(site, "fast", kernels(entry(CUBIN, 90)))
    native_wheel(site, "tensor", version="2.0+cpu")
    words, env = ("check", "fast", "tensor"), driver(tmp_path, 90) | {"PYTHONPATH": site}
    report = as_json(*words, env=env)
    assert report["machine"]["gpus"] == [{"name": "Model", "capability": "9.0"}]
    assert [(each["severity"], each["packages"]) for each in report["problems"]] == [
        ("note", ["tensor"])
    ]
    (tmp_path / "saved").write_text(json.dumps(report))
    done = cli(*words, "--against", tmp_path / "saved", "--gpu", "T4", "--gpu", "H100", env=env)
    assert (done.returncode, "gpus: -Model/9.0 +T4/7.5 +H100/9.0" in done.stdout) == (1, True)
    assert "fast 1.0  no code   cubin" in done.stdout


@linux
@pytest.mark.parametrize(
    ("code", "severity"), [("", "note"), ("ctypes.CDLL('libcuda.so.1')", "error")]
)
def test_explain_applies_the_rule_after_a_failure(site, tmp_path, code, severity):
    native_wheel(site, "fast", kernels(entry(CUBIN, 90)))
    program = sys.executable, "-c", f"import ctypes, fast\n{code}\nraise SystemExit(1)"
    cli("explain", "--report", tmp_path / "report", *program, env=driver(tmp_path, 120), cwd=site)
    (problem,) = json.loads((tmp_path / "report").read_text())["problems"]
    assert (problem["kind"], problem["severity"]) == ("gpu-code", severity)


@linux
def test_explain_names_a_copy_that_has_displaced_a_required_one(site, tmp_path):
    own = install(site, "cublas", 12, "12.9")
    other = build(tmp_path / "toolkit" / own.name, "int older;")
    native_wheel(site, "tensor", "", own, requires=["nvidia-cublas-cu12==12.9"])
    program = sys.executable, "-c", "import tensor; raise SystemExit(1)"
    done = cli("explain", *program, env={"LD_LIBRARY_PATH": other.parent}, cwd=site)
    assert f"tensor 1.0 does not get the {own.name} of nvidia-cublas-cu12 12.9" in done.stderr


@pytest.mark.portable
def test_extension_modules_of_one_name_do_not_displace_each_other(site):
    native_wheel(site, "base", "int base;", has_soname=True)
    native_wheel(site, "tensor", requires=["base"], has_soname=True)
    assert as_json("check", "tensor", cwd=site)["problems"] == []


@linux
def test_of_two_required_copies_either_may_be_loaded(site):
    own = install(site, "cublas", 12, "12.9")
    wheel(site, "compiler", "1.0", build(site / "compiler" / own.name, "int other;"))
    native_wheel(site, "tensor", "", own, requires=["nvidia-cublas-cu12", "compiler"])
    env = {"LD_LIBRARY_PATH": own.parent}
    assert as_json("check", "tensor", env=env, cwd=site)["problems"] == []


@linux
def test_a_symbol_that_the_driver_lacks_is_no_fault_for_another_machine(site, tmp_path):
    env = driver(tmp_path, 80)
    native_wheel(
        site, "fast", "int cuNewCall(void), *use = cuNewCall;", tmp_path / "driver/libcuda.so.1"
    )
    (problem,) = as_json("check", "fast", env=env, cwd=site, status=1)["problems"]
    assert problem["remedy"].startswith("upgrade the driver")
    assert as_json("check", "fast", "--driver", 580, env=env, cwd=site)["ok"]


@linux
@pytest.mark.parametrize("words", [("check", "fast"), ("doctor", "--import", "fast")])
def test_this_machines_driver_does_not_count_for_a_named_one(site, tmp_path, words):
    env = driver(tmp_path, 80, cuda=12040) | {"PYTHONPATH": site}
    runtime = install(site, "cudart", 13, "13.0")
    native_wheel(site, "fast")
    (site / "fast/__init__.py").write_text(f"import ctypes; ctypes.CDLL({str(runtime)!r})")
    assert "too old for CUDA 13" in cli(*words, env=env).stdout
    assert as_json(*words, "--driver", 580, env=env)["problems"] == []
    assert "driver 535 is too old" in cli(*words, "--driver", 535, env=env).stdout


@linux
def test_the_loaded_files_of_a_conda_package_are_judged_together(tmp_path):
    files = [
        build(tmp_path / f"lib/lib{each}.so", kernels(entry(CUBIN, each))) for each in (80, 90)
    ]
    record = {"name": "fast", "version": "1", "files": [f"lib/{each.name}" for each in files]}
    touch(tmp_path / "conda-meta/fast-1-0.json").write_text(json.dumps(record))
    (tmp_path / "app.py").write_text(f"import ctypes; [*map(ctypes.CDLL, {list(map(str, files))})]")
    words = "doctor", "--import", "app", "--gpu"
    assert as_json(*words, "A100", cwd=tmp_path)["problems"] == []
    assert len(as_json(*words, "T4", cwd=tmp_path, status=1)["problems"]) == 1


@pytest.mark.portable
def test_a_baseline_excuses_one_capability_under_any_name(site, tmp_path):
    native_wheel(site, "fast", kernels(entry(CUBIN, 90)))
    words = "check", "fast", "--gpu"
    (tmp_path / "saved").write_text(cli(*words, "Tesla T4", "--json", cwd=site).stdout)
    for gpu, status in {"7.5": 0, "A100": 1}.items():
        assert cli(*words, gpu, "--against", tmp_path / "saved", cwd=site).returncode == status


@linux
def test_the_other_cpp_abi_in_a_top_level_extension(site):
    new = "_ZN4core5raiseENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
    core = build(site / "tensors/libcore.so", f"void {new}(void) {{}}")
    native_wheel(site, "tensors", "", core)
    module = extension(
        site, "attention_gpu", "void _ZN4core5raiseESs(void), *p = _ZN4core5raiseESs;", core
    )
    touch(site / "attention/__init__.py").write_text("import tensors, attention_gpu")
    wheel(site, "attention", "1.0", module, site / "attention")
    (problem,) = as_json("check", "attention", cwd=site, status=1)["problems"]
    assert (new in problem["message"], "CXX11_ABI=1" in problem["remedy"]) == (True, True)
    assert (
        "other C++ ABI" in cli("explain", sys.executable, "-c", "import attention", cwd=site).stderr
    )


@pytest.mark.portable
def test_an_nvvm_that_is_newer_than_ptxas(site):
    wheel(site, "nvidia-cuda-nvcc", "13.0.88", touch(site / "nvidia/cu13/bin/ptxas"))
    install(site, "nvvm", 13, "13.5.79", 4)
    kinds, text = problems("nvidia-nvvm")
    assert (kinds, "nvidia-nvvm==13.0.*" in text) == ([("mixed-release", "warning")], True)


@linux
def test_doctor_says_what_a_plain_program_gets(site, tmp_path):
    link = install(
        site, "nvJitLink", 12, "12.9", source="int __nvJitLinkCreate_12_9(void) { return 0; }"
    )
    old = build(tmp_path / "toolkit" / link.name, "int __nvJitLinkCreate_12_0(void) { return 0; }")
    install(
        site,
        "cusparse",
        12,
        "12.5",
        12,
        "int __nvJitLinkCreate_12_9(void), *p = __nvJitLinkCreate_12_9;",
        link,
    )
    install(site, "nvrtc", 13, "13.0")
    env = {"LD_LIBRARY_PATH": old.parent, "PYTHONPATH": site}
    report = json.loads(cli("doctor", "--json", env=env).stdout)
    (library,) = [each for each in report["libraries"] if each["name"] == "nvJitLink"]
    assert (library["path"], library["plain"]["path"]) == (str(link), str(old))
    remedies = {each["kind"]: each["remedy"] for each in report["problems"]}
    words, call = remedies["too-old"].splitlines()
    assert words == "call this first (tried in a child):"
    assert command("-c", f"import safeload; {call}", env=env).returncode == 0
    assert "mixed-major" not in remedies


def test_any_damage_is_a_result_or_a_bad_binary(tmp_path):
    sound = build(tmp_path / file_name("sound"), kernels(entry(CUBIN, 80), entry(PTX, 80, (8, 0))))
    assert list(fatbin.containers(headers.read(str(sound)))) == [
        [(fatbin.GpuTarget(80), 8192), (fatbin.GpuTarget(80, ptx=(8, 0)), 8192)]
    ]
    data = sound.read_bytes()
    start = data.index(struct.pack("<I", 0xBA55ED50))
    places = [*range(start, start + 160), *range(1024), *range(len(data) - 2048, len(data))]
    outcomes = set()
    for number, mutant in enumerate(
        mutations(data, 100 if WINDOWS else 600, places[:160] * 20 + places)
    ):
        (path := tmp_path / f"{number}.so").write_bytes(mutant)
        try:
            outcomes.add(type(list(fatbin.containers(headers.read(str(path))))))
        except BadBinary:
            outcomes.add(BadBinary)
    assert outcomes == {list, BadBinary}


# Real files


def read_by_safeload(path):
    targets = [target for each in fatbin.containers(headers.read(str(path))) for target, _ in each]
    return sorted(("ptx" if each.ptx else "cubin", each.architecture) for each in targets)


def read_by_cuobjdump(path):
    tool = package("all13") / "nvidia/cu13/bin/cuobjdump"
    names = [
        line.rpartition(".sm_")[2]
        for line in command("-lelf", "-lptx", path, program=[tool]).stdout.splitlines()
    ]
    return sorted(
        (name.partition(".")[2], int(name.partition(".")[0].rstrip("af"))) for name in names
    )


@linux
@pytest.mark.large
@pytest.mark.parametrize("name", ["curand", "cusparse", "nvjpeg", "nppicc", "cublas"])
def test_the_reader_agrees_with_cuobjdump_on_real_wheels(name):
    path = next((package("all13") / "nvidia/cu13" / LIB).glob(f"lib{name}.so.*"))
    assert read_by_safeload(path) == read_by_cuobjdump(path) != []


@linux
@pytest.mark.large
def test_the_reader_knows_what_nvcc_was_asked_for(tmp_path):
    toolkit = package("all13") / "nvidia/cu13"
    (tmp_path / "a.cu").write_text("__global__ void twice(float *x) { x[threadIdx.x] *= 2; }")
    codes = (
        "compute_80,code=sm_86",
        "compute_90a,code=sm_90a",
        "compute_100f,code=sm_100f",
        "compute_75,code=compute_75",
    )
    words = (
        "-shared",
        "-Xcompiler=-fPIC",
        f"-L{toolkit}/lib",
        *[f"-gencode=arch={each}" for each in codes],
    )
    done = command(*words, "a.cu", "-o", "liba.so", program=[toolkit / "bin/nvcc"], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    found = {
        target
        for each in fatbin.containers(headers.read(str(tmp_path / "liba.so")))
        for target, _ in each
    }
    assert {(86, "", None), (90, "a", None), (100, "f", None), (75, "", (9, 5))} <= found
    assert read_by_safeload(tmp_path / "liba.so") == read_by_cuobjdump(tmp_path / "liba.so")


@linux
@pytest.mark.large
@pytest.mark.timeout(900)
def test_real_torch_fits_common_gpus_and_not_an_old_one():
    machine = [f"--gpu={name}" for name in ("T4", "A100", "L4", "H100", "GTX 1080")]
    report = as_json(
        "check", "torch", "nvidia-cublas", *machine, env={"PYTHONPATH": package("torch")}, status=1
    )
    (error,) = [each for each in report["problems"] if each["severity"] == "error"]
    assert (error["packages"][0], "GTX 1080" in error["message"]) == ("torch", True)
