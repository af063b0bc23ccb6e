"""Turns the guard on in a Python that `safeload run` has started, directly or not.

That Python may be of any version and may lack safeload, so this folder uses only old syntax.
"""

import os
import sys

FOLDER = os.path.dirname(os.path.abspath(__file__))
_SETTINGS = os.environ.get("_SAFELOAD_RUN", "")  # a probe's child does not have this variable
_has_started = False


def before_site():
    # type: () -> None
    """Cover the .pth files: with the guard if safeload is known to fit, or else with a stack."""
    if not _SETTINGS:
        return
    _enable_faulthandler()
    _, folder_of_msgpack, commands_python = _SETTINGS.split(os.pathsep, 2)
    if _is_the_commands_python(commands_python):
        folder_of_safeload = os.path.dirname(os.path.dirname(os.path.dirname(FOLDER)))
        sys.path += [folder_of_safeload, folder_of_msgpack]
        try:
            start_guard()
        finally:
            del sys.path[-2:]


def _is_the_commands_python(commands_python):
    # type: (str) -> bool
    """Compare with `sys.executable`. `python` and `python3` in one folder are the same Python."""
    pythons = [commands_python, sys.executable or ""]
    return len({(os.path.dirname(each), os.path.realpath(each)) for each in pythons}) == 1


def start_guard():
    # type: () -> None
    """Turn the guard on once, or say why this Python runs unguarded."""
    global _has_started
    if _has_started or not _SETTINGS:
        return
    _has_started = True
    _enable_faulthandler()
    try:
        modules_before = set(sys.modules)
        from safeload.guarding import launch

        launch.start_guard(modules_before)
    except Exception as error:
        if sys.stderr:
            reason = type(error).__name__ + ": " + str(error)
            sys.stderr.write("safeload: " + sys.executable + " runs unguarded (" + reason + ")\n")


def _enable_faulthandler():
    # type: () -> None
    """Have a crash that the guard cannot prevent leave a stack."""
    try:
        import faulthandler

        faulthandler.enable()
    except Exception:  # in a subinterpreter, in Python 2, or with no stderr
        return
