"""`safeload run`: has each Python that a program starts turn the guard on.

`startup/` goes first on PYTHONPATH, and has two modules that Python imports as it starts.
`encodings` starts the guard before `site` runs the .pth files, in the Python that ran the command.
`sitecustomize` starts it in any other Python, since only `site` shows whether that Python has a
safeload of its own. A Python that has none is lent this one.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import PathFinder

from ..base.modules import folder_of
from ..engine.cache import passes as cache
from ..engine.request import CACHE_VARIABLE
from ..steps import RUN_VARIABLE
from ..system import loader
from . import guard

STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
LENT_PACKAGES = ("msgpack", "packaging", "psutil")  # in the order that the script expects
_PYTHON = re.compile(r"python[\d.]*[dtw]?(\.exe)?", re.IGNORECASE)
_SHORT_OPTIONS = re.compile(r"-(?=\w)(?P<flags>[^cmWX]*)(?P<with_value>[cmWX]?)")


def guarded_environment(
    command: Sequence[str], strict: bool | None, timeout: float | None
) -> dict[str, str]:
    """Return this process's variables, and those that turn the guard on for a command."""
    settled = guard.resolve(strict, timeout)
    if settled.is_strict and (option := _option_that_bars_the_guard(command)):
        raise ValueError(f"a Python that is started with -{option} cannot be guarded")
    dependencies = [folder_of("msgpack"), folder_of("packaging")]
    _check_folders(dependencies)
    settings = f"{settled.is_strict:d},{settled.timeout!r}", *dependencies, sys.executable
    variables = startup_environment() | {RUN_VARIABLE: os.pathsep.join(settings)}
    if cache_folder := cache.folder():  # absolute, since the program may change its folder
        variables[CACHE_VARIABLE] = cache_folder
        cache.warn_if_unwritable(cache_folder)
    return variables


def startup_environment() -> dict[str, str]:
    """Return this process's variables, with which each Python imports the start-up folder."""
    _check_folders([STARTUP_FOLDER])
    inherited = os.environ.get("PYTHONPATH")
    entries = inherited.split(os.pathsep) if inherited else []
    entries = [STARTUP_FOLDER, *[entry for entry in entries if entry != STARTUP_FOLDER]]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(entries)}
    # In the C locale, Python sets LC_CTYPE as it starts (PEP 538).
    variables.pop("LC_CTYPE", None)
    if "LC_CTYPE" in loader.variables_at_start():
        variables["LC_CTYPE"] = loader.variables_at_start()["LC_CTYPE"]
    return variables


def lending_command(interpreter: str, arguments: Sequence[str]) -> list[str]:
    """Return the command with which another Python borrows this safeload, and runs its command."""
    script = os.path.join(STARTUP_FOLDER, "_safeload_startup.py")
    return [interpreter, script, *map(folder_of, LENT_PACKAGES), *arguments]


def _check_folders(folders: Sequence[str]) -> None:
    for folder in folders:
        if os.pathsep in folder:
            raise ValueError(f"PYTHONPATH cannot name {folder}: install safeload elsewhere")


def _option_that_bars_the_guard(command: Sequence[str]) -> str | None:
    """Find -I, -E or -S among the options of a command that is a Python."""
    if not _PYTHON.fullmatch(os.path.basename(command[0])):
        return None
    words = iter(command[1:])
    for word in words:
        if word == "--check-hash-based-pycs":  # the only long option that a program may follow
            next(words, None)
            continue
        option = _SHORT_OPTIONS.match(word)
        if option is None:  # the program's name
            break
        if barring := re.search("[IES]", option["flags"]):
            return barring[0]
        if option["with_value"] in ("c", "m"):  # the rest belongs to the program
            break
        if option["with_value"] and option.end() == len(word):
            next(words, None)
    return None


def start_guard(modules_before: Collection[str]) -> None:
    """Turn the guard on in a Python that is starting, and had `modules_before` without safeload."""
    strict, timeout = os.environ[RUN_VARIABLE].partition(os.pathsep)[0].split(",")
    guard.start(guard.resolve(strict == "1", float(timeout)))
    _forget_shadowed_modules(sys.modules.keys() - modules_before)


def _forget_shadowed_modules(imported: Collection[str]) -> None:
    """Let the program have its own `resource.py`, say. Its folder is not on `sys.path` yet."""
    if getattr(sys.flags, "safe_path", False):
        return
    program = sys.argv[0] if getattr(sys, "argv", None) else ""
    if program in ("", "-", "-c", "-m"):
        folder = ""
    elif os.path.isdir(program):
        folder = program
    else:
        folder = os.path.dirname(os.path.realpath(program))

    had_finder = set(sys.path_importer_cache)
    for name in imported:
        package = name.partition(".")[0]
        if package != "safeload" and package not in sys.builtin_module_names:
            spec = PathFinder.find_spec(package, [folder])
            if spec and spec.origin:
                del sys.modules[name]
    for entry in sys.path_importer_cache.keys() - had_finder:
        del sys.path_importer_cache[entry]  # Python tells a script from an archive by this cache
