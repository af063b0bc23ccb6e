"""What a load asks of the system loader, worked out from the arguments of its Python call."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from .._util.modules import MAIN_MODULES, top_package
from .._util.record import Record
from ..system import native

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import FrameType
    from typing import Any


class Call(Record):
    """One call of the system loader."""

    name: str  # a path, or a name for the loader to search for
    flags: int
    module: str | None = None  # the name of the extension module, if this is an import
    importer: str | None = None  # the top-level package whose import makes the call

    @property
    def arguments(self) -> tuple[bytes, int]:
        """The arguments for `native.open_as`."""
        return os.fsencode(self.name), self.flags


Intercept = Callable[[Call], AbstractContextManager[object]]  # the original call is made within


def around(
    intercept: Intercept, describe: Callable[..., Call], *arguments: Any, **keywords: Any
) -> AbstractContextManager[object]:
    """Return the context for a load whose arguments `describe` understands."""
    try:
        call = describe(*arguments, **keywords)
    except (TypeError, ValueError, AttributeError):
        return nullcontext()  # it names no file, or the original will refuse its arguments
    return intercept(call)


def intercepted(describe: Callable[..., Call], intercept: Intercept) -> Callable[..., Any]:
    """Return the replacement for a loading function."""

    def replacement(original: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        with around(intercept, describe, *arguments, **keywords):
            return original(*arguments, **keywords)

    return replacement


def describe_import(spec: ModuleSpec, file: object = None) -> Call:
    """Describe `_imp.create_dynamic`, which creates an extension module."""
    path = _checked(spec.origin)
    if not os.path.dirname(path):
        path = os.path.join(os.curdir, path)
    flags = native.flags_for("import", path, None)
    return Call(path, flags, spec.name, top_package(spec.name))


def describe_ctypes(name: object, flags: int = 0) -> Call:
    """Describe the function under `ctypes.CDLL`."""
    return _describe("ctypes", name, flags)


def describe_cffi(name: object, flags: int = 0) -> Call:
    """Describe the function under `cffi.FFI.dlopen`."""
    return _describe("cffi", name, flags)


def _describe(caller: str, name: object, flags: int) -> Call:
    text = _checked(name)
    flags = native.flags_for(caller, text, operator.index(flags))
    return Call(text, flags, None, _package_being_imported())


def _checked(name: Any) -> str:
    text = os.fsdecode(name)
    if not text or b"\0" in os.fsencode(text):
        raise ValueError(text)
    return text


def _package_being_imported() -> str | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    name = frame.f_globals.get("__name__") if frame else None
    if not isinstance(name, str) or name in MAIN_MODULES:
        return None
    return top_package(name)
