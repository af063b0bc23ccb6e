"""The cache on disk: one file for each pass, and one marker for each load that relies on a pass.

Many processes share the folder, and none waits for another. A file starts with a checksum, so a
file that is damaged, foreign or half written reads as absent.

A host holds a marker open while it loads without a probe, and then removes the marker. So a marker
that no process holds was left by a host that died in the load, and the pass is forgotten.
"""

from __future__ import annotations

import itertools
import marshal
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import source_hash
from typing import Any

from ..base import files
from ..base.record import Record

MAX_BYTES = 32 << 20
MAX_ENTRY_BYTES = 1 << 20
_BLOCK = 4096  # the least that a file takes on disk
_WRITES_BETWEEN_TRIMS = 256
_SECONDS_TO_LOCK = 60
_CHECKSUM_SIZE = len(source_hash(b""))
_PASS, _MARKER = ".pass", ".marker"

_write_counts = itertools.count()
_own_markers: set[str] = set()  # a process cannot see its own lock


class Slot(Record):
    """The place of one pass. Only `marker` raises OSError."""

    folder: str
    key: str

    @property
    def _path(self) -> str:
        return os.path.join(self.folder, self.key + _PASS)

    @property
    def _markers(self) -> str:
        return os.path.join(self.folder, "loading")

    def read(self) -> Any:
        """Return what was written, or None."""
        try:
            _forget_fatal_passes(self.folder, self._markers)
            data = files.contents(self._path, MAX_ENTRY_BYTES)
        except OSError:
            return None
        checksum, payload = data[:_CHECKSUM_SIZE], data[_CHECKSUM_SIZE:]
        return marshal.loads(payload) if checksum == self._checksum(payload) else None

    def write(self, value: Any) -> None:
        """Store a value of the types that `marshal` knows, if the folder takes it."""
        payload = marshal.dumps(value)
        with suppress(OSError):
            os.makedirs(self._markers, exist_ok=True)
            if next(_write_counts) % _WRITES_BETWEEN_TRIMS == 0:
                _trim(self.folder)
            with suppress(FileNotFoundError):
                os.remove(self._path)
            with open(self._path, "xb") as file:  # which follows no link, and opens no FIFO
                file.write(self._checksum(payload) + payload)

    def _checksum(self, payload: bytes) -> bytes:
        return source_hash(self.key.encode() + payload)

    @contextmanager
    def marker(self) -> Iterator[None]:
        """Have the pass forgotten if this process dies within the `with` block."""
        # Processes in different containers may have the same id.
        path = os.path.join(self._markers, f"{self.key}.{os.urandom(8).hex()}{_MARKER}")
        if not os.path.isdir(self._markers):  # some tools copy no empty folder
            os.makedirs(self._markers, exist_ok=True)
        try:
            _own_markers.add(path)
            with open(path, "xb", buffering=0) as file:
                if sys.platform != "win32":  # where the open file is enough
                    os.lockf(file.fileno(), os.F_TLOCK, 0)
                file.write(b"held")
                try:
                    yield
                finally:
                    _try_remove(path)  # before the lock ends. Windows allows it only afterwards.
        finally:
            _try_remove(path)
            _own_markers.discard(path)


def _forget_fatal_passes(folder: str, markers: str) -> None:
    for name in files.listing(markers):
        marker = os.path.join(markers, name)
        if name.endswith(_MARKER) and marker not in _own_markers and _remove_if_abandoned(marker):
            _try_remove(os.path.join(folder, name.partition(".")[0] + _PASS))


def _remove_if_abandoned(marker: str) -> bool:
    """Remove a marker unless a process holds it. Windows itself refuses to remove an open file."""
    try:
        status = os.stat(marker)
        if status.st_size == 0 and time.time() - status.st_mtime < _SECONDS_TO_LOCK:
            return False  # its maker has yet to lock it
        if sys.platform != "win32":
            with open(os.open(marker, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError:
        return False
    return _try_remove(marker)


def _try_remove(path: str) -> bool:
    try:
        os.remove(path)
    except OSError:
        return False
    return True


def _trim(folder: str) -> None:
    """Keep the newest passes that fit in MAX_BYTES. Any other file is left alone."""
    passes = []
    for name in files.listing(folder):
        key, suffix = os.path.splitext(name)
        if suffix == _PASS and len(key) == 2 * _CHECKSUM_SIZE:
            with suppress(OSError):  # another process may be trimming too
                status = os.lstat(os.path.join(folder, name))
                passes.append((status.st_mtime_ns, max(status.st_size, _BLOCK), name))
    total = 0
    for _, size, name in sorted(passes, reverse=True):
        total += size
        if total > MAX_BYTES:
            _try_remove(os.path.join(folder, name))
