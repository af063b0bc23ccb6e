"""PE, the format of Windows DLLs (Microsoft's "PE Format")."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from contextlib import suppress

from .binary import MAX_SYMBOLS, BadBinary, Binary, Source

MACHINES = {0x14C: "x86", 0x1C4: "Arm", 0x8664: "x64", 0xAA64: "Arm64"}
# By the optional header's magic: where its directory count is, and the layout of an import.
_FORMATS = {0x10B: (92, "<I"), 0x20B: (108, "<Q")}
_EXPORTS, _IMPORTS, _RESOURCES, _LOAD_CONFIG, _DELAY_IMPORTS = 0, 1, 2, 10, 13
_RT_MANIFEST, _IS_SUBFOLDER, _MAX_MANIFEST = 24, 0x80000000, 1 << 16
_HYBRID_METADATA = 0xC8  # the offset of CHPEMetadataPointer in a 64-bit load configuration
_IMAGE_FILE_DLL = 0x2000
_MAX_EXPORTS = 1 << 16  # an ordinal has 16 bits


class Pe(Binary):
    """A Windows DLL. A symbol that is identified by its ordinal is spelled "#12"."""

    MAGIC = b"MZ"

    def _read_architecture(self, source: Source) -> str:
        self._header: int = source.unpack("<I", 0x3C)[0]
        signature, machine = source.unpack("<4sH", self._header)
        if signature != b"PE\0\0":
            raise BadBinary(self.path, "has a damaged PE header")
        return MACHINES.get(machine, f"machine {machine:#x}")

    def _read_tables(self, source: Source) -> None:
        count, size, flags, magic = source.unpack("<6xH12xHHH", self._header)
        if magic not in _FORMATS:
            raise BadBinary(self.path, "has a damaged PE header")
        optional = self._header + 24
        position, self._thunk = _FORMATS[magic]
        (directories,) = source.unpack("<I", optional + position)
        rows = source.table("<I4x", optional + position + 4, min(directories, 16))
        self._directories = {index: address for index, (address,) in enumerate(rows) if address}
        self._section_table = optional + size, count
        # address, size in the file, offset
        self._sections = list(source.table("<12xIII16x", optional + size, count))
        source.require(max((at + size for _, size, at in self._sections if size), default=0))

        self.is_library = bool(flags & _IMAGE_FILE_DLL)
        self.destructors = source.unpack("<16xI", optional)  # the entry point, which calls DllMain
        self.soname = os.path.basename(self.path)  # Windows knows a DLL by its file name
        self._imports = [
            (source.name(self._offset(name)), lookup or addresses)
            for lookup, name, addresses in self._descriptors(source, _IMPORTS, "<I8xII")
        ]
        self.needed = tuple(dict.fromkeys(name for name, _ in self._imports))
        self.delayed = tuple(
            source.name(self._offset(name))
            for attributes, name in self._descriptors(source, _DELAY_IMPORTS, "<II24x")
            if attributes & 1  # clear only in an obsolete form that holds absolute addresses
        )

        with suppress(BadBinary):  # the loader does not need the resources to be sound
            self.has_own_assemblies = b"dependentAssembly" in self._manifest(source)

    def _manifest(self, source: Source) -> bytes:
        """Read the first manifest. Resources are a tree of type, name and language."""
        if _RESOURCES not in self._directories:
            return b""
        root = self._offset(self._directories[_RESOURCES])
        named, numbered = source.unpack("<12xHH", root)
        position = dict(source.table("<II", root + 16, named + numbered)).get(_RT_MANIFEST)
        if position is None:
            return b""
        for _ in ("name", "language"):
            (position,) = source.unpack("<20xI", root + (position & ~_IS_SUBFOLDER))
        address, size = source.unpack("<II", root + position)
        return source.read(self._offset(address), min(size, _MAX_MANIFEST))

    def _also_runs_as(self, architecture: str, source: Source) -> bool:
        """Recognise Arm64X, which is Arm64 on disk, and which an x64 process loads too."""
        if (self.architecture, architecture) != ("Arm64", "x64"):
            return False
        with suppress(BadBinary, KeyError):
            self._read_tables(source)
            configuration = self._offset(self._directories[_LOAD_CONFIG])
            (size,) = source.unpack("<I", configuration)
            return size > _HYBRID_METADATA and any(
                source.unpack("<Q", configuration + _HYBRID_METADATA)
            )
        return False

    def _offset(self, address: int) -> int:
        """Convert a relative virtual address to an offset in the file."""
        for start, size, offset in self._sections:
            if start <= address < start + size:
                return int(offset + address - start)
        raise BadBinary(self.path, f"is damaged: no section holds the address {address:#x}")

    def _descriptors(self, source: Source, index: int, layout: str) -> Iterator[tuple[int, ...]]:
        """Yield the rows of an import directory, up to the first that names no DLL."""
        if index in self._directories:
            for row in source.open_ended_table(layout, self._offset(self._directories[index])):
                if not row[1]:
                    return
                yield row

    def section(self, source: Source, names: Collection[bytes]) -> tuple[int, int] | None:
        """Look a section up by name. A name has at most eight bytes."""
        for name, used, size, offset in source.table("<8sI4xII16x", *self._section_table):
            if name.rstrip(b"\0") in names:
                return offset, min(used, size)
        return None

    def build_id(self) -> str | None:
        """Return the time stamp and the image's size, which identify a DLL to a symbol server."""
        with Source(self.path) as source:
            stamp, image_size = source.unpack("<8xI68xI", self._header)
        return f"{stamp:08x}{image_size:x}"

    def exports(self) -> Iterator[str]:
        """Yield the exported names, and then the ordinals."""
        if _EXPORTS not in self._directories:
            return
        with Source(self.path) as source:
            directory = self._offset(self._directories[_EXPORTS])
            base, count, named, functions, names = source.unpack("<16x5I", directory)
            if named:
                for (name,) in source.table("<I", self._offset(names), named, _MAX_EXPORTS):
                    yield source.name(self._offset(name))
            if count:
                rows = source.table("<I", self._offset(functions), count, _MAX_EXPORTS)
                yield from (f"#{n}" for n, (address,) in enumerate(rows, base) if address)

    def imports(self) -> Iterator[tuple[str | None, str]]:
        """Yield each imported symbol with its DLL. Delay imports are left out."""
        by_ordinal = 1 << (31 if self._thunk == "<I" else 63)
        budget = MAX_SYMBOLS
        with Source(self.path) as source:
            for library, table in self._imports:
                for (entry,) in source.open_ended_table(self._thunk, self._offset(table), budget):
                    if not entry:
                        break
                    budget -= 1
                    if entry & by_ordinal:
                        yield library, f"#{entry & 0xFFFF}"
                    else:
                        yield library, source.name(self._offset(entry) + 2)  # after the hint
