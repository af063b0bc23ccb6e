"""`safeload run`: has each Python that a program starts turn the guard on.

`startup/` goes first on PYTHONPATH, and has two modules that Python imports as it starts.
`encodings` starts the guard before `site` runs the .pth files, in the Python that ran the command.
`sitecustomize` starts it in any other Python, which finds its own safeload only through `site`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from importlib.machinery import PathFinder

from ..steps import RUN_VARIABLE
from ..system import loader
from . import guard

_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def guarded_environment(strict: bool | None, timeout: float | None) -> dict[str, str]:
    """Return this process's variables, and those that turn the guard on."""
    settled = guard.resolve(strict, timeout)
    # Before `site` has run, msgpack is not on the module path.
    msgpack_site = os.path.dirname(os.path.abspath(sys.modules["_safeload_msgpack"].__path__[0]))
    for folder in (_STARTUP_FOLDER, msgpack_site):
        if os.pathsep in folder:
            raise ValueError(f"PYTHONPATH cannot name {folder}: install safeload elsewhere")
    settings = f"{settled.is_strict:d},{settled.timeout!r}", msgpack_site, sys.executable
    inherited = os.environ.get("PYTHONPATH")
    entries = inherited.split(os.pathsep) if inherited else []
    entries = [_STARTUP_FOLDER, *[entry for entry in entries if entry != _STARTUP_FOLDER]]
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(entries),
        RUN_VARIABLE: os.pathsep.join(settings),
    }
    # In the C locale, Python sets LC_CTYPE as it starts (PEP 538).
    variables.pop("LC_CTYPE", None)
    if "LC_CTYPE" in loader.variables_at_start():
        variables["LC_CTYPE"] = loader.variables_at_start()["LC_CTYPE"]
    return variables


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
