"""The cache on disk: one file for each pass, and one marker for each load that relies on a pass.

Many processes share the folder, and none waits for another. A file starts with a checksum, so a
file that is damaged, foreign or half written reads as absent.

A host holds a marker open while it loads without a probe, and then removes the marker. So a marker
that no process holds was left by a host that died in the load, and the pass is forgotten.
"""

from __future__ import annotations

import marshal
import os
import sys
import time
from contextlib import suppress
from importlib.util import source_hash
from io import FileIO
from typing import Any

from ...base import files
from ...base.record import Record
from ..state import state

MAX_BYTES = 32 << 20
MAX_ENTRY_BYTES = 1 << 20
_BLOCK = 4096  # the least that a file takes on disk
_WRITES_PER_TRIM = 32
_SECONDS_TO_LOCK = 60
_CHECKSUM_SIZE = len(source_hash(b""))
_PASS, _MARKER = ".pass", ".marker"


class Slot(Record):
    """The place of one pass. Each method raises if the folder cannot be used."""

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
        if self.key in _forget_fatal_passes(self.folder, self._markers):
            return None  # even if this user cannot remove the pass
        data = files.contents(self._path, MAX_ENTRY_BYTES)
        checksum, payload = data[:_CHECKSUM_SIZE], data[_CHECKSUM_SIZE:]
        return marshal.loads(payload) if checksum == self._checksum(payload) else None

    def write(self, value: Any) -> None:
        """Store a value of the types that `marshal` knows."""
        payload = marshal.dumps(value)
        os.makedirs(self._markers, exist_ok=True)
        if int(self.key, 16) % _WRITES_PER_TRIM == 0:  # processes share no counter
            _trim(self.folder)
        _try_remove(self._path)
        with open(self._path, "xb") as file:  # which follows no link, and opens no FIFO
            file.write(self._checksum(payload) + payload)

    def _checksum(self, payload: bytes) -> bytes:
        return source_hash(self.key.encode() + payload)

    def mark(self) -> LoadMarker:
        """Have the pass forgotten if this process dies before it removes the marker."""
        if not os.path.isdir(self._markers):  # some tools copy no empty folder
            os.makedirs(self._markers, exist_ok=True)
        # Processes in different containers may have the same id.
        return LoadMarker(os.path.join(self._markers, f"{self.key}.{os.urandom(8).hex()}{_MARKER}"))


class LoadMarker:
    """A file that this process holds."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = FileIO(path, "x")
        try:
            state.held_markers.add(path)
            if sys.platform != "win32":  # where the open file is enough
                os.lockf(self._file.fileno(), os.F_TLOCK, 0)
            self._file.write(b"held")
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        """Remove the file, if possible while it is held. Windows removes only a closed file."""
        with self._file:
            is_removed = _try_remove(self._path)
        if not is_removed:
            _try_remove(self._path)
        state.held_markers.discard(self._path)


def _forget_fatal_passes(folder: str, markers: str) -> list[str]:
    """Remove each pass that has an abandoned marker, and then the marker. Return their keys."""
    keys = []
    for name in files.listing(markers):
        marker, key = os.path.join(markers, name), name.partition(".")[0]
        if name.endswith(_MARKER) and marker not in state.held_markers and _is_abandoned(marker):
            keys.append(key)
            if _try_remove(os.path.join(folder, key + _PASS)):
                _try_remove(marker)
    return keys


def _is_abandoned(marker: str) -> bool:
    try:
        status = os.stat(marker)
        if status.st_size == 0 and time.time() - status.st_mtime < _SECONDS_TO_LOCK:
            return False  # its maker has yet to lock it
        if sys.platform == "win32":
            os.rename(marker, marker)  # which fails while the file is open
        elif os.access(marker, os.R_OK):  # else it is another user's, and a doubt is a miss
            with open(os.open(marker, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError:
        return False
    return os.path.lexists(marker)  # its maker may have finished meanwhile


def _try_remove(path: str) -> bool:
    """Remove a file, and say whether it is gone."""
    try:
        os.remove(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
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
