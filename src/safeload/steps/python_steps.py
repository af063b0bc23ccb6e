"""The steps that run the user's Python. The text of an OSError reaches the host as it is."""

from __future__ import annotations

import ctypes
import faulthandler
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any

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


def call(data: bytes, *arguments: object) -> bytes:
    """Call a pickled function, and pickle (True, result, "") or (False, exception, traceback)."""
    import cloudpickle

    faulthandler.enable()
    try:
        function = pickle.loads(data)
    except Exception as error:
        raise OSError(f"the child could not unpickle the function: {error!r}") from None
    try:
        result = function(*arguments)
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
    "call": call,
}
