"""Print, as JSON, every path that a pathfinder module gives: MODULE SITE_PACKAGES..."""

import importlib
import json
import os
import site
import sys

site.getsitepackages = lambda *_: sys.argv[2:]  # the peer looks nowhere else
sys.path += sys.argv[2:]
face = importlib.import_module(sys.argv[1])
libraries = importlib.import_module("cuda.pathfinder._dynamic_libs.descriptor_catalog")
headers = importlib.import_module("cuda.pathfinder._headers.header_descriptor_catalog")

questions = [
    *[(face.find_nvidia_header_directory, each.name) for each in headers.HEADER_DESCRIPTOR_CATALOG],
    *[(face.find_nvidia_binary_utility, name) for name in face.SUPPORTED_BINARY_UTILITIES],
    *[(face.find_static_lib, name) for name in face.SUPPORTED_STATIC_LIBS],
    *[(face.find_bitcode_lib, name) for name in face.SUPPORTED_BITCODE_LIBS],
    *[(face.load_nvidia_dynamic_lib, each.name) for each in libraries.DESCRIPTOR_CATALOG],
]
answers = {}
for function, name in questions:
    try:
        answer = function(name)
    except (RuntimeError, OSError):
        continue
    if answer:
        path = getattr(answer, "abs_path", answer)
        answers[f"{function.__name__} {name}"] = os.path.realpath(path)
print(json.dumps(answers))
