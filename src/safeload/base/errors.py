"""The public errors. Each pickles through its message and its instance dictionary."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .results import Attempt

    Attempts = tuple[Attempt, ...]
else:
    Attempts = tuple  # `import safeload` imports this module, and `results` would import ctypes

# These errors mean that the machine is short of a resource. They say nothing about a library.
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


class SafeloadError(Exception):
    """The base of every error that safeload raises, other than for a bad argument."""

    __module__ = "safeload"
    _summary = ""  # the headline of a long message, for a report that has room for one line
    _is_blocked_by_guard = False  # then cffi must not try another file instead


class LoadError(SafeloadError, OSError):
    """No candidate was usable. `attempts` says why, and so does the text."""

    __module__ = "safeload"

    def __init__(self, message: str, attempts: Attempts = ()) -> None:
        OSError.__init__(self, message)
        self.attempts = attempts


class NotFoundError(LoadError):
    """There was no candidate at all."""

    __module__ = "safeload"


class ProbeUnavailableError(SafeloadError):
    """The probe could not be made, or proves nothing, so nothing was loaded."""

    __module__ = "safeload"


class UnsafeImportError(SafeloadError, ImportError):
    """The import killed or hung the child, or the system loader refused it there."""

    __module__ = "safeload"

    def __init__(self, message: str, attempts: Attempts = (), name: str | None = None) -> None:
        ImportError.__init__(self, message, name=name)
        self.attempts = attempts


class ChildDiedError(SafeloadError):
    """The process of `run_isolated`, or a worker of `IsolatedExecutor`, crashed, exited or hung."""

    __module__ = "safeload"
    _has_run = True  # False if the process died before it had accepted the call

    def __init__(
        self,
        message: str,
        signal: int | None = None,
        exit_code: int | None = None,
        output: str = "",
    ) -> None:
        super().__init__(message)
        self.signal = signal
        self.exit_code = exit_code
        self.output = output


# These two are classes, like `contextlib.suppress`, since `contextlib` would triple the time of
# `import safeload`.


class own_errors_as_unavailable:
    """Turn an error of safeload's own into ProbeUnavailableError.

    That is any exception but a public error, one of `bad_argument_errors`, and one that the
    program's signal handler has raised.
    """

    def __init__(self, *bad_argument_errors: type[Exception]) -> None:
        self._bad_argument_errors = bad_argument_errors

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and _is_own(error, *self._bad_argument_errors):
            raise ProbeUnavailableError(f"no verdict: {_describe(error)}") from error


class ignoring_own_errors:
    """End a `with` block quietly at an error of safeload's own. It suits work that is optional."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        return error is not None and (isinstance(error, ProbeUnavailableError) or _is_own(error))


def _is_own(error: BaseException, *bad_argument_errors: type[Exception]) -> bool:
    is_public = isinstance(error, (SafeloadError, *bad_argument_errors))
    return isinstance(error, Exception) and not is_public and not is_from_handler(error)


def _describe(error: BaseException) -> str:
    if isinstance(error, ImportError):
        return (
            f"safeload can no longer import what it needs ({error}). "
            "Let this process's user read Python's and safeload's files."
        )
    if isinstance(error, MemoryError | OSError):
        return str(error) or "out of memory"
    return f"safeload itself failed with {error!r}"


def is_from_handler(error: BaseException) -> bool:
    """Say whether an exception has passed through a signal handler, as a program's time limit does.

    Python gives a handler the frame that the signal has interrupted. So a handler is a function
    that is installed for a signal, or that has its caller's frame among its arguments.
    """
    handlers = map(_signal.getsignal, _signal.valid_signals())
    handlers_code = [getattr(handler, "__code__", None) for handler in handlers]
    entry = error.__traceback__
    while entry and entry.tb_next:
        caller, frame = entry.tb_frame, entry.tb_next.tb_frame
        arguments = list(frame.f_locals.values())
        arguments += [item for each in arguments if type(each) is tuple for item in each]  # *args
        if frame.f_code in handlers_code or any(each is caller for each in arguments):
            return True
        entry = entry.tb_next
    return False
