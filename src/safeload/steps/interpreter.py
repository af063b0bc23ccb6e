"""The command line that starts a child."""

from __future__ import annotations

import os
import sys

from ..base import files, paths
from ..base.errors import ProbeUnavailableError
from ..system import process
from .protocol import DEPTH_VARIABLE, WITHHELD_PREFIX

MAX_DEPTH = 6  # children of children; a marked test that isolates a function that loads needs 3

# Not a script, which would be compiled anew each time. The first step drops the working
# directory, where a stray struct.py would shadow the real one.
_BOOTSTRAP = (
    "import gc, sys; gc.disable(); sys.path[:] = filter(None, sys.path); "
    "package = sys.modules['safeload_child'] = type(sys)('safeload_child'); "
    "package.__path__ = [sys.argv[1]]; "
    "from safeload_child.child_probe import main; main()"
)
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_SHARED_FLAGS = {"isolated": "I", "ignore_environment": "E", "no_user_site": "s", "no_site": "S"}


def command(environment: dict[str, str], runs_python: bool) -> list[str]:
    """Return the child's command, and add to `environment` what the child needs.

    A child that runs the user's Python starts as the host did, with `site` and so with editable
    installs. Any other child skips all that, and starts in a third of the time.
    """
    depth = os.environ.get(DEPTH_VARIABLE, "")
    level = int(depth) + 1 if depth.isdecimal() else 1
    if level > MAX_DEPTH:
        raise ProbeUnavailableError(
            "safeload's child would start children without end. Either it is not a plain Python "
            "interpreter (set SAFELOAD_PYTHON to one), or what it imports calls safeload again."
        )
    # Only a true child lowers this again, so a host program started by mistake cannot loop.
    environment[DEPTH_VARIABLE] = str(MAX_DEPTH)

    # PYTHONHOME may have been set since the host started, for some other Python.
    home = environment.get("PYTHONHOME", "").split(os.pathsep)[0]
    needs_home = bool(home) and files.identity(home) == files.identity(sys.base_prefix)
    if not needs_home:
        withhold(environment, ["PYTHONHOME"])

    if runs_python:
        flags = [f"-{letter}" for name, letter in _SHARED_FLAGS.items() if getattr(sys.flags, name)]
        flags += ["-u", f"-Xutf8={sys.flags.utf8_mode}", *["-O"] * sys.flags.optimize]
    elif needs_home:  # which -I would ignore, along with these others
        flags = ["-S"]
        others = [
            name for name in environment if name.startswith("PYTHON") and name != "PYTHONHOME"
        ]
        withhold(environment, others)
    else:
        flags = ["-I", "-S"]
    if sys.dont_write_bytecode:
        flags.append("-B")
    return [
        _find_interpreter(environment),
        *flags,
        "-c",
        _BOOTSTRAP,
        _PACKAGE,
        str(level),
    ]


def withhold(environment: dict[str, str], names: list[str]) -> None:
    """Hide variables from the child's Python. The child restores them for the libraries."""
    for name in names:
        if name in environment:
            environment[WITHHELD_PREFIX + name] = environment.pop(name)


def _find_interpreter(environment: dict[str, str]) -> str:
    chosen = paths.tidy(os.environ.get("SAFELOAD_PYTHON", ""))
    if os.path.dirname(chosen):
        return paths.absolute(chosen)
    if chosen:
        return _first_program(paths.from_variable("PATH"), [chosen]) or chosen
    if _executable_is_python():
        return process.direct_interpreter(environment)

    versioned = f"python{sys.version_info.major}.{sys.version_info.minor}"
    folders = []
    for prefix in (sys.prefix, sys.base_prefix):
        folders += [os.path.join(prefix, "bin"), prefix]
    found = _first_program(folders, [versioned, "python.exe"])
    found = found or _first_program(paths.from_variable("PATH"), [versioned])
    if found is None:
        raise ProbeUnavailableError(
            f"no Python interpreter was found for the child ({sys.executable!r} is not one). "
            f"Set SAFELOAD_PYTHON to the path of {versioned}."
        )
    return found


def _executable_is_python() -> bool:
    """Check `sys.executable`. Under uWSGI, mod_wsgi or PyInstaller it is the host program."""
    if getattr(sys, "frozen", False) or not os.path.isfile(sys.executable or ""):
        return False
    name = os.path.basename(sys.executable).lower().removesuffix(".exe")
    return name.rstrip("0123456789.dtw") == "python"


def _first_program(folders: list[str], names: list[str]) -> str | None:
    for folder in folders:
        for name in names:
            path = os.path.join(folder, name)
            if os.path.isfile(path) and os.access(path, os.X_OK):
                return path
    return None
