"""File system helpers. A query returns an empty result for an absent or forbidden file."""

import functools
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import source_hash

from .errors import SHORTAGES
from .paths import long
from .record import Record
from .shadows import StandardLibraryFirst
from .text import numbers_in

Identity = tuple[int, int]  # device and inode

_MAX_PROC_FILE = 1 << 20
_HEAD_SIZE = 4096  # a linker puts its build id there
_NANOSECONDS = 10**9


def identity(path: str) -> Identity | None:
    """Return a file's device and inode, or None if there is no such file."""
    try:
        status = os.stat(long(path))
    except OSError:
        return None
    return status.st_dev, status.st_ino


def change_time(path: str) -> int | None:
    """Return when a file was last written or replaced, or None if there is no such file."""
    try:
        return os.stat(long(path)).st_ctime_ns
    except OSError:
        return None


def listing(folder: str) -> list[str]:
    """Return the names in a folder, or none if the folder cannot be read."""
    try:
        return os.listdir(long(folder))
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        return []


def contents(path: str, limit: int = 64 << 20) -> bytes:
    """Return the first `limit` bytes of a regular file, or none if the file cannot be read."""
    if not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            size = os.path.getsize(path) or _MAX_PROC_FILE  # /proc reports a size of 0
            return file.read(min(limit, size))
    except OSError as error:
        if error.errno in SHORTAGES:
            raise
        return b""


class FileState(Record):
    """What shows that a file is unchanged, even after it was copied into an image."""

    path: str
    size: int
    head: bytes  # a hash
    mtime_ns: int
    identity: Identity
    ctime_ns: int

    @classmethod
    def read(cls, path: str) -> "FileState":
        """Look at a file, or raise OSError."""
        status, head = os.stat(long(path)), contents(long(path), _HEAD_SIZE)
        identity = status.st_dev, status.st_ino
        return cls(
            path,
            status.st_size,
            source_hash(head),
            status.st_mtime_ns,
            identity,
            status.st_ctime_ns,
        )

    @property
    def lasting_part(self) -> object:
        """The part that a copy keeps. An image's layer keeps only the whole seconds of a time."""
        return self.path, self.size, self.head, self.mtime_ns // _NANOSECONDS

    def matches(self, earlier: "FileState") -> bool:
        """Say whether this is the earlier file, untouched, or a copy of that file."""
        if self.identity == earlier.identity:
            return self == earlier
        has_same_time = self.mtime_ns == earlier.mtime_ns or self.mtime_ns % _NANOSECONDS == 0
        return has_same_time and self.lasting_part == earlier.lasting_part


def under(path: str) -> list[str]:
    """List the files in a folder and its subfolders, or else just the one file."""
    if not os.path.isdir(path):
        return [path]
    return sorted(
        os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names
    )


def sha256(path: str) -> str | None:
    """Return a file's hash in hex, or None if the file cannot be read."""
    try:
        status = os.stat(long(path))
        return _sha256_of_version(path, status.st_size, status.st_ctime_ns, status.st_mtime_ns)
    except OSError:
        return None


@functools.lru_cache(maxsize=256)
def _sha256_of_version(path: str, *version: int) -> str:
    """Hash a file. `version` is only a key for the cache, so a changed file is hashed again."""
    with StandardLibraryFirst():
        import hashlib  # this loads the system's OpenSSL, which a healthy load must not do

    digest = hashlib.sha256()
    with open(long(path), "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def expand(root: str, pattern: str) -> Iterator[str]:
    """Yield the paths under `root` that match `pattern`, highest version number first.

    Each part of the pattern may hold one `*`. A part with no `*` need not exist.
    Unlike in `glob`, `root` is taken literally, brackets and all.
    """
    part, _, rest = pattern.partition("/")
    names = [part]
    if "*" in part:
        names = sorted(name for name in listing(root) if matches(name, part))
        names.sort(key=numbers_in, reverse=True)
    for name in names:
        path = os.path.join(root, name) if name else root
        if rest:
            yield from expand(path, rest)
        else:
            yield path


def matches(name: str, part: str) -> bool:
    """Say whether a name matches one part of a pattern for `expand`."""
    prefix, star, suffix = part.partition("*")
    return name.startswith(prefix) and name.endswith(suffix) if star else name == part


def new_temporary_path() -> str:
    """Return an unused path in the folder for temporary files. `tempfile` would load libraries."""
    folder = os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp"
    return os.path.join(folder, f"safeload-{os.urandom(8).hex()}")


def remove_folder(folder: str) -> None:
    """Remove as much of a folder as can be, and follow no link. `shutil` would load libraries."""
    for parent, folders, names in os.walk(folder, topdown=False):
        for name in (*names, *folders):  # a link to a folder is among the folders
            with suppress(OSError):
                os.remove(os.path.join(parent, name))
        with suppress(OSError):
            os.rmdir(parent)
