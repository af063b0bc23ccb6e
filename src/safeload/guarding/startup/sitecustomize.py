"""Turns the guard on in a Python that `safeload run` has started, directly or not.

That Python may be of any version and may lack safeload, so this file uses only old syntax.
"""

import os
import sys

_RUN_VARIABLE = "_SAFELOAD_RUN"  # a probe's child does not have it


def _leave_the_module_path():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]


def _start_guard():
    # type: () -> None
    try:
        import faulthandler

        if sys.stderr:
            faulthandler.enable()  # a crash that the guard cannot prevent then leaves a stack
        modules_before = set(sys.modules)
        from safeload.guarding.launch import start_guard

        start_guard(modules_before)
    except Exception as error:
        if sys.stderr:
            reason = type(error).__name__ + ": " + str(error)
            sys.stderr.write("safeload: " + sys.executable + " runs unguarded (" + reason + ")\n")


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


_leave_the_module_path()
if _RUN_VARIABLE in os.environ:
    _start_guard()
_run_the_programs_own()
