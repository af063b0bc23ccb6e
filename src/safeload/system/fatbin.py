"""Reads which NVIDIA GPUs a library has code for, from the headers of its fat binaries.

NVIDIA does not document the format, so the tests compare this reader with `cuobjdump`. A section
holds containers, about one for each source file. A container holds one entry for each target.
Only payloads are compressed, and those are skipped.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator
from typing import NamedTuple

from .binary import BadBinary, Binary, Source

_SECTIONS = (b".nv_fatbin", b".nv_fatb")  # `__nv_relfatbin` is only the device linker's input
_CONTAINER = struct.Struct("<I2xHQ")  # magic, the size of this header, and that of the entries
# kind, header's size, payload's size, minor, major, architecture, flags, decompressed size
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ8xQ")
_MAGIC, _ALIGNMENT = 0xBA55ED50, 8
_PTX, _CUBIN = 1, 2
_SUFFIXES = {0x100000: "a", 0x200000: "f"}  # by their flags
_MAX_HEADERS = 1_000_000  # the largest real libraries have some tens of thousands


class GpuTarget(NamedTuple):
    """What one entry was compiled for."""

    architecture: int  # 86 for the capability 8.6
    suffix: str = ""  # "a" for exactly that GPU, and "f" for its family
    ptx: tuple[int, int] | None = None  # the version of PTX. None for a cubin


Container = list[tuple[GpuTarget, int]]  # each entry's target, and its size once decompressed


def containers(binary: Binary) -> Iterator[Container]:
    """Yield each container of a library. Raises BadBinary if the section is damaged."""
    with Source(binary.path) as source:
        position, size = binary.section(source, _SECTIONS) or (0, 0)
        end = position + size
        source.require(end)
        reader = _Reader(source)
        while position + _CONTAINER.size <= end:
            magic, header, size = reader.header(_CONTAINER, position)
            if magic == 0:
                position += _ALIGNMENT
                continue
            start, position = position + header, position + header + size
            reader.expect(magic == _MAGIC and header >= _CONTAINER.size and position <= end)
            yield list(reader.entries(start, position))


class _Reader:
    """Reads the headers of one section, up to a limit."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._count = 0

    def expect(self, condition: bool) -> None:
        if not condition:
            raise BadBinary(self._source.path, "has a damaged section of GPU code")

    def header(self, layout: struct.Struct, position: int) -> tuple[int, ...]:
        self._count += 1
        self.expect(self._count <= _MAX_HEADERS)
        return layout.unpack(self._source.read(position, layout.size))

    def entries(self, position: int, end: int) -> Iterator[tuple[GpuTarget, int]]:
        while position < end:
            kind, header, size, *target, whole_size = self.header(_ENTRY, position)
            position += header + size
            self.expect(header >= _ENTRY.size and position <= end)
            if kind in (_PTX, _CUBIN):  # any other kind is input for a linker
                yield _target(kind, *target), whole_size or size


@functools.lru_cache(maxsize=1024)  # a large library repeats a few targets, very often
def _target(kind: int, minor: int, major: int, architecture: int, flags: int) -> GpuTarget:
    suffix = next((suffix for flag, suffix in _SUFFIXES.items() if flags & flag), "")
    return GpuTarget(architecture, suffix, (major, minor) if kind == _PTX else None)
