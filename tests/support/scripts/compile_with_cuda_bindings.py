"""Compile a kernel through cuda-bindings, after patching cuda-pathfinder."""

import importlib

import safeload

safeload.pathfinder.install()
nvrtc = importlib.import_module("cuda.bindings.nvrtc")
_, program = nvrtc.nvrtcCreateProgram(b"__global__ void k() {}", b"k.cu", 0, [], [])
print(nvrtc.nvrtcCompileProgram(program, 0, [])[0].name, nvrtc.nvrtcGetPTXSize(program)[1] > 0)
