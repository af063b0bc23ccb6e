"""The child's steps that run the user's Python. An OSError's text reaches the host as it is."""

from __future__ import annotations

import ctypes
import faulthandler
import importlib
import importlib.machinery
import importlib.util
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any

_received: list[Any] = []


def adopt(path: list[bytes], argv: list[bytes], dlopen_flags: int | None) -> None:
    sys.path[:] = map(os.fsdecode, path)
    sys.argv[:] = map(os.fsdecode, argv)
    if sys.platform != "win32" and dlopen_flags is not None:
        sys.setdlopenflags(dlopen_flags)


def unpickle(data: bytes) -> None:
    _received.append(pickle.loads(data))


def check(library: ctypes.CDLL) -> None:
    try:
        result = _received.pop()(library)
    except BaseException as error:
        traceback.print_exc()
        raise OSError(f"it raised {error!r}") from None
    if result is False:
        raise OSError("it returned False")


def import_module(name: str, origin: bytes | None) -> bool:
    """Fail only for what the host cannot safely find out by itself. False if it is not found.

    `origin` is the host's file for the top-level module, perhaps from a finder that we lack.
    """
    top = name.partition(".")[0]
    if origin and top not in sys.modules:
        ours = importlib.util.find_spec(top)
        theirs = importlib.util.spec_from_file_location(top, os.fsdecode(origin))
        if theirs and not (ours and ours.origin == theirs.origin):
            sys.meta_path.insert(0, _OneModule(theirs))
    try:
        importlib.import_module(name)
    except SystemExit as error:
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
        os._exit(error.code if isinstance(error.code, int) else int(error.code is not None))
    except BaseException as error:
        if refusal := loader_refusal(error):
            raise OSError(refusal) from None
        return not (isinstance(error, ModuleNotFoundError) and error.name == top)
    return True


class _OneModule:
    def __init__(self, spec: importlib.machinery.ModuleSpec) -> None:
        self._spec = spec

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        return self._spec if name == self._spec.name else None


def loader_refusal(error: BaseException | None) -> str | None:
    """The system loader's words behind `error`. Packages like to wrap them in their own advice."""
    for _ in range(20):
        if error is None or isinstance(error, ModuleNotFoundError):
            break
        if _is_loader_refusal(error):
            return str(error)
        error = error.__cause__ or error.__context__
    return None


def _is_loader_refusal(error: BaseException) -> bool:
    if isinstance(error, ImportError):
        is_extension = (error.path or "").endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
        return is_extension and not str(error).startswith(("cannot import name", "dynamic module"))
    frames = traceback.extract_tb(error.__traceback__)
    return isinstance(error, OSError) and bool(frames) and frames[-1].filename == ctypes.__file__


def call(data: bytes) -> bytes:
    """Pickle (True, result) or (False, exception, its traceback as text)."""
    import cloudpickle

    faulthandler.enable()
    try:
        function = pickle.loads(data)
    except Exception as error:
        raise OSError(f"the child could not unpickle the function: {error!r}") from None
    try:
        result = function()
    except BaseException as error:
        text = "".join(traceback.format_exception(error))
        try:
            packed = cloudpickle.dumps(error)
        except Exception:
            packed = b""
        return pickle.dumps((False, packed, text))
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            if not stream.closed:
                stream.flush()
    try:
        return pickle.dumps((True, cloudpickle.dumps(result), ""))
    except Exception as error:
        raise OSError(f"cannot send the function's result back: {error}") from None


VERBS: dict[str, Callable[..., object]] = {
    "adopt": adopt,
    "unpickle": unpickle,
    "check": check,
    "import": import_module,
    "call": call,
}
