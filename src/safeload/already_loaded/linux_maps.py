"""The files in /proc/PID/maps (proc_pid_maps(5))."""

from __future__ import annotations

import os
import sys

assert sys.platform != "win32"

from .. import paths

_DELETED = b" (deleted)"
_MAX_NEWLINES = 8


class MappedFile:
    """All the mappings of one file."""

    def __init__(self, name: bytes, identity: tuple[int, int]) -> None:
        self.name = name
        self.identity = identity
        self.ranges: list[tuple[int, int]] = []
        self.permissions: set[bytes] = set()

    def holds(self, address: int) -> bool:
        return any(start <= address < end for start, end in self.ranges)

    @property
    def looks_loaded(self) -> bool:
        """A loader maps code, or at the least both constants and data. `mmap` does neither."""
        return b"r-xp" in self.permissions or {b"r--p", b"rw-p"} <= self.permissions

    def locate(self, root: str = "") -> tuple[str, bool]:
        """Its path, and whether it is gone from there. `root` is that of another mount namespace.

        The kernel writes a newline as \\012 and appends " (deleted)", and a name may really
        contain either, so the inode decides. The device cannot: on btrfs and overlayfs it differs
        from the one that `stat` gives.
        """
        bare = self.name.removesuffix(_DELETED)
        first, *rest = os.fsdecode(self.name).split("\\012", _MAX_NEWLINES)
        names = [first]
        for piece in rest:
            names = [name + joint + piece for name in names for joint in ("\n", "\\012")]
        for path in dict.fromkeys(prefix + name for prefix in ("", root) for name in names):
            if (found := paths.identity(path)) and found[1] == self.identity[1]:
                return path, False
        return os.fsdecode(bare.replace(b"\\012", b"\n")), bare != self.name


def parse(maps: bytes) -> list[MappedFile]:
    """The mapped files, lowest address first. A line that names none is passed over."""
    files: dict[tuple[bytes, bytes], MappedFile] = {}
    for line in maps.split(b"\n"):
        fields = line.split(None, 5)
        if len(fields) < 6 or not fields[5].startswith(b"/") or b"\0" in line:
            continue
        addresses, permissions, _, device, inode, name = fields
        start, _, end = addresses.partition(b"-")
        try:
            span = int(start, 16), int(end, 16)
            if (device, inode) not in files:
                major, _, minor = device.partition(b":")
                number = os.makedev(int(major, 16), int(minor, 16))
                files[device, inode] = MappedFile(name, (number, int(inode)))
        except (ValueError, OverflowError):
            continue
        files[device, inode].ranges.append(span)
        files[device, inode].permissions.add(permissions)
    return list(files.values())


def read(pid: int | str) -> list[MappedFile]:
    with open(f"/proc/{pid}/maps", "rb") as file:
        return parse(file.read())
