"""The `safeload` logger. `logging` is slow to import, so a healthy load does without it."""

import sys

from .shadows import import_module
from .text import printable

DEBUG, INFO, WARNING, ERROR = 10, 20, 30, 40

_warned: set[str] = set()


def write(level: int, message: str, **attributes: object) -> None:
    """Log a message, and set `attributes` on its record."""
    # If nobody has imported logging, nobody has asked it for routine records.
    if (level == DEBUG and not is_debugging()) or (level == INFO and "logging" not in sys.modules):
        return
    try:
        logging = import_module("logging")
    except (ImportError, OSError):  # as after a `setuid`. Do what unconfigured logging does.
        if level >= WARNING and sys.stderr:
            print(printable(message), file=sys.stderr)
        return
    logging.getLogger("safeload").log(level, "%s", printable(message), extra=attributes)


def is_debugging() -> bool:
    """Say whether DEBUG records are wanted, without making the logger.

    The guard starts before a program sets up its logging, and `dictConfig` disables the loggers
    that exist by then.
    """
    root = getattr(sys.modules.get("logging"), "root", None)  # the import may be half done
    if root is None or not hasattr(root, "manager"):
        return False
    logger = root.manager.loggerDict.get("safeload")
    return bool((logger if hasattr(logger, "isEnabledFor") else root).isEnabledFor(DEBUG))


def warn(message: str) -> None:
    """Log at the WARNING level."""
    write(WARNING, message)


def warn_once(message: str) -> None:
    """Log a warning, unless this process has already logged the same one."""
    if message not in _warned:
        _warned.add(message)
        warn(message)
