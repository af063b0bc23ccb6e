"""Import safeload as if on macOS, and print the error of a load."""

import ctypes
import importlib
import sys

look_up = ctypes.CDLL.__getitem__
ABSENT = ("dlinfo", "ppoll", "dl_iterate_phdr")


def look_up_as_on_macos(library, name):
    if name in ABSENT:
        raise AttributeError(name)
    function = look_up(library, name)
    if name != "dlsym":
        return function
    function.restype, function.argtypes = ctypes.c_void_p, (ctypes.c_void_p, ctypes.c_char_p)
    return lambda handle, text: None if text.decode() in ABSENT else function(handle, text)


ctypes.CDLL.__getitem__ = look_up_as_on_macos
sys.platform = "darwin"
safeload = importlib.import_module("safeload")
try:
    safeload.load("z")
except safeload.SafeloadError as error:
    print(error)
