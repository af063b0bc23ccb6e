"""The host's side of `child_python`: what a child needs to run the user's Python."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._hints import Check
    from .parent import Step

PYTHON_VERBS = ("unpickle", "check", "import", "call")


def adoption() -> Step:
    """The step that lets a child import whatever the host can."""
    path = [os.fsencode(entry) for entry in sys.path if isinstance(entry, str)]
    flags = getattr(sys, "getdlopenflags", lambda: None)()
    return "adopt", path, [os.fsencode(word) for word in getattr(sys, "argv", [])], flags


def pickled(function: object, what: str) -> bytes:
    """A function, or a `partial` of one, for a child. Raises TypeError if it cannot be sent."""
    import cloudpickle

    name = getattr(getattr(function, "func", function), "__module__", None) or ""
    by_value = name in sys.modules and not _can_import(name)
    by_value = by_value and name not in cloudpickle.list_registry_pickle_by_value()
    try:
        if by_value:
            cloudpickle.register_pickle_by_value(sys.modules[name])
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise TypeError(f"cannot send {what} to a child process: {error}") from error
    finally:
        if by_value and name in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.unregister_pickle_by_value(sys.modules[name])


def sealed(check: Check) -> Check:
    """`check`, such that a process can pass it on without importing the module that defines it."""
    from functools import partial

    return partial(_call_pickled, pickled(check, "check"))


def _call_pickled(data: bytes, library: object) -> object:
    import pickle

    return pickle.loads(data)(library)


def _can_import(name: str) -> bool:
    """Not if importing it is what brought us here, nor if it was loaded from a path by hand."""
    spec = getattr(sys.modules[name], "__spec__", None)
    if name == "__main__":
        return True  # which cloudpickle sends by value already
    if spec is None or getattr(spec, "_initializing", False):
        return False
    finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
    return any(finder.find_spec(name.partition(".")[0], None) for finder in finders)
