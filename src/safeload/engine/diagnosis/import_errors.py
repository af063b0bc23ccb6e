"""Finds the native cause of an exception that an import has raised, if there is one.

A package often catches the loader's error, and raises one of its own. The child has recorded every
load, so the exception can be traced back to one of those.
"""

from __future__ import annotations

import os
import re
import signal

from ...base.causes import (
    OPTIONAL_EXTENSIONS,
    AbsentExtension,
    ChildDeath,
    ForeignBuild,
    ImportRaised,
    InitRaised,
    UndefinedSymbol,
)
from ...base.modules import with_parents
from ...catalog import wheels
from ...catalog.packages import module_name
from ...steps.importing import Imported, NativeLoad, loads_in
from ...system import loader
from ..host import Host
from ..planning.plan import Plan
from ..trial import outcomes
from ..verdict import Verdict

# How an exception's text starts if a failed load is enough to explain the exception.
_FOR_A_FAILED_LOAD = ("ImportError", "OSError", "SystemExit", "ModuleNotFoundError")
_ABSENT_MODULE = "ModuleNotFoundError: No module named"
_ABSENT_SETTING = "KeyError"
# What ctypes and cffi raise for a function that a library lacks, on Linux and on Windows.
_ABSENT_FUNCTION = re.compile(
    r"AttributeError: .*(?:: undefined symbol: |function(?:/symbol)? '(?=\w+' not found))(\w+)"
)


def with_native_cause(verdict: Verdict, plan: Plan, host: Host) -> Verdict:
    """Return the verdict on a failed import, with the closest cause and with its alternatives.

    The first of these that applies is the cause. If none does, the cause stays `ImportRaised`.

    1. A failed load that the exception quotes. The child has found that one.
    2. A standard extension module that this Python lacks.
    3. A library that has sent the child SIGINT, as OpenBLAS does if it cannot start its threads.
    4. A failed load that has probably led to the exception. See `_load_behind`.
    5. The init function of an extension module, if that has raised the exception.
    6. A function that ctypes or cffi has not found in a library.
    7. An extension module that is installed only for another Python.
    """
    imported = verdict.reply(Imported) or Imported()
    if not (isinstance(verdict.cause, ImportRaised) or imported.refused_load is not None):
        return verdict
    refused, loads = outcomes.refused_loads(verdict, plan, host), loads_in(verdict.trial.events)
    if not isinstance(verdict.cause, ImportRaised):
        return _with_alternatives(verdict, refused, verdict)

    text = verdict.cause.text
    absent_module = text.removeprefix(_ABSENT_MODULE).strip(" '")
    if absent_module in OPTIONAL_EXTENSIONS:
        return verdict._replace(cause=AbsentExtension(absent_module))
    if text.startswith("KeyboardInterrupt") and loads:
        last_file = list(loads.values())[-1].call.path
        death = ChildDeath("crashed", "was sent SIGINT", signal.SIGINT, file=last_file)
        return verdict._replace(cause=death)
    init = loads.get(imported.failed_init) if imported.failed_init is not None else None
    suspects = [each for each in refused if init is None or _load_of(each).number > init.number]
    # Packages also try other systems' names, and often try those last.
    suspects = [
        each for each in suspects if loader.is_file_name(_load_of(each).call.path)
    ] or suspects
    if failure := _load_behind(text, suspects, verdict):
        return _with_alternatives(failure, refused, verdict)
    loaded = [path for load in loads.values() for path in load.added_paths]
    if init:
        loaded += [library.path for library in host.libraries]
        return verdict._replace(cause=InitRaised(init.call.path, text, tuple(loaded)))
    if absent := _ABSENT_FUNCTION.match(text):
        provider = _library_asked(text, list(loads.values()))
        return verdict._replace(
            cause=UndefinedSymbol(plan.candidate.path, absent[1], None, provider)
        )
    if file := _foreign_extension(plan.module or "", text):
        return verdict._replace(cause=ForeignBuild(file))
    return verdict


def _load_of(refused: Verdict) -> NativeLoad:
    assert refused.trial.failed_load is not None
    return refused.trial.failed_load


def _load_behind(text: str, refused: list[Verdict], whole: Verdict) -> Verdict | None:
    """Find the failed load that has led to an exception which does not quote the loader.

    That is a load whose library the exception names. Otherwise it is the last load for which
    nothing stood in, if the exception is of a type that packages raise for a failed load. For any
    other type, no other library may have been opened since.
    """
    if text.startswith((_ABSENT_MODULE, _ABSENT_SETTING)):
        return None
    for failure in refused:
        name = os.path.basename(_load_of(failure).call.path).partition(".")[0]
        if name.startswith("lib") and re.search(rf"\b{re.escape(name)}\b", text):
            return failure
    unsolved = [each for each in refused if not outcomes.has_alternative(each, whole)]
    if not unsolved or text.startswith(_FOR_A_FAILED_LOAD):
        return unsolved[-1] if unsolved else None
    failed = _load_of(unsolved[-1])
    later = [each for each in loads_in(whole.trial.events).values() if each.number > failed.number]
    return None if any(each.is_open for each in later) else unsolved[-1]


def _with_alternatives(failure: Verdict, refused: list[Verdict], whole: Verdict) -> Verdict:
    """Gather the files that an import tried in turn. The likeliest of them stands for all."""
    failed = _load_of(failure)
    tried = [each for each in refused if _load_of(each).is_in_place_of(failed)]
    if os.path.dirname(failed.call.path):  # a lookup may have been for any other library
        tried = [each for each in tried if not _load_of(each).is_lookup]
    first, *others = sorted(tried, key=lambda each: _improbability(_load_of(each))) or [failure]
    others = [each for each in others if loader.is_file_name(_load_of(each).call.path)]
    return first.within(whole).with_diagnosis(alternatives=tuple(others))


def _improbability(load: NativeLoad) -> tuple[bool, ...]:
    """Rank an attempt. Packages also try other systems' names, and paths where nothing is."""
    path = load.call.path
    is_absent_path = bool(os.path.dirname(path)) and not os.path.exists(path)
    return not loader.is_file_name(path), is_absent_path, load.is_lookup


def _library_asked(text: str, loads: list[NativeLoad]) -> str | None:
    """Name the library in which a function was not found. Windows' error leaves the name out."""
    libraries = [path for load in loads if not load.call.module for path in load.added_paths[:1]]
    named = [path for path in libraries if path in text]
    if named or "undefined symbol" in text:
        return next(iter(named), None)
    return libraries[0] if len(libraries) == 1 else None


def _foreign_extension(module: str, text: str) -> str | None:
    """Find a file for another Python that the exception names, or that the module's package has."""
    words = set(re.findall(r"\w+", text))
    for package in wheels.installed():
        foreign = [file for file in package.files if file.is_for_another_python]
        if not foreign or any(file.is_extension for file in package.files):
            continue
        named = [file for file in foreign if module_name(file.path) in words]
        if named or not set(package.modules()).isdisjoint(with_parents(module)):
            return (named or foreign)[0].path
    return None
