"""The steps that run the user's functions, and the pickling that carries a function to a child.

If a step raises OSError, the host gets that text as it is.
"""

from __future__ import annotations

import faulthandler
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from ..base.causes import CALLERS_CHECK
from ..base.modules import find_spec
from . import Reply, Step
from .opening import opened_library

if TYPE_CHECKING:
    from .session import Session


class ReceiveCheck(Step):
    """Unpickle the caller's check, which may import modules."""

    pickled: bytes

    runs_python = runs_callers_code = True

    def perform(self, session: Session) -> Reply:
        session.check = pickle.loads(self.pickled)
        return Reply()


class RunCheck(Step):
    """Give an open library to the check that `ReceiveCheck` has unpickled."""

    path: bytes

    label = CALLERS_CHECK
    runs_python = runs_callers_code = True

    def perform(self, session: Session) -> Reply:
        assert session.check is not None
        library = opened_library(self.path)
        try:
            result = session.check(library)
        except BaseException as error:
            traceback.print_exc()
            raise OSError(f"it raised {error!r}") from None
        if result is False:
            raise OSError("it returned False")
        return Reply()


class Result(Reply):
    """What a function has returned, or with `traceback` what it has raised."""

    pickled: bytes = b""  # empty for an exception that cannot be pickled
    traceback: str | None = None


class Call(Step):
    """Call a pickled function. With `takes_link`, its one argument is a `Link`."""

    pickled: bytes
    takes_link: bool = False

    reply_type = Result
    runs_python = True

    def perform(self, session: Session) -> Reply:
        import cloudpickle

        faulthandler.enable()
        try:
            function = pickle.loads(self.pickled)
        except Exception as error:
            raise OSError(f"the child could not unpickle the function: {error!r}") from None
        try:
            value = function(Link(session)) if self.takes_link else function()
        except BaseException as error:
            text = "".join(traceback.format_exception(error))
            try:
                return Result(pickled=cloudpickle.dumps(error), traceback=text)
            except Exception:
                return Result(traceback=text)
        finally:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                if not stream.closed:
                    stream.flush()
        try:
            return Result(pickled=cloudpickle.dumps(value))
        except Exception as error:
            raise OSError(f"cannot send the function's result back: {error}") from None


class Message(Step):
    """A value for a running function, which reads it with `Link.receive`."""

    pickled: bytes


class Link:
    """Lets a function in a child exchange values with the host. Any thread may send."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._lock = threading.RLock()

    def send(self, value: object) -> None:
        """Send a value, in the form of a call's result. A forked process sends nothing."""
        if os.getpid() == self._session.pid:
            result = Result(pickled=pickle.dumps(value))
            with self._lock:
                self._session.send(result)

    def receive(self) -> Any:
        """Wait for the host's next value."""
        [message] = self._session.receive()
        return pickle.loads(message.pickled)


def pickled(function: object, description: str) -> bytes:
    """In the host, pickle a function or a `partial`. Raises TypeError if that is impossible."""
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


def kept_pickled(check: Callable[[Any], object]) -> Callable[[Any], object]:
    """Wrap a check, so that a process can pass it on without importing the check's module."""
    return partial(_call_pickled, pickled(check, "check"))


def _call_pickled(data: bytes, library: object) -> object:
    return pickle.loads(data)(library)


def _child_can_import(name: str) -> bool:
    if name == "__main__":
        return True  # cloudpickle already sends its functions by value
    spec = getattr(sys.modules[name], "__spec__", None)
    # If the module is being imported now, importing it in a child would repeat this very call.
    if spec is None or getattr(spec, "_initializing", False):
        return False
    return find_spec(name.partition(".")[0]) is not None  # else it was loaded from a path
