"""The only place where the host loads anything."""

from __future__ import annotations

import ctypes
import os

from .._util import files
from ..binary import BadBinary
from ..results import Library
from ..system import loader, native
from .choice import reported
from .dependencies import Dependencies
from .plan import make_plan
from .scene import Scene

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from ..already_loaded import LoadedLibrary
    from .choice import Choice


class HostRefused(Exception):
    """The host's loader turned down what the child's took, as when static TLS has run out."""

    def __init__(self, choice: Choice, path: str, error: OSError) -> None:
        self.choice, self.path, self.error = choice, path, error


def still_holds(choices: Sequence[Choice], then: Scene, host: Sequence[LoadedLibrary]) -> bool:
    """Whether the verdicts reached in the scene `then` are good for the `host` of now."""
    present = {resident.loaded_as for resident in host}
    if any(choice.resident and choice.resident.loaded_as not in present for choice in choices):
        return False
    probed = [(choice, choice.passed.plan) for choice in choices if choice.passed]
    if any(plan for _, plan in probed) and _globals(host) != _globals(then.host):
        return False
    scene = Scene(host)
    gained = scene.by_key.keys() - then.by_key.keys()
    for choice, plan in probed:
        if plan and plan.files:
            # Planning again notices a changed file, and a dependency that came or went.
            dependencies = Dependencies(choice.request.search, plan.avoided)
            try:
                library = loader.read(os.fsdecode(plan.opens[-1][0]))
                if plan != make_plan(library, plan.is_global, scene, dependencies):
                    return False
            except BadBinary:
                return False
            if loader.name_key(library.soname or os.path.basename(library.path)) in gained:
                return False
        if plan:
            scene = scene.then(plan)
    return True


def _globals(host: Sequence[LoadedLibrary]) -> list[str]:
    return [resident.loaded_as for resident in host if resident.is_global]


def commit(choices: Sequence[Choice]) -> list[Library] | None:
    """Open every plan as the child did, or none. None if a reused library has just gone."""
    handles: list[int] = []
    try:
        for choice in choices:
            assert choice.passed
            if choice.resident:
                if not native.pin(choice.resident.loaded_as, choice.request.is_global):
                    return None
            elif choice.passed.plan:
                for arguments in choice.passed.plan.opens:
                    try:
                        handles.append(native.open_library(*arguments))
                    except OSError as error:
                        raise HostRefused(choice, os.fsdecode(arguments[0]), error) from None
        handles.clear()
    finally:
        for handle in reversed(handles):
            native.close_library(handle)
    return [_library(choice) for choice in choices]


def _library(choice: Choice) -> Library:
    assert choice.passed
    verdict, resident, target = choice.passed, choice.resident, choice.request.target
    path = verdict.attempt.path
    handle = native.pin(resident.loaded_as if resident else path, False)
    assert handle, f"{path} is not loaded"
    if verdict.plan and (identity := resident.identity if resident else files.identity(path)):
        reported[identity] = verdict.version, verdict.cuda
    return Library(
        target.name,
        path,
        handle,
        verdict.version,
        verdict.attempt.found_via,
        resident is not None,
        choice.attempts,
        ctypes.CDLL(path, handle=handle),
    )
