"""Show check, run and explain on a damaged wheel of NVIDIA's, and then load. Needs no GPU."""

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


def install_damaged_copy(site):
    """Copy the wheel into a folder, and cut its library short as a full disk would."""
    sound = Path(safeload.find("nvrtc")[0].path)
    wheel = metadata.distribution(WHEEL)
    for name in wheel.files:
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(wheel.locate_file(name), site / name)
    truncated = site / sound.relative_to(wheel.locate_file(""))
    os.truncate(truncated, 1_000_000)
    return truncated


def run(line, site):
    """Run a command beside the damaged wheel, show what it prints, and return its status."""
    print(f"  $ {line}", flush=True)
    programs = {"python": [sys.executable], "safeload": [sys.executable, "-m", "safeload"]}
    command = [part for word in line.split() for part in programs.get(word, [word])]
    env = os.environ | {"PYTHONPATH": str(site)}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=site.parent, env=env, check=False, **output)
    print(textwrap.indent(done.stdout, "    "), end="")
    status = done.returncode
    print(f"    killed by {signal.Signals(-status).name}" if status < 0 else f"    status {status}")
    return status


def show_three_verbs(site, truncated):
    site.with_name("app.py").write_text(APP.format(library=str(truncated)), "utf-8")
    print(f"app.py knows nothing of safeload. It opens a truncated library of {WHEEL}:")
    run("python app.py", site)
    print("\nBefore: check finds the fault in the environment.")
    if run(f"safeload check {WHEEL}", site) != 1:
        sys.exit("check did not find the fault")
    print("\nDuring: run turns the crash into an exception, which app.py handles.")
    if run("safeload run python app.py", site) != 0:
        sys.exit("the guard did not save app.py")
    print("\nAfter: explain says why app.py crashes.")
    run("safeload explain python app.py", site)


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


def main():
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder, "site")
        truncated = install_damaged_copy(site)
        show_three_verbs(site, truncated)
        show_load(truncated)


if __name__ == "__main__":
    main()
