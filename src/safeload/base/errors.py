"""The public errors. Each pickles through its message and its instance dictionary."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from .results import Attempt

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

    def __init__(self, message: str, attempts: tuple[Attempt, ...] = ()) -> None:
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

    def __init__(
        self, message: str, attempts: tuple[Attempt, ...] = (), name: str | None = None
    ) -> None:
        ImportError.__init__(self, message, name=name)
        self.attempts = attempts


class ChildDiedError(SafeloadError):
    """The process of `run_isolated` crashed, exited or hung."""

    __module__ = "safeload"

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


@contextmanager
def own_errors_as_unavailable() -> Iterator[None]:
    """Turn a system error, or a failed import of safeload's, into ProbeUnavailableError."""
    try:
        yield
    except SafeloadError:
        raise
    except ImportError as error:
        raise ProbeUnavailableError(
            f"no verdict: safeload can no longer import what it needs ({error}). "
            "Let this process's user read Python's and safeload's files."
        ) from error
    except (MemoryError, OSError) as error:
        # An OSError with no number is not the system's. It may come from the program's signal
        # handler.
        if isinstance(error, OSError) and not error.errno:
            raise
        reason = str(error) or "out of memory"
        raise ProbeUnavailableError(f"no verdict: {reason}") from error
