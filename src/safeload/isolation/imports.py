"""Imports that are tried in a mirrored child first."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from .. import already_loaded
from .._util.shortages import os_errors_as_unavailable
from .._util.text import printable
from ..already_loaded import LoadedLibrary
from ..errors import ProbeUnavailableError, UnsafeImportError
from ..loading import report
from ..loading.blame import Inquiry
from ..loading.mirror import Mirror
from ..loading.scene import Scene
from ..parent import Failure, Step
from ..results import Attempt
from ..system import refusals


def guarded_import(name: str, timeout: float) -> ModuleType:
    check_name(name)
    if name not in sys.modules:
        with os_errors_as_unavailable():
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
    host, mirror = already_loaded.libraries(), Mirror()
    try:
        outcome = mirror.run(host, [_step(name)], timeout)
    finally:
        mirror.close()
    if outcome.failure is None:
        if outcome.values == [False] and _specs(name):
            raise ProbeUnavailableError(
                f"no verdict on importing {name}: only this process can find it, and it has no file"
            )
        return None
    attempt = explain(name, outcome.failure, outcome.output, host, timeout)
    for resident in mirror.absent:
        if not attempt.culprit and resident.key in attempt.message:
            raise ProbeUnavailableError(
                f"no verdict on importing {name}: it needs {printable(resident.path)}, "
                "which a child cannot load"
            )
    return attempt


def explain(
    name: str, failure: Failure, output: str, host: Sequence[LoadedLibrary], timeout: float
) -> Attempt:
    """The attempt for an import that failed among the libraries of `host`, with its culprit."""
    path = next(filter(None, map(_file_of, reversed(_specs(name)))), name)
    if failure.status:
        status, message = failure.status, f"the child {failure.text} while importing it"
    else:
        refusal = refusals.explain(failure.text, path, (), ())
        status, message = refusal.status, printable(refusal.message)
    attempt = Attempt(path, "path", status, message, failure.signal, failure.exit_code, output)

    def imports(mirror: Mirror, some: Sequence[LoadedLibrary], seconds: float) -> list[Step] | None:
        steps = [_step(name)]
        return None if mirror.run(some, steps, seconds).failure else steps

    return Inquiry(Scene(host), timeout, lambda: False).explain(attempt, imports, f"import {name}")


def _step(name: str) -> Step:
    origin = next(map(_file_of, _specs(name)), None)
    return "import", name, os.fsencode(origin) if origin else None


def _file_of(spec: ModuleSpec) -> str | None:
    return os.path.abspath(spec.origin) if spec.origin and spec.has_location else None


def _specs(name: str) -> list[ModuleSpec]:
    """Of the module's parents and of itself, as far as they are found without importing any."""
    parts = name.split(".")
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    specs: list[ModuleSpec] = []
    for count in range(1, len(parts) + 1):
        dotted = ".".join(parts[:count])
        try:
            where = list(specs[-1].submodule_search_locations or ()) if specs else None
            found = (finder.find_spec(dotted, where) for finder in finders)
            spec = getattr(sys.modules.get(dotted), "__spec__", None) or next(filter(None, found))
        except (StopIteration, ImportError, KeyError, AttributeError):  # some want the parent
            break
        specs.append(spec)
    return specs
