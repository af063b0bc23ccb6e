"""The command line that starts a child."""

from __future__ import annotations

import os
import sys

import msgpack

from ._util import paths
from .child_probe import DEPTH_VARIABLE
from .errors import ProbeUnavailableError
from .system import process

MAX_DEPTH = 6  # children of children; a marked test that isolates a function that loads needs 3

# Not a script, which would be compiled anew each time. The first step drops the working
# directory, where a stray struct.py would shadow the real one.
_BOOTSTRAP = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "package = sys.modules['safeload_child'] = type(sys)('safeload_child'); "
    "package.__path__ = [sys.argv[2]]; "
    "from safeload_child.child_probe import main; main()"
)
_HERE = os.path.dirname(os.path.abspath(__file__))
_MSGPACK = os.path.dirname(os.path.dirname(os.path.abspath(msgpack.__file__)))
_SHARED_FLAGS = {"isolated": "I", "ignore_environment": "E", "no_user_site": "s", "no_site": "S"}


def command(environment: dict[str, str], runs_python: bool) -> list[str]:
    """The child's command; `environment` gains what it needs.

    A child that `runs_python` of the user's starts as the host did, with `site` and so with
    editable installs. Any other skips all that, and starts in a third of the time.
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

    flags = ["-I", "-S"]
    if runs_python:
        flags = [f"-{letter}" for name, letter in _SHARED_FLAGS.items() if getattr(sys.flags, name)]
        flags += ["-u", f"-Xutf8={sys.flags.utf8_mode}", *["-O"] * sys.flags.optimize]
    if sys.dont_write_bytecode:
        flags.append("-B")
    return [_find(environment), *flags, "-c", _BOOTSTRAP, _MSGPACK, _HERE, str(level)]


def _find(environment: dict[str, str]) -> str:
    if chosen := paths.tidy(os.environ.get("SAFELOAD_PYTHON", "")):
        if not os.path.dirname(chosen):
            return _first_program(paths.from_variable("PATH"), [chosen]) or chosen
        return paths.absolute(chosen)

    # Under uWSGI, mod_wsgi or PyInstaller, sys.executable is the host program.
    name = os.path.basename(sys.executable or "").lower().removesuffix(".exe")
    is_python = name.rstrip("0123456789.dtw") == "python" and not getattr(sys, "frozen", False)
    if is_python and os.path.isfile(sys.executable):
        return process.direct_interpreter(environment)

    versioned = "python{}.{}".format(*sys.version_info)
    homes = [os.path.join(p, sub) for p in (sys.prefix, sys.base_prefix) for sub in ("bin", "")]
    found = _first_program(homes, [versioned, "python.exe"])
    if found := found or _first_program(paths.from_variable("PATH"), [versioned]):
        return found
    raise ProbeUnavailableError(
        f"no Python interpreter was found for the child ({sys.executable!r} is not one). "
        f"Set SAFELOAD_PYTHON to the path of {versioned}."
    )


def _first_program(folders: list[str], names: list[str]) -> str | None:
    programs = (os.path.join(folder, name) for folder in folders for name in names)
    return next((p for p in programs if os.path.isfile(p) and os.access(p, os.X_OK)), None)
