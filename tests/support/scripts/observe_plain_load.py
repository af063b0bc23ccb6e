"""Loads a library with ctypes, and prints the hazards that show, without any code of safeload's."""

import ctypes
import os
import re
import signal
import sys
from pathlib import Path


def observe():
    status = Path("/proc/self/status").read_text()
    ignored, caught = (int(mask, 16) for mask in re.findall(r"Sig(?:Ign|Cgt):\s*(\w+)", status))
    action = ctypes.create_string_buffer(256)
    ctypes.CDLL(None).sigaction(signal.SIGINT, None, action)
    smallest, one = float("5e-324"), float("1")
    return {
        "floating-point": ((smallest * 2).hex(), one + smallest, one - smallest),
        "signals": (
            action.raw[:8],
            [mask >> (signal.SIGTERM - 1) & 1 for mask in (ignored, caught)],
            (ignored | caught) >> (signal.SIGPIPE - 1) & 1,
            signal.alarm(0),
        ),
        "working-directory": os.getcwd(),
        "descriptors": [os.path.realpath(f"/proc/self/fd/{number}") for number in range(3)],
    }


report = os.fdopen(os.dup(1), "w")
before = observe()
ctypes.CDLL(sys.argv[1])
after = observe()
print(
    "hazards:", *[name for name in before if before[name] != after[name]], file=report, flush=True
)
ctypes.CDLL(None).exit(0)
