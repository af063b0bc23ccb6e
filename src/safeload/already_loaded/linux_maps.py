"""Parses /proc/PID/maps (proc_pid_maps(5)) into the files that a process has mapped."""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

from ..base import files

_DELETED = b" (deleted)"
_MAX_NEWLINES = 8  # each one doubles the spellings to try


class MappedFile:
    """All the mappings of one file."""

    def __init__(self, name: bytes, identity: files.Identity) -> None:
        self.name = name
        self.identity = identity
        self.ranges: list[tuple[int, int]] = []
        self.permissions: set[bytes] = set()

    def holds(self, address: int) -> bool:
        """Say whether an address lies in one of the mappings."""
        return any(start <= address < end for start, end in self.ranges)

    @property
    def looks_loaded(self) -> bool:
        """Whether a loader mapped the file, and not a plain `mmap`.

        A loader maps code, or at the least both constants and data.
        """
        return b"r-xp" in self.permissions or {b"r--p", b"rw-p"} <= self.permissions

    def locate(self, root: str = "") -> tuple[str, bool]:
        """Return the file's path, and whether the file is gone from there.

        `root` is the root folder of another mount namespace.

        The kernel writes a newline as \\012 and appends " (deleted)". A name may really contain
        either, so the inode decides. The device cannot decide: on btrfs and overlayfs it differs
        from the one that `stat` gives.
        """
        spellings = self._spellings()
        if root:
            spellings += [root + path for path in spellings]
        for path in spellings:
            found = files.identity(path)
            if found and found[1] == self.identity[1]:
                return path, False
        name = self.name.removesuffix(_DELETED).replace(b"\\012", b"\n")
        return os.fsdecode(name), self.name.endswith(_DELETED)

    def _spellings(self) -> list[str]:
        """List the paths that the kernel would write as this file's name."""
        first, *pieces = os.fsdecode(self.name).split("\\012", _MAX_NEWLINES)
        spellings = [first]
        for piece in pieces:
            spellings = [start + joint + piece for start in spellings for joint in ("\n", "\\012")]
        return spellings


def parse(maps: bytes) -> list[MappedFile]:
    """List the mapped files, lowest address first. A line that names no file is skipped."""
    found: dict[tuple[bytes, bytes], MappedFile] = {}
    for line in maps.split(b"\n"):
        fields = line.split(None, 5)
        if len(fields) < 6 or not fields[5].startswith(b"/") or b"\0" in line:
            continue
        addresses, permissions, _, device, inode, name = fields
        start, _, end = addresses.partition(b"-")
        try:
            span = int(start, 16), int(end, 16)
            if (device, inode) not in found:
                major, _, minor = device.partition(b":")
                number = os.makedev(int(major, 16), int(minor, 16))
                found[device, inode] = MappedFile(name, (number, int(inode)))
        except (ValueError, OverflowError):
            continue
        found[device, inode].ranges.append(span)
        found[device, inode].permissions.add(permissions)
    return list(found.values())


def read(pid: int | str) -> list[MappedFile]:
    """List the mapped files of a process, or of "self"."""
    with open(f"/proc/{pid}/maps", "rb") as file:
        return parse(file.read())
