"""Show safeload's commands and calls on NVIDIA's wheels, one of them damaged. Needs no GPU."""

import ctypes
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from importlib import metadata
from pathlib import Path

import safeload

KERNEL = b'extern "C" __global__ void twice(float *x) { x[threadIdx.x] *= 2; }'
WHEEL = "nvidia-cuda-nvrtc"
WHEEL_WITH_KERNELS = "nvidia-nvjpeg"
APP = """\
import ctypes

try:
    ctypes.CDLL({library!r})
except OSError:
    print("no nvrtc, so going on without it")
"""


def compile_to_ptx(nvrtc, source=KERNEL):
    def succeed(status):
        if status:
            nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
            raise RuntimeError(nvrtc.nvrtcGetErrorString(status).decode())

    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    succeed(nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"demo.cu", 0, None, None))
    succeed(nvrtc.nvrtcCompileProgram(program, 0, None))
    succeed(nvrtc.nvrtcGetPTXSize(program, ctypes.byref(size)))
    ptx = ctypes.create_string_buffer(size.value)
    succeed(nvrtc.nvrtcGetPTX(program, ptx))
    succeed(nvrtc.nvrtcDestroyProgram(ctypes.byref(program)))
    return ptx.value.decode()


def show(library):
    print(f"  {library.name:<10} {library.version:<9} {library.found_via:<6} {library.path}")


def install_damaged_copy(site, sound):
    """Copy the wheel into a folder, and cut its library short as a full disk would."""
    wheel = metadata.distribution(WHEEL)
    for name in wheel.files:
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(wheel.locate_file(name), site / name)
    truncated = site / sound.relative_to(wheel.locate_file(""))
    os.truncate(truncated, 1_000_000)
    return truncated


def run(line, folder, variables):
    """Run a command, show what it prints, and return its status."""
    print(f"  $ {line}", flush=True)
    programs = {"python": [sys.executable], "safeload": [sys.executable, "-m", "safeload"]}
    command = [part for word in line.split() for part in programs.get(word, [word])]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, check=False, **output)
    print(textwrap.indent(done.stdout, "    "), end="")
    status = done.returncode
    print(f"    killed by {signal.Signals(-status).name}" if status < 0 else f"    status {status}")
    return status


def show_commands(site, truncated, sound):
    folder = site.parent
    variables = {"PYTHONPATH": str(site)}
    library = str(truncated)
    if sys.platform == "linux":
        # The loader meets the truncated copy first, so `--try-fixes` has a cure to find.
        folders = [str(truncated.parent), str(sound.parent), os.environ.get("LD_LIBRARY_PATH")]
        variables["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
        library = truncated.name
    (folder / "app.py").write_text(APP.format(library=library), "utf-8")

    print(f"app.py knows nothing of safeload. It opens a truncated library of {WHEEL}:")
    run("python app.py", folder, variables)
    print("\nBefore: check finds the fault in the environment.")
    if run(f"safeload check {WHEEL}", folder, variables) != 1:
        sys.exit("check did not find the fault")
    print("\nDuring: run turns the crash into an exception, which app.py handles.")
    if run("safeload run python app.py", folder, variables) != 0:
        sys.exit("the guard did not save app.py")
    print("\nAfter: explain says why app.py crashes, and reruns it to prove a fix.")
    run("safeload explain --try-fixes python app.py", folder, variables)
    print("\nFor other machines: check reads which GPUs a sound wheel has code for.")
    if run(f"safeload check {WHEEL_WITH_KERNELS} --gpu V100 --gpu H100", folder, {}) != 1:
        sys.exit("check did not find that CUDA 13 has no code for a V100")


def show_load(truncated):
    logging.basicConfig(stream=sys.stdout, format="  %(levelname)s %(message)s")
    print("\nIn your own code: safeload.load passes over the truncated copy, and takes the next.")
    nvrtc = safeload.load("nvrtc", search=truncated.parent)
    for library in (nvrtc, *safeload.load_all(["cudart", "nvJitLink"]).values()):
        show(library)

    print(f"\nCompiling with that nvrtc:\n  {KERNEL.decode()}")
    for line in compile_to_ptx(nvrtc.cdll).splitlines():
        if line.startswith((".version", ".target", ".visible")):
            print(f"  {line}")


def compile_in_worker(source):
    return compile_to_ptx(safeload.load("nvrtc").cdll, source)


def misuse_nvrtc():
    """Pass a wild pointer as the program, as a faulty binding might."""
    safeload.load("nvrtc").cdll.nvrtcCompileProgram(ctypes.c_void_p(8), 0, None)


def show_executor():
    print("\nFor a call that may crash: in an IsolatedExecutor, only that call fails.")
    with safeload.IsolatedExecutor(load=["nvrtc"]) as pool:
        error = pool.submit(misuse_nvrtc).exception()
        if error is None:
            sys.exit("nvrtc accepted a wild pointer")
        print(f"  A wild pointer: {type(error).__name__}: {str(error).splitlines()[0]}")
        ptx = pool.submit(compile_in_worker, KERNEL).result()
        print(f"  The next call:  {len(ptx.splitlines())} lines of PTX")


def main():
    sound = Path(safeload.find("nvrtc")[0].path)
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder, "site")
        truncated = install_damaged_copy(site, sound)
        show_commands(site, truncated, sound)
        show_load(truncated)
    show_executor()


if __name__ == "__main__":
    main()
