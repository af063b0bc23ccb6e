"""Errors in safeload's own work, which say nothing about a library."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import ProbeUnavailableError, SafeloadError

SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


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
        # With no error number, a signal handler has raised it.
        if isinstance(error, OSError) and not error.errno:
            raise
        reason = str(error) or "out of memory"
        raise ProbeUnavailableError(f"no verdict: {reason}") from error
