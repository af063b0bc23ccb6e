"""Load one DLL for good, and go on loading and unloading another: STAYS CHURNS."""

import _ctypes
import ctypes
import sys
import threading


def churn():
    while True:
        _ctypes.FreeLibrary(ctypes.CDLL(sys.argv[2])._handle)


ctypes.CDLL(sys.argv[1])
threading.Thread(target=churn, daemon=True).start()
