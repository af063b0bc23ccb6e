"""Load NVIDIA's real libraries, pass over a truncated copy, and compile a kernel. Needs no GPU."""

import ctypes
import logging
import sys
import tempfile
from pathlib import Path

import safeload

KERNEL = b'extern "C" __global__ void twice(float *x) { x[threadIdx.x] *= 2; }'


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


def main():
    logging.basicConfig(stream=sys.stdout, format="  %(levelname)s %(message)s")
    print("Loading cudart and nvJitLink, each after it has passed in a child:")
    for library in safeload.load_all(["cudart", "nvJitLink"]).values():
        show(library)

    print("\nLoading nvrtc, with a truncated copy first in the search:")
    sound = Path(safeload.find("nvrtc")[0].path)
    with tempfile.TemporaryDirectory() as folder, sound.open("rb") as file:
        Path(folder, sound.name).write_bytes(file.read(1_000_000))
        nvrtc = safeload.load("nvrtc", search=folder)
    show(nvrtc)

    print(f"\nCompiling with that nvrtc:\n  {KERNEL.decode()}")
    for line in compile_to_ptx(nvrtc.cdll).splitlines():
        if line.startswith((".version", ".target", ".visible")):
            print(f"  {line}")


if __name__ == "__main__":
    main()
