"""The host's side of `python_steps`: what a child needs to run the user's Python."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from functools import partial

from ..base.modules import find_spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..base.hints import CheckFunction
    from ..parent import Step

_PYTHON_VERBS = ("unpickle", "check", "import", "reimport", "call", "converse")


def needs_python(steps: Sequence[Step]) -> bool:
    """Say whether any of the steps runs the user's Python."""
    return any(step[0] in _PYTHON_VERBS for step in steps)


def adoption() -> Step:
    """Return the step that lets a child import whatever the host can."""
    path = [os.fsencode(entry) for entry in sys.path if isinstance(entry, str)]
    arguments = [os.fsencode(word) for word in getattr(sys, "argv", [])]
    dlopen_flags = sys.getdlopenflags() if hasattr(sys, "getdlopenflags") else None
    return "adopt", path, arguments, dlopen_flags


def pickled(function: object, description: str) -> bytes:
    """Pickle a function, or a `partial` of one. Raises TypeError if that is impossible."""
    import cloudpickle

    name = getattr(getattr(function, "func", function), "__module__", None) or ""
    must_register = (
        name in sys.modules
        and not _child_can_import(name)
        and name not in cloudpickle.list_registry_pickle_by_value()
    )
    try:
        if must_register:
            cloudpickle.register_pickle_by_value(sys.modules[name])
        return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise TypeError(f"cannot send {description} to a child process: {error}") from error
    finally:
        if must_register and name in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.unregister_pickle_by_value(sys.modules[name])


def sealed(check: CheckFunction) -> CheckFunction:
    """Wrap a check, so that a process can pass it on without importing the check's module."""
    return partial(_call_pickled, pickled(check, "check"))


def _call_pickled(data: bytes, library: object) -> object:
    import pickle

    return pickle.loads(data)(library)


def _child_can_import(name: str) -> bool:
    if name == "__main__":
        return True  # cloudpickle already sends its functions by value
    spec = getattr(sys.modules[name], "__spec__", None)
    # If the module is being imported now, importing it in a child would repeat this very call.
    if spec is None or getattr(spec, "_initializing", False):
        return False
    return find_spec(name.partition(".")[0]) is not None  # else it was loaded from a path
