"""Errors that say that the machine is short of something, and nothing about a library."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import ProbeUnavailableError

SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)


@contextmanager
def os_errors_as_unavailable() -> Iterator[None]:
    """Turn a system error in safeload's own work into ProbeUnavailableError."""
    try:
        yield
    except (MemoryError, OSError) as error:
        # With no error number it is a LoadError, or a signal handler raised it.
        if isinstance(error, OSError) and not error.errno:
            raise
        reason = str(error) or "out of memory"
        raise ProbeUnavailableError(f"no verdict: {reason}") from error
