"""Turns the guard on if `encodings` has not, and then runs the program's own `sitecustomize`."""

import os
import sys


def _start_guard_and_leave():
    # type: () -> None
    startup = __import__("_safeload_startup")
    del sys.modules["_safeload_startup"]
    startup.start_explaining()
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != startup.FOLDER]
    startup.start_guard()


def _run_the_programs_own():
    # type: () -> None
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)  # the import system expects one


_start_guard_and_leave()
_run_the_programs_own()
