"""Import safeload as if on macOS, and print the error of a load."""

import importlib
import sys

importlib.import_module("ctypes")  # which would not import under a false name
sys.platform = "darwin"
safeload = importlib.import_module("safeload")
try:
    safeload.load("z")
except safeload.SafeloadError as error:
    print(error)
