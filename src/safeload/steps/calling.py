"""The steps that run the user's functions, and the pickling that carries a function to a child.

If a step raises OSError, the host gets that text as it is.
"""

from __future__ import annotations

import faulthandler
import functools
import io
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from ..base import shadows
from ..base.causes import CALLERS_CHECK
from ..base.modules import find_spec
from . import Bulky, Reply, Step
from .opening import opened_library
from .repeating import Repeating, confining_repeats

if TYPE_CHECKING:
    from .session import Session

_SETS_UP_A_CLASS = "_class_setstate"  # a function of cloudpickle's, which its pickles name
# By the process's id, so that a fork has a new one.
_by_value_locks: dict[int, threading.RLock] = {}


class ReceiveCheck(Step):
    """Unpickle the caller's check, which may import modules."""

    pickled: bytes

    event_types = (Repeating,)
    runs_python = runs_callers_code = True

    def perform(self, session: Session) -> Reply:
        with confining_repeats(session):
            session.check = pickle.loads(self.pickled)
        return Reply()


class RunCheck(Step):
    """Give an open library to the check that `ReceiveCheck` has unpickled."""

    path: bytes

    label = CALLERS_CHECK
    may_fail = runs_python = runs_callers_code = True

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


class Result(Bulky):
    """What a function has returned, or with `traceback` what it has raised, as a pickle.

    `data` is empty for an exception that cannot be pickled.
    """

    traceback: str | None = None


class Accepted(Reply):
    """The child is about to run a call. A child that dies before it sends this has run nothing."""


class Call(Step):
    """Call a pickled function. With `takes_link`, its one argument is a `Link`."""

    pickled: bytes
    stack_file: bytes  # for faulthandler
    takes_link: bool = False
    is_initializer: bool = False

    reply_type = Result
    event_types = (Accepted,)
    may_fail = runs_python = True

    def perform(self, session: Session) -> Reply:
        cloudpickle = shadows.import_module("cloudpickle")
        if not session.dumps_stacks:
            stacks = 2  # stderr, if the folder cannot be written
            with suppress(OSError):
                stacks = os.open(self.stack_file, os.O_WRONLY | os.O_APPEND)
                os.remove(self.stack_file)  # the host has it open. On Windows this fails
            faulthandler.enable(stacks, all_threads=False)
            session.dumps_stacks = True
        if not self.takes_link:
            session.send(Accepted())
        try:
            function = pickle.loads(self.pickled)
        except Exception as error:
            raise OSError(f"the child could not unpickle the function: {error!r}") from None
        try:
            with _InitializersGlobals(function, self.is_initializer, session):
                value = function(Link(session)) if self.takes_link else function()
        except BaseException as error:
            below_here = error.__traceback__.tb_next if error.__traceback__ else None
            text = "".join(traceback.format_exception(type(error), error, below_here))
            try:
                return Result(data=cloudpickle.dumps(error), traceback=text)
            except Exception:
                return Result(traceback=text)
        finally:
            for stream in (sys.stdout, sys.stderr):
                with suppress(Exception):  # the function may have closed or replaced it
                    stream.flush()
        try:
            return Result(data=cloudpickle.dumps(value))
        except Exception as error:
            raise OSError(f"cannot send the function's result back: {error}") from None


class _InitializersGlobals:
    """Lets the later functions of a script see the global variables that its initializer has used.

    A function that travels whole gets globals of its own, with copies of the host's values.
    """

    def __init__(self, function: Any, is_initializer: bool, session: Session) -> None:
        while isinstance(function, functools.partial):
            function = function.func
        self._own: dict[str, Any] = getattr(function, "__globals__", {})
        if is_initializer:
            session.initializers_globals = self._own
        kept = session.initializers_globals
        self._kept = kept if kept.get("__name__") == self._own.get("__name__") else {}

    def __enter__(self) -> None:
        if self._kept is not self._own:
            self._own.update(self._kept)

    def __exit__(self, *_: object) -> None:
        if self._kept is not self._own:
            self._kept.update({name: self._own[name] for name in self._kept.keys() & self._own})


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
            result = Result(data=pickle.dumps(value))
            with self._lock:
                self._session.send(result)

    def receive(self) -> Any:
        """Wait for the host's next value."""
        [message] = self._session.receive()
        return pickle.loads(message.pickled)


def pickled(function: object, description: str) -> bytes:
    """In the host, pickle a function or a `partial`. Raises TypeError if that is impossible."""
    cloudpickle = shadows.import_module("cloudpickle")
    name = getattr(getattr(function, "func", function), "__module__", None) or ""
    try:
        if name not in sys.modules or _child_can_import(name):
            return bytes(cloudpickle.dumps(function))
        with _sent_by_value(cloudpickle, name):
            return bytes(cloudpickle.dumps(function))
    except Exception as error:
        raise TypeError(f"cannot send {description} to a child process: {error}") from error


@contextmanager
def _sent_by_value(cloudpickle: Any, name: str) -> Iterator[None]:
    """Have a module's functions pickled whole. The setting is one for all threads."""
    with _by_value_locks.setdefault(os.getpid(), threading.RLock()):
        was_registered = name in cloudpickle.list_registry_pickle_by_value()
        cloudpickle.register_pickle_by_value(sys.modules[name])
        try:
            yield
        finally:
            if not was_registered:
                cloudpickle.unregister_pickle_by_value(sys.modules[name])


def _child_can_import(name: str) -> bool:
    if name == "__main__":
        return True  # cloudpickle already sends its functions by value
    spec = getattr(sys.modules[name], "__spec__", None)
    # If the module is being imported now, importing it in a child would repeat this very call.
    if spec is None or getattr(spec, "_initializing", False):
        return False
    return _is_on_path(name.partition(".")[0], tuple(sys.path))  # else it was loaded from a file


@functools.lru_cache(maxsize=64)
def _is_on_path(module: str, path: tuple[str, ...]) -> bool:
    """Look for a top-level module. `path` is only there to invalidate the cache."""
    return find_spec(module) is not None


def unpickled(data: bytes) -> Any:
    """In the host, unpickle a result."""
    if _SETS_UP_A_CLASS.encode() in data:
        return _ClassSparingUnpickler(io.BytesIO(data)).load()
    return pickle.loads(data)


class _ClassSparingUnpickler(pickle.Unpickler):
    """Leaves the host's own classes alone.

    cloudpickle would give a script's class the methods of the child's copy, whose globals are
    stale.
    """

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)

        def set_up_unless_own(cls: type, state: object) -> object:
            is_own = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
            return cls if is_own else found(cls, state)

        return set_up_unless_own if name == _SETS_UP_A_CLASS else found
