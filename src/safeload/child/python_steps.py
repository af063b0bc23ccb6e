"""The steps that run the user's Python. The text of an OSError reaches the host as it is."""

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

_MAX_CHAINED_EXCEPTIONS = 20

_received: list[Any] = []


def adopt(path: list[bytes], argv: list[bytes], dlopen_flags: int | None) -> None:
    """Take on the host's module path, arguments and dlopen flags."""
    sys.path[:] = map(os.fsdecode, path)
    sys.argv[:] = map(os.fsdecode, argv)
    if sys.platform != "win32" and dlopen_flags is not None:
        sys.setdlopenflags(dlopen_flags)


def unpickle(data: bytes) -> None:
    """Take in the caller's check, which may import modules."""
    _received.append(pickle.loads(data))


def check(library: ctypes.CDLL) -> None:
    """Run the check that `unpickle` took in."""
    try:
        result = _received.pop()(library)
    except BaseException as error:
        traceback.print_exc()
        raise OSError(f"it raised {error!r}") from None
    if result is False:
        raise OSError("it returned False")


def import_module(encoded_name: bytes, origin: bytes | None) -> bool:
    """Import a module, and return whether it was found.

    The step fails only for what the host cannot safely find out by itself: an exit, or the loader's
    refusal. `origin` is the host's file for the top-level module, perhaps from a finder that only
    the host has.
    """
    name = encoded_name.decode()
    top = name.partition(".")[0]
    if origin and top not in sys.modules:
        found_here = importlib.util.find_spec(top)
        hosts = importlib.util.spec_from_file_location(top, os.fsdecode(origin))
        if hosts and (found_here is None or found_here.origin != hosts.origin):
            sys.meta_path.insert(0, _OneModule(hosts))
    try:
        importlib.import_module(name)
    except SystemExit as error:
        if isinstance(error.code, int | None):
            os._exit(error.code or 0)
        print(error.code, file=sys.stderr)
        os._exit(1)
    except BaseException as error:
        refusal = loader_refusal(error)
        if refusal:
            raise OSError(refusal) from None
        return not (isinstance(error, ModuleNotFoundError) and error.name == top)
    return True


class _OneModule:
    """A finder for a single module."""

    def __init__(self, spec: importlib.machinery.ModuleSpec) -> None:
        self._spec = spec

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        return self._spec if name == self._spec.name else None


def loader_refusal(error: BaseException | None) -> str | None:
    """Return the system loader's words behind an exception. Packages often wrap them in advice."""
    for _ in range(_MAX_CHAINED_EXCEPTIONS):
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
    """Call a pickled function, and pickle (True, result, "") or (False, exception, traceback)."""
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
