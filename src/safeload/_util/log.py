"""The `safeload` logger. `logging` is slow to import, so a healthy load does without it."""

import sys

from .text import printable

_warned: set[str] = set()


def info(message: str, **attributes: object) -> None:
    """Log at the INFO level. The record gets `attributes`."""
    # If nobody has imported logging, nobody has asked it for INFO records.
    if "logging" in sys.modules:
        import logging

        logging.getLogger("safeload").info("%s", printable(message), extra=attributes)


def warn(message: str, **attributes: object) -> None:
    """Log at the WARNING level. The record gets `attributes`."""
    import logging

    logging.getLogger("safeload").warning("%s", printable(message), extra=attributes)


def warn_once(message: str) -> None:
    """Log a warning, unless this process has already logged the same one."""
    if message not in _warned:
        _warned.add(message)
        warn(message)
