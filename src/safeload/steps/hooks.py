"""Intercepts the native loads that Python code makes: extension modules, ctypes and cffi.

The guard uses this in the host. A child uses it to record the loads of an import.
"""

from __future__ import annotations

import _ctypes
import _imp
import ctypes
import functools
import gc
import operator
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import _bootstrap
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

from ..base.modules import MAIN_MODULES, top_package
from ..system import native
from .opening import Open

Intercept = Callable[[Open], AbstractContextManager[object]]  # the original call is made within
AroundInit = Callable[[str], AbstractContextManager[object]]

_IN_LINE, _OUT_OF_LINE = "cffi.api", "_cffi_backend"  # the modules of cffi's two FFI classes
_type_modified = ctypes.pythonapi.PyType_Modified
# ctypes keeps its own reference to the loading function, under a name that varies by release.
_CTYPES_FUNCTIONS = (
    (_ctypes, "dlopen"),
    (_ctypes, "LoadLibrary"),
    (ctypes, "_dlopen"),
    (ctypes, "_LoadLibrary"),
)


def install(intercept: Intercept, around_init: AroundInit = nullcontext) -> Callable[[], None]:
    """Make every load within `with intercept(call)`. Return the function that undoes this.

    Each phase of an extension module's init function runs within `with around_init(path)`.
    """
    patches, create_dynamic = Patches(), _imp.create_dynamic
    patches.wrap(_imp, "create_dynamic", _intercepted(_describe_import, intercept))
    wrapper = _imp.create_dynamic

    # An init function that warns counts stack frames to find its importer, so a hooked import must
    # have as many frames as a plain one. This function replaces the loader's method, and calls the
    # original `create_dynamic` directly, unless other code has wrapped that too.
    def create_module(loader: ExtensionFileLoader, spec: ModuleSpec) -> object:
        create = create_dynamic if _imp.create_dynamic is wrapper else _imp.create_dynamic
        with around_init(spec.origin or ""), _around(intercept, _describe_import, spec):
            return _bootstrap._call_with_frames_removed(create, spec)  # type: ignore[attr-defined]

    def exec_module(loader: ExtensionFileLoader, module: ModuleType) -> None:
        with around_init(loader.path):
            _bootstrap._call_with_frames_removed(_imp.exec_dynamic, module)  # type: ignore[attr-defined]

    patches.replace(ExtensionFileLoader, "create_module", create_module)
    patches.replace(ExtensionFileLoader, "exec_module", exec_module)
    for module, name in _CTYPES_FUNCTIONS:
        patches.wrap(module, name, _intercepted(_describe_ctypes, intercept))
    cffi_watcher = ImportWatcher([_IN_LINE, _OUT_OF_LINE], _CffiHooks(patches, intercept).patch)

    def uninstall() -> None:
        cffi_watcher.stop()
        patches.undo()

    return uninstall


def _around(
    intercept: Intercept, describe: Callable[..., Open], *arguments: Any, **keywords: Any
) -> AbstractContextManager[object]:
    """Return the context for a load whose arguments `describe` understands."""
    try:
        call = describe(*arguments, **keywords)
    except (TypeError, ValueError, AttributeError, RecursionError):
        return nullcontext()  # it names no file, or the original will refuse its arguments
    return intercept(call)


