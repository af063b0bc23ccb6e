"""Hooks cffi, whether it is imported already or later."""

from __future__ import annotations

import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace

from .calls import Intercept, describe_cffi, intercepted
from .patches import Patches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

_IN_LINE, _OUT_OF_LINE = "cffi.api", "_cffi_backend"  # the modules of its two FFI classes


class _Stop(Exception):
    """Carries an error past cffi's search, which would catch an OSError and try another file."""


class CffiHooks:
    """An import finder that patches cffi's modules once they have run."""

    def __init__(self, patches: Patches, intercept: Intercept) -> None:
        self._patches = patches
        self._load = intercepted(describe_cffi, intercept)
        self._load_method = intercepted(lambda ffi, *rest: describe_cffi(*rest), intercept)
        sys.meta_path.insert(0, self)
        for name in (_IN_LINE, _OUT_OF_LINE):
            if name in sys.modules:
                self._patch(name, sys.modules[name])

    def stop_waiting(self) -> None:
        """Leave the import system."""
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find one of cffi's modules as usual, and arrange to patch it."""
        spec = PathFinder.find_spec(name, path) if name in (_IN_LINE, _OUT_OF_LINE) else None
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

    def _patch(self, name: str, module: ModuleType) -> None:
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
