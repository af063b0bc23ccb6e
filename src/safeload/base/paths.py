"""Converts paths between the forms that users write and the forms that the system needs."""

import os

_WINDOWS_MAX_PATH = 248  # for a folder; a file may have 12 more
_WINDOWS_LONG_PREFIX = "\\\\?\\"
_BLANKS_AND_QUOTES = " \t\r\n\"'"


def tidy(path: str) -> str:
    """Remove blanks and quotes around a path, and expand "~", unless a file has that very name."""
    tidied = os.path.expanduser(path.strip(_BLANKS_AND_QUOTES))
    if tidied != path and os.path.lexists(path):
        return path
    return tidied


def absolute(path: str) -> str:
    """Make a path absolute. Links stay as spelled, because $ORIGIN follows the spelling."""
    # abspath would cancel a link against "..", and so name another file.
    if os.pardir in path.replace(os.sep, "/").split("/"):
        folder, name = os.path.split(path.rstrip("/"))
        path = os.path.join(real(folder), name)
    path = os.path.abspath(path)
    # abspath keeps two leading slashes, to which Linux gives no meaning.
    return path[1:] if path.startswith("//") else path


def real(path: str) -> str:
    """Resolve the links in a path, where the file system can. Some on Windows cannot."""
    try:
        return os.path.realpath(path)
    except OSError:
        return path


def long(path: str) -> str:
    """Add the prefix that Windows needs on a long absolute path."""
    if os.name != "nt" or len(path) < _WINDOWS_MAX_PATH or path.startswith(_WINDOWS_LONG_PREFIX):
        return path
    if path.startswith("\\\\"):
        return _WINDOWS_LONG_PREFIX + "UNC" + path[1:]
    return _WINDOWS_LONG_PREFIX + path


def short(path: str) -> str:
    """Undo `long`."""
    if path.startswith(_WINDOWS_LONG_PREFIX + "UNC\\"):
        return "\\" + path.removeprefix(_WINDOWS_LONG_PREFIX + "UNC")
    return path.removeprefix(_WINDOWS_LONG_PREFIX)


def split_list(value: str) -> list[str]:
    """Split a PATH-like list into absolute folders. An empty entry is dropped."""
    # A folder's own name may contain the separator.
    entries = [value] if os.path.isdir(value) else value.split(os.pathsep)
    return [absolute(entry) for entry in map(tidy, entries) if entry]


def from_variable(name: str) -> list[str]:
    """Return the folders that an environment variable lists."""
    return split_list(os.environ.get(name, ""))
