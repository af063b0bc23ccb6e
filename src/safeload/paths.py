"""Paths as users write them, and files as the system tells them apart."""

from __future__ import annotations

import os

from .errors import SHORTAGES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    Identity = tuple[int, int]

_WINDOWS_MAX_PATH = 248  # for a folder; a file may have 12 more
_WRAPPING = " \t\r\n\"'"


def tidy(path: str) -> str:
    """`path` without blanks or quotes around it, unless a file really has that name."""
    bare = path.strip(_WRAPPING)
    return path if bare == path or os.path.lexists(path) else bare


def absolute(path: str) -> str:
    """`path` made absolute. Links stay as spelled, because $ORIGIN follows the spelling."""
    if ".." in path:  # abspath would cancel a link against "..", and so name another file
        folder, name = os.path.split(path.rstrip("/"))
        path = os.path.join(real(folder), name)
    return os.path.abspath(path)


def real(path: str) -> str:
    """`path` with its links resolved. Some of Windows' file systems cannot say."""
    try:
        return os.path.realpath(path)
    except OSError:
        return path


def long(path: str) -> str:
    """An absolute path as Windows takes it whatever its length."""
    if os.name != "nt" or len(path) < _WINDOWS_MAX_PATH or path.startswith("\\\\?\\"):
        return path
    return "\\\\?\\UNC" + path[1:] if path.startswith("\\\\") else "\\\\?\\" + path


def split_list(value: str) -> list[str]:
    """The folders of a PATH-like list. An empty entry is not the working directory."""
    entries = [value] if os.path.isdir(value) else value.split(os.pathsep)
    return [absolute(entry) for entry in map(tidy, entries) if entry]


def from_variable(name: str) -> list[str]:
    return split_list(os.environ.get(name, ""))


def identity(path: str) -> Identity | None:
    """What is the same for every link to a file; None if there is no such file."""
    try:
        status = os.stat(long(path))
    except OSError:
        return None
    return status.st_dev, status.st_ino


def listing(folder: str) -> list[str]:
    """The names in `folder`; none if it is absent or closed to us."""
    try:
        return os.listdir(long(folder))
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        return []


def contents(path: str, limit: int = 64 << 20) -> bytes:
    """The first `limit` bytes of a regular file; none if it is absent or closed to us."""
    if not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(min(limit, os.path.getsize(path) or 1 << 20))  # /proc gives size 0
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        return b""


def numbers_in(text: str) -> tuple[int, ...]:
    """(12, 10) for "cuda-12.10": a key that sorts versions by number."""
    digits = "".join([c if "0" <= c <= "9" else " " for c in text])
    return tuple(map(int, digits.split()))


def expand(root: str, pattern: str) -> Iterator[str]:
    """The paths under `root` that fit `pattern`, newest first. Each part may hold one `*`.

    `root` is taken literally, brackets and all. A part with no `*` need not exist.
    """
    part, _, rest = pattern.partition("/")
    prefix, star, suffix = part.partition("*")
    names = [part]
    if star:
        names = sorted(n for n in listing(root) if n.startswith(prefix) and n.endswith(suffix))
        names.sort(key=numbers_in, reverse=True)
    for name in names:
        path = os.path.join(root, name) if name else root
        if rest:
            yield from expand(path, rest)
        else:
            yield path
