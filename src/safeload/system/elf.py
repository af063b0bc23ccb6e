"""ELF, read as the dynamic loader reads it: through the program headers (System V gABI, ch. 5)."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Collection, Iterator

from .binary import MAX_ENTRIES, MAX_SYMBOLS, BadBinary, Binary, Source

# By word size. Padding skips the unused fields, so both sizes unpack alike.
_LAYOUTS = {
    # type, phoff, shoff, phnum, shnum
    "header": {32: "16xH10xII8xH2xH2x", 64: "16xH14xQQ8xH2xH2x"},
    "segment": {32: "III4xII8x", 64: "I4xQQ8xQQ8x"},  # type, offset, vaddr, filesz, memsz
    "section": {32: "4xI12xI16x", 64: "4xI24xQ24x"},  # type, size
    "named section": {32: "II8xII16x", 64: "II16xQQ24x"},  # name, type, offset, size
    "names' section": {32: "50xH", 64: "62xH"},  # its number, which is in the header
    "dynamic": {32: "iI", 64: "qQ"},  # tag, value
    "symbol": {32: "I8xBxH", 64: "IBxH16x"},  # name, info, shndx
    "symbol's address": {32: "II8x", 64: "I4xQ8x"},  # name, value
}
_MACHINES = {3: "x86", 20: "PowerPC", 21: "PowerPC", 22: "s390", 40: "Arm", 62: "x86-64"}
_MACHINES |= {183: "AArch64", 243: "RISC-V", 258: "LoongArch"}

ET_DYN, PT_LOAD, PT_DYNAMIC, SHT_DYNSYM, SHN_UNDEF, SHN_ABS = 3, 1, 2, 11, 0, 0xFFF1
DT_NEEDED, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_SONAME, DT_RPATH, DT_RUNPATH = 1, 4, 5, 6, 14, 15, 29
DT_GNU_HASH, DT_VERSYM, DT_FLAGS_1, DT_VERNEED = 0x6FFFFEF5, 0x6FFFFFF0, 0x6FFFFFFB, 0x6FFFFFFE
DT_PLTGOT, DT_JMPREL, PT_NOTE, PT_TLS, NT_GNU_BUILD_ID = 3, 23, 4, 7, 3
DT_FINI, DT_FINI_ARRAY, DT_FINI_ARRAYSZ = 13, 26, 28
STB_LOCAL, STB_GLOBAL, STB_WEAK, STT_OBJECT, STT_FUNC = 0, 1, 2, 1, 2
SHT_NOBITS = 8
DF_1_PIE, VERSYM_HIDDEN = 0x08000000, 0x8000


def architecture_of(header: bytes) -> str:
    """Return the processor and word size, given the first 20 bytes of an ELF file."""
    word_class, byte_order = header[4], header[5]
    is_big_endian = byte_order == 2
    machine = int.from_bytes(header[18:20], "big" if is_big_endian else "little")
    name = _MACHINES.get(machine, f"machine {machine}")
    if is_big_endian:
        name = f"big-endian {name}"
    return f"{word_class * 32}-bit {name}"


class Elf(Binary):
    """A Linux library."""

    MAGIC = b"\x7fELF"

    def _read_architecture(self, source: Source) -> str:
        header = source.read(0, 20)
        if header[4] not in (1, 2) or header[5] not in (1, 2):
            raise BadBinary(self.path, "has a damaged ELF header")
        self._bits = header[4] * 32
        self._order = "<" if header[5] == 1 else ">"
        return architecture_of(header)

    def _layout(self, name: str) -> str:
        return self._order + _LAYOUTS[name][self._bits]

    def _read_tables(self, source: Source) -> None:
        """Read the segments, and then the tags of the dynamic section."""
        kind, phoff, shoff, phnum, shnum = source.unpack(self._layout("header"), 0)
        self._sections = shoff, shnum
        segments = list(source.table(self._layout("segment"), phoff, phnum))
        self._loaded = [row[1:4] for row in segments if row[0] == PT_LOAD]
        self._notes = [(row[1], row[3]) for row in segments if row[0] == PT_NOTE]
        self.tls_size = sum(row[4] for row in segments if row[0] == PT_TLS)
        source.require(max((offset + size for offset, _, size in self._loaded), default=0))
        dynamic = next((row[2] for row in segments if row[0] == PT_DYNAMIC), None)
        if dynamic is None:
            detail = "is not a shared library: it has no dynamic section"
            raise BadBinary(self.path, detail, "other-format")

        self._tags: dict[int, int] = {}
        needed = []
        for tag, value in source.open_ended_table(self._layout("dynamic"), self._offset(dynamic)):
            if not tag:
                break
            self._tags[tag] = value
            if tag == DT_NEEDED:
                needed.append(value)
        if DT_STRTAB not in self._tags or DT_SYMTAB not in self._tags:
            raise BadBinary(self.path, "is damaged: its dynamic section is empty or zeroed")
        self._strings = self._offset(self._tags[DT_STRTAB])

        def text(tag: int) -> str:
            return source.name(self._strings + self._tags[tag]) if tag in self._tags else ""

        self.is_library = kind == ET_DYN and not self._tags.get(DT_FLAGS_1, 0) & DF_1_PIE
        # The table through which calls to other libraries can be bound lazily, if there are any.
        self.plt_got = self._tags.get(DT_PLTGOT) if DT_JMPREL in self._tags else None
        # The address and size of an array of functions, and the address of one more function.
        self.destructors = tuple(
            [self._tags.get(tag, 0) for tag in (DT_FINI_ARRAY, DT_FINI_ARRAYSZ, DT_FINI)]
        )
        self.soname = text(DT_SONAME) or None
        self.needed = tuple([source.name(self._strings + value) for value in needed])
        self.rpath = tuple(text(DT_RPATH).split(":")) if text(DT_RPATH) else ()
        self.runpath = tuple(text(DT_RUNPATH).split(":")) if text(DT_RUNPATH) else ()

    def _offset(self, address: int) -> int:
        """Convert a virtual address to an offset in the file."""
        for offset, start, size in self._loaded:
            if start <= address < start + size:
                return int(offset + address - start)
        raise BadBinary(self.path, f"is damaged: no segment holds the address {address:#x}")

    def section(self, source: Source, names: Collection[bytes]) -> tuple[int, int] | None:
        """Look a section up by name. The loader ignores sections, so a file may have none."""
        rows = list(source.table(self._layout("named section"), *self._sections))
        (number,) = source.unpack(self._layout("names' section"), 0)
        if number >= len(rows):
            return None
        for name, kind, offset, size in rows:
            if kind != SHT_NOBITS and os.fsencode(source.name(rows[number][2] + name)) in names:
                return offset, size
        return None

    def build_id(self) -> str | None:
        """Return GNU's build ID."""
        with Source(self.path) as source:
            for offset, size in self._notes:
                notes = source.read(offset, min(size, MAX_ENTRIES))
                # A note is its two sizes, its type, its owner and its value.
                start = notes.find(struct.pack(self._order + "I", NT_GNU_BUILD_ID) + b"GNU\0")
                if start >= 8:
                    (length,) = struct.unpack_from(self._order + "I", notes, start - 4)
                    return notes[start + 8 : start + 8 + length].hex()
        return None

    def exports(self) -> Iterator[str]:
        """Yield the defined symbols that are not local."""
        return (name for name, _ in self._symbols(_is_exported))

    def current_exports(self) -> Iterator[str]:
        """Yield the exports that have no version, or the default one."""
        exported = self._symbols(_is_exported)
        return (name for name, version in exported if not version & VERSYM_HIDDEN)

    def plain_exports(self) -> Iterator[str]:
        """Yield the exports that `dlsym` resolves, running no code, to an address in the file."""

        def is_plain(binding: int, kind: int, section: int) -> bool:
            return (
                binding in (STB_GLOBAL, STB_WEAK)
                and kind in (STT_FUNC, STT_OBJECT)
                and section not in (SHN_UNDEF, SHN_ABS)
            )

        return (name for name, version in self._symbols(is_plain) if not version & VERSYM_HIDDEN)

    def imports(self) -> Iterator[tuple[str | None, str]]:
        """Yield the undefined symbols that are not weak. Only a versioned one names its library."""

        def is_required(binding: int, kind: int, section: int) -> bool:
            return section == SHN_UNDEF and binding == STB_GLOBAL

        libraries = self._libraries_by_version()
        return ((libraries.get(version), name) for name, version in self._symbols(is_required))

    def function_offsets(self, names: Collection[str]) -> dict[str, int]:
        """Return where some exported functions are, counted from the file's lowest mapping."""
        _, lowest, _ = self._loaded[0]
        with Source(self.path) as source:
            start, count = self._offset(self._tags[DT_SYMTAB]), self._symbol_count(source)
            rows = source.table(self._layout("symbol's address"), start, count, MAX_SYMBOLS)
            offsets = {
                source.name(self._strings + name): value - lowest for name, value in rows if value
            }
        return {name: offsets[name] for name in names if name in offsets}

    def _symbols(self, wanted: Callable[[int, int, int], bool]) -> Iterator[tuple[str, int]]:
        """Yield (name, version index) for each symbol whose (binding, type, section) is wanted."""
        with Source(self.path) as source:
            count = self._symbol_count(source)
            start = self._offset(self._tags[DT_SYMTAB])
            versions: Iterator[tuple[int, ...]] = iter(())
            if DT_VERSYM in self._tags:
                offset = self._offset(self._tags[DT_VERSYM])
                versions = source.table(self._order + "H", offset, count, MAX_SYMBOLS)
            rows = source.table(self._layout("symbol"), start, count, MAX_SYMBOLS)
            for name, info, section in rows:
                (version,) = next(versions, (0,))
                if name and wanted(info >> 4, info & 15, section):
                    yield source.name(self._strings + name), version

    def _symbol_count(self, source: Source) -> int:
        """Count the dynamic symbols.

        No dynamic tag holds the count, so there are three sources, tried in this order:

        1. The size of the SHT_DYNSYM section. A library may lack section headers.
        2. The second word of DT_HASH, which is the count.
        3. DT_GNU_HASH. It has a header, a Bloom filter, the buckets, and one chain word for each
           symbol from index `first` on. A bucket holds the index of its first symbol, and symbols
           are sorted by bucket. So the highest bucket value starts the last chain. The word whose
           lowest bit is set ends that chain, and belongs to the last symbol.
        """
        offset, count = self._sections
        if offset + count * struct.calcsize(self._layout("section")) <= source.size:
            for kind, size in source.table(self._layout("section"), offset, count, 1 << 16):
                if kind == SHT_DYNSYM:
                    return int(size // struct.calcsize(self._layout("symbol")))
        word = self._order + "I"
        if DT_HASH in self._tags:
            return int(source.unpack(word, self._offset(self._tags[DT_HASH]) + 4)[0])
        if DT_GNU_HASH not in self._tags:
            return 0
        offset = self._offset(self._tags[DT_GNU_HASH])
        buckets, first, bloom = source.unpack(self._order + "III", offset)
        offset += 16 + bloom * self._bits // 8
        (last,) = max(source.table(word, offset, buckets, MAX_SYMBOLS), default=(0,))
        if last < first:  # every bucket is empty
            return int(first)
        chain = source.open_ended_table(word, offset + 4 * (buckets + last - first), MAX_SYMBOLS)
        return next(index for index, (value,) in enumerate(chain, last + 1) if value & 1)

    def _libraries_by_version(self) -> dict[int, str]:
        """Map each version index to the library that must provide it.

        DT_VERNEED is a linked list with one Elf_Verneed for each library. Each has its own list of
        Elf_Vernaux, one for each version. The links are relative offsets. `budget` bounds the walk
        through a damaged file.
        """
        libraries: dict[int, str] = {}
        if DT_VERNEED not in self._tags:
            return libraries
        offset, budget = self._offset(self._tags[DT_VERNEED]), MAX_ENTRIES
        with Source(self.path) as source:
            while True:
                count, file, first, following = source.unpack(self._order + "2xHIII", offset)
                budget -= count + 1
                if budget < 0:
                    raise BadBinary(
                        self.path, f"needs more than {MAX_ENTRIES:,} symbol versions", "over-limit"
                    )
                position = offset + first
                for _ in range(count):
                    index, step = source.unpack(self._order + "6xH4xI", position)
                    libraries[index] = source.name(self._strings + file)
                    position += step
                if not following:
                    return libraries
                offset += following


def _is_exported(binding: int, kind: int, section: int) -> bool:
    return section != SHN_UNDEF and binding != STB_LOCAL