def _intercepted(describe: Callable[..., Open], intercept: Intercept) -> Callable[..., Any]:
    """Return the replacement for a loading function."""

    def replacement(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        with _around(intercept, describe, *arguments, **keywords):
            return original(*arguments, **keywords)

    return replacement


# From the arguments of a Python call to what it asks of the system loader


def _describe_import(spec: ModuleSpec, file: object = None) -> Open:
    """Describe `_imp.create_dynamic`, which creates an extension module."""
    path = _checked(spec.origin)
    if not os.path.dirname(path):
        path = os.path.join(os.curdir, path)
    flags = native.flags_for("import", path, None)
    return Open(os.fsencode(path), flags, spec.name, top_package(spec.name))


def _describe_ctypes(name: object, flags: int = 0) -> Open:
    """Describe the function under `ctypes.CDLL`."""
    return _describe("ctypes", name, flags)


def _describe_cffi(name: object, flags: int = 0) -> Open:
    """Describe the function under `cffi.FFI.dlopen`."""
    return _describe("cffi", name, flags)


def _describe(caller: str, name: object, flags: int) -> Open:
    text = _checked(name)
    flags = native.flags_for(caller, text, operator.index(flags))
    return Open(os.fsencode(text), flags, None, package_being_imported(), caller == "ctypes")


def _checked(name: Any) -> str:
    text = os.fsdecode(name)
    if not text or b"\0" in os.fsencode(text):
        raise ValueError(text)
    return text


def package_being_imported() -> str | None:
    """Return the package whose module is running its top-level code on this thread."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    name = frame.f_globals.get("__name__") if frame else None
    if not isinstance(name, str) or name in MAIN_MODULES:
        return None
    return top_package(name)


# cffi


class _Stop(Exception):
    """Carries an error past cffi's search, which would catch an OSError and try another file."""


class _CffiHooks:
    """Patches cffi's modules."""

    def __init__(self, patches: Patches, intercept: Intercept) -> None:
        self._patches = patches
        self._load = _intercepted(_describe_cffi, intercept)
        self._load_method = _intercepted(lambda ffi, *rest: _describe_cffi(*rest), intercept)

    def patch(self, name: str, module: ModuleType) -> None:
        if name == _IN_LINE:
            self._patches.wrap(module, "_load_backend_lib", self._search)
        else:
            self._patches.wrap(getattr(module, "FFI", None), "dlopen", self._load_method)

    def _search(self, search: Callable[..., Any], backend: Any, *arguments: Any) -> Any:
        """Run cffi's search, which tries a name as it is and then `ctypes.util.find_library`."""
        notes: list[str] = []

        def load_library(*arguments: Any) -> Any:
            try:
                return self._load(backend.load_library, *arguments)
            except OSError as error:
                if getattr(error, "_is_blocked_by_guard", False):
                    raise _Stop(error) from None
                notes.extend(getattr(error, "__notes__", ()))
                raise

        try:
            return search(SimpleNamespace(load_library=load_library), *arguments)
        except _Stop as stop:
            raise stop.args[0] from None
        except OSError as error:  # cffi makes a new error out of the first
            if notes:
                vars(error).setdefault("__notes__", notes)
            raise


# Replacing functions


class ImportWatcher:
    """An import finder that has some modules patched once they have run, or now if they have."""

    def __init__(self, names: Sequence[str], patch: Callable[[str, ModuleType], None]) -> None:
        self._names, self._patch = names, patch
        sys.meta_path.insert(0, self)
        for name in names:
            if name in sys.modules:
                patch(name, sys.modules[name])

    def stop(self) -> None:
        """Leave the import system."""
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find one of the modules as usual, and arrange to patch it."""
        spec = PathFinder.find_spec(name, path) if name in self._names else None
        if spec is None:
            return None

        loader_patch = Patches()

        def run_and_patch(exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
            exec_module(module)
            if module.__name__ == name:  # a loader for an archive serves other modules too
                loader_patch.undo()
                self._patch(name, module)

        loader_patch.wrap(spec.loader, "exec_module", run_and_patch)
        return spec


class Patches:
    """The functions that have been replaced."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, str, object, object]] = []  # owner, name, old, new
        self._is_undone = False

    def wrap(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        """Have a function, if it exists, call `replacement(original, *its own arguments)`."""
        original = getattr(owner, name, None)
        if original is None or self._is_undone:
            return

        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if self._is_undone:  # other code has kept a reference
                return original(*arguments, **keywords)
            return replacement(original, *arguments, **keywords)

        self.replace(owner, name, wrapper)

    def replace(self, owner: object, name: str, function: object) -> None:
        """Put a function in the place of another."""
        self._replaced.append((owner, name, getattr(owner, name), function))
        _set(owner, name, function)

    def undo(self) -> None:
        """Put back each function, unless other code has replaced it again since."""
        self._is_undone = True
        while self._replaced:
            owner, name, original, wrapper = self._replaced.pop()
            if getattr(owner, name) is wrapper:
                _set(owner, name, original)


def _set(owner: object, name: str, value: object) -> None:
    if not isinstance(owner, type):
        setattr(owner, name, value)
        return
    # A type that is written in C refuses `setattr`, so this changes its dictionary.
    (dictionary,) = gc.get_referents(vars(owner))
    dictionary[name] = value
    _type_modified(ctypes.py_object(owner))
