"""`safeload run`: has each Python that a program starts turn the guard on.

Python imports a module called `sitecustomize` as it starts. `startup/` has one, and goes first on
PYTHONPATH. That module calls `start_guard`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection
from importlib.machinery import PathFinder

from ..child.protocol import RUN_VARIABLE
from . import policy

_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def guarded_environment(strict: bool | None, timeout: float | None) -> dict[str, str]:
    """Return this process's variables, and those that turn the guard on."""
    settled = policy.resolve(strict, timeout)
    if os.pathsep in _STARTUP_FOLDER:
        raise ValueError(f"PYTHONPATH cannot name {_STARTUP_FOLDER}: install safeload elsewhere")
    inherited = os.environ.get("PYTHONPATH")
    entries = inherited.split(os.pathsep) if inherited else []
    entries = [_STARTUP_FOLDER, *[entry for entry in entries if entry != _STARTUP_FOLDER]]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(entries),
        RUN_VARIABLE: f"{settled.is_strict:d},{settled.timeout!r}",
    }


def start_guard(modules_before: Collection[str]) -> None:
    """Turn the guard on in a Python that is starting, and had `modules_before` without safeload."""
    strict, timeout = os.environ[RUN_VARIABLE].split(",")
    policy.guard_process(policy.resolve(strict == "1", float(timeout)))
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
