"""safeload, cuda-pathfinder and plain ctypes, in turns and in fresh processes.

    benchmark.py PACKAGES_FOLDER [ROUNDS [loads | guard | explain | check | marker | executor]]

Run it through scripts/benchmark, which installs what it needs. Linux only.
"""

import copy
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import safeload

RUNS_TO_FILL = 5
WHOLE_PROCESS = ("cudart", "nvrtc", "cublas")
LOADERS = {
    "safeload": "import safeload; safeload.load({name!r})",
    "peer": "import cuda.pathfinder as p; p.load_nvidia_dynamic_lib({name!r})",
    "ctypes": "import ctypes; ctypes.CDLL({path!r})",
}

SECOND_LOAD = """
import ctypes, os, safeload, timeit
path = safeload.load("cudart").path
os.environ["SAFELOAD_PYTHON"] = "/none"  # so that starting a child would fail
for call in (lambda: safeload.load("cudart"), lambda: ctypes.CDLL(path)):
    print(min(timeit.repeat(call, number=1000, repeat=5)) / 1000)
"""
TEN_LOADS = """
import sys, time, torch, safeload
with safeload.Loader() as loader:
    start = time.perf_counter()
    for path in sys.argv[1:]:
        assert not loader.load(path).reused
        print(time.perf_counter() - start)
"""
CROWDED_HOST = """
import ctypes, sys, time, safeload
for path in sys.argv[2:]: ctypes.CDLL(path)
start = time.perf_counter()
safeload.load(sys.argv[1])
print(time.perf_counter() - start)
"""
RESIDENT = "; print(int(open('/proc/self/statm').read().split()[1]) * 4096)"

GUARDED_IMPORTS = ("import torch", "import scipy.stats, sklearn.ensemble, pyarrow")
GUARD = "import safeload; safeload.guard(); "
CHILDS_MEMORY = """
import psutil
(child,) = psutil.Process().children()
print(child.memory_full_info().rss, child.memory_full_info().uss)
"""
FOUR_MODULES = ("torch", "scipy.stats", "sklearn.ensemble", "pyarrow")
THROUGH_A_LOADER = """
import sys, safeload
with safeload.Loader() as loader:
    for name in sys.argv[1:]: loader.import_module(name)
"""

CHECK = "import sys, safeload; assert safeload.check_environment(sys.argv[1:]).ok"
NATIVE_PACKAGES = """
import json, sys
from safeload.catalog import wheels
print(json.dumps({p.key: p.modules() for p in wheels.installed(sys.argv[1:]) if p.files}))
"""

GPU_CODE = """
import sys, time
from safeload.catalog import wheels
from safeload.commands.gpu_faults import GpuCheck
from safeload.commands.machines import Machine
packages = wheels.installed(sys.argv[1:])
start = time.perf_counter()
list(GpuCheck.of_packages(Machine(["A100"], "580"), packages).problems())
print(time.perf_counter() - start)
"""

PYTEST = "import sys, pytest; sys.stdout = open('/dev/null', 'w'); sys.exit(pytest.main())"
MARKED_TESTS = """
import numpy, pandas, pytest
@pytest.mark.safeload(per={per!r})
@pytest.mark.parametrize("n", range({count}))
def test_it(n): assert pandas.Series(numpy.arange(n + 1)).max() == n
"""


def run(code, *arguments, env=None):
    """The process's duration, and the numbers that it printed."""
    start = time.perf_counter()
    command = [sys.executable, "-c", code, *map(str, arguments)]
    printed = subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout
    return [time.perf_counter() - start, *map(float, printed.split())]


def take_turns(rounds, *cases):
    """Each case's results by round. One more round goes first, and warms the caches."""
    results = [[case() for case in cases] for _ in range(rounds + 1)][1:]
    return list(zip(*results, strict=True))


def median_of(results):
    return [statistics.median(column) for column in zip(*results, strict=True)]


def medians(rounds, *cases):
    return list(map(median_of, take_turns(rounds, *cases)))


def time_ratio(ours, theirs):
    """The median of each round's ratio, which holds up even if the machine's speed drifts."""
    return statistics.median(a[0] / b[0] for a, b in zip(ours, theirs, strict=True))


def small_libraries(folder, count):
    """Distinct libraries, made by renaming the soname and the symbol in one."""
    source = "int function0000(void) { return 1; }"
    command = ["cc", "-xc", "-", "-shared", "-fPIC", "-Wl,-soname,libsmall0000.so", "-o"]
    subprocess.run([*command, folder / "model"], input=source, text=True, check=True)
    model = (folder / "model").read_bytes()
    files = [folder / f"libsmall{number:04}.so" for number in range(count)]
    for number, file in enumerate(files):
        file.write_bytes(model.replace(b"small0000", b"small%04d" % number))
    return files


