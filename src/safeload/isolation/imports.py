"""Imports that are tried in a mirrored child first."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from .. import already_loaded
from ..already_loaded import Resident
from ..errors import ProbeUnavailableError, UnsafeImportError
from ..loading import report, session
from ..loading.blame import Inquiry
from ..loading.mirror import Mirror
from ..loading.scene import Scene
from ..parent import Failure, Step
from ..results import Attempt
from ..system import refusals
from ..text import printable


def guarded_import(name: str, timeout: float) -> ModuleType:
    check_name(name)
    if name not in sys.modules:
        with session.Shortages():
            attempt = _try(name, timeout)
        if attempt:
            text = f"cannot import {name} safely\n{report.trail([attempt])}"
            raise UnsafeImportError(text, (attempt,), name)
    return importlib.import_module(name)


def check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"the module's name must be a string, not {name!r}")
    if not all(name.split(".")) or not name.isprintable():
        raise ValueError(f"the module's name must be absolute, such as 'a.b', not {name!r}")


def _try(name: str, timeout: float) -> Attempt | None:
    host, mirror = already_loaded.residents(), Mirror()
    try:
        outcome = mirror.run(host, [("import", name)], timeout)
    finally:
        mirror.close()
    if outcome.failure is None:
        return None
    attempt = explain(name, outcome.failure, outcome.output, host, timeout)
    for key, resident in mirror.absent.items():
        if not attempt.culprit and key in attempt.message:
            raise ProbeUnavailableError(
                f"no verdict on importing {name}: it needs {printable(resident.path)}, "
                "which a child cannot load"
            )
    return attempt


def explain(
    name: str, failure: Failure, output: str, host: Sequence[Resident], timeout: float
) -> Attempt:
    """The attempt for an import that failed among the libraries of `host`, with its culprit."""
    path = _origin(name)
    if failure.status:
        status, message = failure.status, f"the child {failure.text} while importing it"
    else:
        refusal = refusals.explain(failure.text, path, (), ())
        status, message = refusal.status, printable(refusal.message)
    attempt = Attempt(path, "path", status, message, failure.signal, failure.exit_code, output)

    def imports(mirror: Mirror, some: Sequence[Resident], seconds: float) -> list[Step] | None:
        steps: list[Step] = [("import", name)]
        return None if mirror.run(some, steps, seconds).failure else steps

    return Inquiry(Scene(host), timeout, lambda: False).explain(attempt, imports, f"import {name}")


def _origin(name: str) -> str:
    """The module's file, found without importing its parents."""
    parts, where, origin = name.split("."), None, name
    for count in range(1, len(parts) + 1):
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        try:
            specs = (finder.find_spec(".".join(parts[:count]), where) for finder in finders)
            spec = next(filter(None, specs), None)
        except (ImportError, KeyError, AttributeError):  # a finder that wants the parent imported
            break
        if spec is None:
            break
        origin = os.path.abspath(spec.origin) if spec.origin and spec.has_location else origin
        where = list(spec.submodule_search_locations or ())
    return origin
