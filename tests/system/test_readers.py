"""The ELF and PE readers agree with well-kept ones on real files, and survive damaged input."""

import os
import sys
from pathlib import Path

import pefile
import pytest
from elftools.elf.elffile import ELFFile

import safeload
from safeload.system.binary import BadBinary
from safeload.system.elf import Elf
from safeload.system.pe import Pe
from support import WINDOWS, build, compile_c, file_name, mutations, package, system_libraries

linux = pytest.mark.linux
windows = pytest.mark.windows


def by_pyelftools(path):
    with open(path, "rb") as file:
        elf = ELFFile(file)
        tags = list(elf.get_section_by_name(".dynamic").iter_tags())
        symbols = [s for s in elf.get_section_by_name(".dynsym").iter_symbols() if s.name]

    def values(tag):
        return [getattr(each, tag) for each in tags if each.entry.d_tag == f"DT_{tag.upper()}"]

    def names(defined, bindings):
        chosen = [s for s in symbols if (s["st_shndx"] != "SHN_UNDEF") == defined]
        return [s.name for s in chosen if bindings(s["st_info"]["bind"])]

    return {
        "bits": f"{elf.elfclass}-bit",
        "soname": [*values("soname"), None][0],
        "needed": values("needed"),
        "paths": (":".join(values("rpath")), ":".join(values("runpath"))),
        "exports": names(True, lambda binding: binding != "STB_LOCAL"),
        "imports": names(False, lambda binding: binding == "STB_GLOBAL"),
    }


def by_us(path):
    elf = Elf(str(path))
    return {
        "bits": elf.architecture.split()[0],
        "soname": elf.soname,
        "needed": list(elf.needed),
        "paths": (":".join(elf.rpath), ":".join(elf.runpath)),
        "exports": list(elf.exports()),
        "imports": [name for _, name in elf.imports()],
    }


@linux
@pytest.mark.parametrize("share", range(4))
def test_elf_agrees_with_pyelftools(share, pytestconfig):
    files = [*system_libraries(), *map(str, package("cuda12").rglob("*.so*"))]
    if not pytestconfig.getoption("large"):  # pyelftools takes seconds over a large table
        files = [path for path in files if os.path.getsize(path) < 1 << 20]
    assert len(files) > 10
    for path in files[share::4]:
        assert by_us(path) == by_pyelftools(path), path


@pytest.mark.quick
@linux
@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_elf_is_read_without_section_headers(tmp_path, style):
    source = "".join(f"int f{n}(void) {{ return puts(0); }}" for n in range(500))
    path = build(tmp_path / "lib.so", source, flags=[f"-Wl,--hash-style={style},-rpath,/a:/b"])
    expected, image = by_pyelftools(path), bytearray(path.read_bytes())
    image[40:48], image[60:62] = bytes(8), bytes(2)
    path.write_bytes(image)
    assert by_us(path) == expected


def with_a_delay_import(path):
    """GNU ld does not fill in that directory, so the test does."""
    source = 'char name[] = "other.dll", symbol[] = "\\0\\0f"; long long thunks[2] = {1}; int table[16] = {1};'
    image = pefile.PE(data=build(path, source).read_bytes())
    at = {each.name.decode(): each.address for each in image.DIRECTORY_ENTRY_EXPORT.symbols}
    image.set_qword_at_rva(at["thunks"], at["symbol"])
    for field, value in ((1, at["name"]), (3, at["thunks"]), (4, at["thunks"])):
        image.set_dword_at_rva(at["table"] + 4 * field, value)
    directory = image.OPTIONAL_HEADER.DATA_DIRECTORY[13]
    directory.VirtualAddress, directory.Size = at["table"], 64
    path.write_bytes(image.write())
    return path


@windows
def test_pe_agrees_with_pefile(tmp_path):
    system = Path(os.environ["SYSTEMROOT"], "system32")
    files = [*Path(sys.base_prefix).glob("*.dll"), *Path(sys.base_prefix).glob("DLLs/*.pyd")]
    files += [*package("cuda13").rglob("cu*.dll"), system / "shell32.dll", system / "user32.dll"]
    files.append(with_a_delay_import(tmp_path / "late.dll"))
    for path in files:
        ours, theirs = Pe(str(path)), pefile.PE(path, fast_load=True)
        theirs.parse_data_directories([0, 1, 13])
        imports = [
            (entry.dll.decode(), f"#{i.ordinal}" if i.import_by_ordinal else i.name.decode())
            for entry in getattr(theirs, "DIRECTORY_ENTRY_IMPORT", [])
            for i in entry.imports
        ]
        exported = getattr(getattr(theirs, "DIRECTORY_ENTRY_EXPORT", None), "symbols", [])
        late = [e.dll.decode() for e in getattr(theirs, "DIRECTORY_ENTRY_DELAY_IMPORT", [])]
        assert ours.architecture == {0x8664: "x64", 0xAA64: "Arm64"}[theirs.FILE_HEADER.Machine]
        assert list(ours.imports()) == imports, path
        assert list(ours.delayed) == late, path
        names = {symbol.name.decode() for symbol in exported if symbol.name}
        assert {name for name in ours.exports() if name[0] != "#"} == names, path
    assert late == ["other.dll"]


def test_damaged_library_gives_a_result_or_our_error(tmp_path, no_huge_allocation):
    path = build(tmp_path / file_name("widget"), 'int f(void) { return puts(""); }', flags=["-s"])
    image, outcomes = path.read_bytes(), set()
    for mutant in mutations(image, 1500, [i for i, byte in enumerate(image) if byte]):
        path.write_bytes(mutant)
        try:
            binary = (Pe if WINDOWS else Elf)(str(path))
            list(binary.exports()), list(binary.imports())
            outcomes.add("read")
        except BadBinary:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.quick
@linux
def test_table_past_the_limit_is_refused(tmp_path):
    path = build(tmp_path / file_name("widget"))
    image = bytearray(path.read_bytes())
    image[56:58] = (60000).to_bytes(2, "little")
    path.write_bytes(image)
    assert "the limit is 4,096" in safeload.probe(path).attempts[0].message


@linux
def test_object_file_is_no_library(tmp_path):
    (tmp_path / "x.c").write_text("int x;")
    compile_c(["-c", tmp_path / "x.c", "-o", tmp_path / "libx.so"])
    assert safeload.probe(tmp_path / "libx.so").attempts[0].status == "bad-file"
