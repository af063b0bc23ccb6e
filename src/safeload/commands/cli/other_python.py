"""`--python`: runs `check` or `doctor` in another Python, which borrows this safeload."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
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
_TOOL_RECEIPTS = ("pipx_metadata.json", "uv-receipt.toml")
_INTERPRETERS = ("bin/python", "bin/python3", "Scripts/python.exe", "python.exe")
_SECONDS_TO_ANSWER = 30
# Python 2 can run this too.
_QUESTION = (
    "import sys; implementation = getattr(getattr(sys, 'implementation', 0), 'name', 'cpython'); "
    "print('\\n%s %d %d %d' % ((implementation,) + sys.version_info[:2] "
    "+ ('free-threading' in sys.version,)))"
)


def switch_if_asked(options: Namespace, arguments: Sequence[str], is_script: bool) -> None:
    """Go on in another Python, if `--python` names one, or if safeload is installed as a tool.

    A tool takes the active environment, or else the project's. Raises ValueError if `check` would
    be left with only the tool's own packages.
    """
    python = options.python
    if python is None and is_script and _is_installed_apart():
        python = _active_environment() or _projects_environment()
        if python is None and options.run.endswith("check") and not _has_other_packages():
            raise ValueError(
                "there is no environment to check, since safeload is installed apart as a tool: "
                "activate one, go to a project that has a .venv, or give --python"
            )
        if python and files.identity(python) == files.identity(sys.prefix):
            return
    if python is not None:
        _run_there(python, arguments)


def _is_installed_apart() -> bool:
    own = {package.key for package in wheels.installed(sites_in(sys.prefix))}
    has_receipt = any(os.path.isfile(os.path.join(sys.prefix, name)) for name in _TOOL_RECEIPTS)
    return "safeload" in own and (own <= _TOOLS_PACKAGES or has_receipt)


def _has_other_packages() -> bool:
    """Say whether PYTHONPATH has brought in packages."""
    own_sites = list(map(files.identity, sites_in(sys.prefix)))
    return any(files.identity(each.root) not in own_sites for each in wheels.installed())


def _active_environment() -> str | None:
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX")
    return active if active and os.path.isdir(active) else None


def _projects_environment() -> str | None:
    """Return the nearest .venv in or above the working directory, as uv does."""
    nearby = (folder / ".venv" for folder in (Path.cwd(), *Path.cwd().parents))
    return next((str(each) for each in nearby if (each / "pyvenv.cfg").is_file()), None)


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