def show(case, measured, ratio, unit=""):
    print(f"| {case} | {measured} | {ratio:.2f}{unit} |", flush=True)


@contextmanager
def filled_cache(code, env):
    """Variables with which `code` has a cache that a few runs have filled."""
    with tempfile.TemporaryDirectory() as folder:
        env = env | {"SAFELOAD_CACHE": folder}
        for _ in range(RUNS_TO_FILL):
            run(code, env=env)
        yield env


def measure_guard(rounds, env):
    for code in GUARDED_IMPORTS:
        with filled_cache(GUARD + code, env) as cached_env:
            cases = [
                partial(run, GUARD + code + RESIDENT, env=env),
                partial(run, GUARD + code + RESIDENT, env=cached_env),
                partial(run, code + RESIDENT, env=env),
            ]
            results = take_turns(rounds, *cases)
        (guarded, ours), (cached, _), (plain, theirs) = map(median_of, results)
        ratios = [time_ratio(each, results[2]) for each in results]
        show(f"Guarded `{code}`", f"{guarded:.2f} s, plain {plain:.2f} s", ratios[0])
        show("The same with the cache", f"{cached:.2f} s", ratios[1])
        _, resident, own = run(GUARD + code + CHILDS_MEMORY, env=env)
        measured = (
            f"{ours / 1e6:.0f} MB; the child {resident / 1e6:.0f} MB, {own / 1e6:.0f} MB unshared"
        )
        show("Memory that the guard adds to that host", measured, (ours - theirs) / 1e6, " MB")

    codes = THROUGH_A_LOADER, "import " + ", ".join(FOUR_MODULES)
    cases = [lambda code=code: run(code, *FOUR_MODULES, env=env) for code in codes]
    (guarded,), (plain,) = medians(max(rounds // 4, 1), *cases)
    show("Four imports through a Loader", f"{guarded:.2f} s, plain {plain:.2f} s", guarded / plain)


def measure_explain(rounds, env):
    def explained():
        start = time.perf_counter()
        words = [sys.executable, "-m", "safeload", "explain", sys.executable, "-c", "import torch"]
        subprocess.run(words, env=env, capture_output=True, check=True)
        return [time.perf_counter() - start]

    (ours,), (plain,) = medians(rounds, explained, lambda: run("import torch", env=env))
    show("`import torch` under `explain`", f"{ours:.2f} s, plain {plain:.2f} s", ours / plain)


def stand_in_packages(site, count):
    """Wheels that each open a library of their own."""
    site.mkdir()
    for number, library in enumerate(small_libraries(site, count)):
        folder, info = site / f"small{number}", site / f"small{number}-1.0.dist-info"
        folder.mkdir(), info.mkdir()
        library = library.rename(folder / library.name)
        (folder / "__init__.py").write_text(f"import ctypes; ctypes.CDLL({str(library)!r})")
        (info / "RECORD").write_text(f"{folder.name}/{library.name},,\n")
    return [f"small{number}" for number in range(count)], os.environ | {"PYTHONPATH": str(site)}


def measure_check(rounds, env):
    listing = [sys.executable, "-c", NATIVE_PACKAGES, env["PYTHONPATH"]]
    packages = json.loads(subprocess.check_output(listing, env=env))

    def import_each():
        imports = [f"import {', '.join(modules)}" for modules in packages.values() if modules]
        return [sum(run(code, env=env)[0] for code in imports)]

    (ours,), (plain,) = medians(rounds, lambda: run(CHECK, *packages, env=env), import_each)
    measured = f"{len(packages)} packages in {ours:.1f} s, their imports {plain:.1f} s"
    show("`check` of the torch environment", measured, ours / plain)
    ((_, reading),) = medians(5, lambda: run(GPU_CODE, env["PYTHONPATH"], env=env))
    show("Its GPU code, as a part of that", f"{reading:.2f} s", reading / ours)

    with tempfile.TemporaryDirectory() as folder:
        sites = [stand_in_packages(Path(folder, str(count)), count) for count in (100, 10)]
        cases = [lambda site=site: run(CHECK, *site[0], env=site[1]) for site in sites]
        (many,), (few,) = medians(3, *cases)
    show("`check` of 100 packages against 10", f"{many:.1f} s, {few:.1f} s", many / few)


def measure_marker(rounds, env):
    with tempfile.TemporaryDirectory() as folder:
        cases = []
        for per, count in (("module", 1), ("module", 10), ("test", 10)):
            file = Path(folder, f"test_{count}_per_{per}.py")
            file.write_text(MARKED_TESTS.format(per=per, count=count))
            cases.append(lambda file=file: run(PYTEST, file, env=env))
        (one,), (shared,), (separate,) = medians(rounds, *cases)
    measured = f"{shared:.2f} s, one {one:.2f} s, ten with a process each {separate:.2f} s"
    show('Ten marked tests with `per="module"`, against one', measured, shared / one)


def measure_executor(rounds, env):
    def seconds_for(pool, argument, count):
        start = time.perf_counter()
        for _ in range(count):
            pool.submit(copy.copy, argument).result()
        return [(time.perf_counter() - start) / count]

    spawning = multiprocessing.get_context("spawn")
    with safeload.IsolatedExecutor() as ours, ProcessPoolExecutor(1, spawning) as theirs:
        for name, argument, count in (
            ("A tiny call", b"", 300),
            ("64 MB each way", bytes(64 << 20), 1),
        ):
            cases = [partial(seconds_for, pool, argument, count) for pool in (ours, theirs)]
            results = take_turns(rounds, *cases)
            measured = "{:.3f} ms, ProcessPoolExecutor {:.3f} ms".format(
                *[median_of(each)[0] * 1000 for each in results]
            )
            show(name, measured, time_ratio(*results))


def measure_loads(rounds, env):
    for name in WHOLE_PROCESS:
        path = safeload.find(name)[0].path
        codes = [code.format(name=name, path=path) for code in LOADERS.values()]
        with filled_cache(codes[0], dict(os.environ)) as cached_env:
            cases = [
                *(partial(run, code) for code in codes),
                partial(run, codes[0], env=cached_env),
            ]
            results = take_turns(rounds, *cases)
        *times, cached = [f"{median_of(each)[0] * 1000:.0f} ms" for each in results]
        ratios = [time_ratio(each, results[1]) for each in results]
        measured = ", ".join(map(" ".join, zip(LOADERS, times, strict=True)))
        show(f"Whole process, {name}", measured, ratios[0])
        show("The same with the cache", cached, ratios[3])

    ((_, ours, plain),) = medians(5, lambda: run(SECOND_LOAD))
    show("Second load", f"{ours * 1e6:.1f} µs, ctypes {plain * 1e6:.1f} µs", ours / plain)

    with tempfile.TemporaryDirectory() as folder:
        files = small_libraries(Path(folder), 1001)
        ((_, first, *_, ten),) = medians(5, lambda: run(TEN_LOADS, *files[:10], env=env))
        measured = f"ten {ten * 1000:.0f} ms, the first {first * 1000:.0f} ms"
        show("Ten loads through a Loader, beside torch", measured, ten / first)

        crowds = [lambda n=n: run(CROWDED_HOST, *files[: n + 1]) for n in (1000, 100)]
        (_, many), (_, few) = medians(7, *crowds)
        show(
            "1,000 libraries against 100",
            f"{many * 1000:.0f} ms, {few * 1000:.0f} ms",
            many / few,
        )

    path = safeload.find("cudart")[0].path
    codes = [LOADERS[k].format(name="cudart", path=path) + RESIDENT for k in ("safeload", "ctypes")]
    (_, ours), (_, plain) = medians(5, *[lambda code=code: run(code) for code in codes])
    measured = f"{ours / 1e6:.1f} MB, ctypes {plain / 1e6:.1f} MB"
    show("Memory added to the host", measured, (ours - plain) / 1e6, " MB")


def main(packages, rounds="21", part=None):
    print("| Case | Medians | Result |\n|---|---|---|")
    parts = {  # each with the packages that it imports, and how much slower its rounds are
        "loads": (measure_loads, "torch", 1),
        "guard": (measure_guard, "torch", 1),
        "explain": (measure_explain, "torch", 2),
        "check": (measure_check, "torch", 8),
        "marker": (measure_marker, "pandas", 4),
        "executor": (measure_executor, "pandas", 1),
    }
    for name, (measure, folder, slowness) in parts.items():
        if part in (None, name):
            env = os.environ | {"PYTHONPATH": os.path.join(packages, folder)}
            measure(max(int(rounds) // slowness, 1), env)


if __name__ == "__main__":
    main(*sys.argv[1:])
