"""Load NVIDIA's real libraries, compile a kernel, and survive a truncated copy. Needs no GPU."""

import ctypes
import logging
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import safeload

KERNEL = b'extern "C" __global__ void twice(float *x) { x[threadIdx.x] *= 2; }'
APP = """\
import ctypes, sys

try:
    ctypes.CDLL(sys.argv[1])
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


def run_app(truncated, *launcher):
    """Run a script that knows nothing of safeload, and show how it ends."""
    print("  $", *launcher, "python app.py", truncated.name, flush=True)
    prefix = [sys.executable, "-m", *launcher] if launcher else []
    command = [*prefix, sys.executable, "app.py", truncated]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    done = subprocess.run(command, cwd=truncated.parent, check=False, **output)
    print(textwrap.indent(done.stdout, "    "), end="")
    status = done.returncode
    print(f"    killed by {signal.Signals(-status).name}" if status < 0 else f"    status {status}")
    return status


def show_guard(truncated):
    truncated.with_name("app.py").write_text(APP)
    print("\nAn unchanged script opens that truncated copy, first alone and then under the guard:")
    run_app(truncated)
    if run_app(truncated, "safeload", "run"):
        sys.exit("the guard did not save the script")


def main():
    logging.basicConfig(stream=sys.stdout, format="  %(levelname)s %(message)s")
    print("Loading cudart and nvJitLink, each after it has passed in a child:")
    for library in safeload.load_all(["cudart", "nvJitLink"]).values():
        show(library)

    print("\nLoading nvrtc, with a truncated copy first in the search:")
    sound = Path(safeload.find("nvrtc")[0].path)
    with tempfile.TemporaryDirectory() as folder, sound.open("rb") as file:
        truncated = Path(folder, sound.name)
        truncated.write_bytes(file.read(1_000_000))
        nvrtc = safeload.load("nvrtc", search=folder)
        show(nvrtc)

        print(f"\nCompiling with that nvrtc:\n  {KERNEL.decode()}")
        for line in compile_to_ptx(nvrtc.cdll).splitlines():
            if line.startswith((".version", ".target", ".visible")):
                print(f"  {line}")

        show_guard(truncated)


if __name__ == "__main__":
    main()
