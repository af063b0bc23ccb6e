"""`--python`: runs `check` or `doctor` in another Python, which borrows this safeload."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import NoReturn

from ...base import files, paths
from ...catalog import wheels
from ...catalog.packages import sites_in
from ...guarding.launch import LENT_PACKAGES, lending_command
from ...system import process

# What pipx and `uv tool` put into the environment that they make for safeload.
_TOOLS_PACKAGES = {
    *LENT_PACKAGES,
    "pystack",
    "safeload",
    "cloudpickle",
    "pip",
    "setuptools",
    "wheel",
}
_INTERPRETERS = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
_SECONDS_TO_ANSWER = 30
# Python 2 can run this too.
_QUESTION = (
    "import sys; implementation = getattr(getattr(sys, 'implementation', 0), 'name', 'cpython'); "
    "print('\\n%s %d %d %d' % ((implementation,) + sys.version_info[:2] "
    "+ ('free-threading' in sys.version,)))"
)


def switch_if_asked(python: str | None, arguments: Sequence[str], is_script: bool) -> None:
    """Go on in another Python, if `--python` names one, or if a tool is to check the active one."""
    if python is None and is_script:
        python = _active_environment()
    if python is not None:
        _run_there(python, arguments)


def _active_environment() -> str | None:
    """Return the active environment, if safeload is installed apart from it as a tool."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    if not active or files.identity(active) in (None, files.identity(sys.prefix)):
        return None
    own = {package.key for package in wheels.installed(sites_in(sys.prefix))}
    is_apart = "safeload" in own and own <= _TOOLS_PACKAGES
    return active if is_apart else None


def _run_there(python: str, arguments: Sequence[str]) -> NoReturn:
    """Replace this process with another Python that runs the command. Raises ValueError."""
    interpreter = _find_interpreter(paths.tidy(python))
    _check_interpreter(interpreter)
    process.exec_program(lending_command(interpreter, arguments), dict(os.environ))


def _find_interpreter(python: str) -> str:
    """Accept an environment's folder, an interpreter's path, or a name on PATH."""
    if os.path.isdir(python):
        candidates = (os.path.normpath(os.path.join(python, name)) for name in _INTERPRETERS)
        found = next(filter(os.path.lexists, candidates), None)
        if found is None:
            raise ValueError(f"the folder {python} is not a Python environment")
    else:
        found = shutil.which(python) or (python if os.path.lexists(python) else None)
        if found is None:
            raise ValueError(f"there is no Python or environment at {python!r}")
    return os.path.abspath(found)  # a link is not followed, since it may lead out of a venv


def _check_interpreter(interpreter: str) -> None:
    """Refuse a program that cannot run this safeload."""
    try:
        done = subprocess.run(
            [interpreter, "-S", "-c", _QUESTION],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS_TO_ANSWER,
        )
        name, *numbers = done.stdout.decode().splitlines()[-1].split()
        major, minor, is_free_threaded = map(int, numbers)
    except OSError as error:
        raise ValueError(f"cannot run {interpreter}: {error.strerror}") from None
    except (subprocess.TimeoutExpired, ValueError, IndexError):
        raise ValueError(f"{interpreter} is not a working Python") from None
    if name != "cpython" or (major, minor) < (3, 10):
        raise ValueError(f"{interpreter} is {name} {major}.{minor}, and not CPython 3.10 or later")
    if is_free_threaded != ("free-threading" in sys.version):  # psutil's extension would crash
        raise ValueError(
            f"only one of {interpreter} and safeload's own Python is free-threaded: "
            "install safeload with that interpreter"
        )
