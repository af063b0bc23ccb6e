"""A file whose header is sound may have damaged tables. Those are read late, and in many places."""

import random

import pytest
from elftools.elf.elffile import ELFFile

import safeload
from support import (
    WINDOWS,
    cli,
    failure,
    file_name,
    mutations,
    preload,
    runpath,
    stand_in,
    statuses,
)

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux

CREATE = 'int __nvJitLinkCreate_12_4(void) { return puts(""); }'
USES_LINKER = "int nvJitLinkStandIn(void); int f(void) { return nvJitLinkStandIn(); }"


def spoil_symbols(path):
    with path.open("r+b") as file:
        table = ELFFile(file).get_section_by_name(".dynsym")
        file.seek(table["sh_offset"])
        file.write(random.Random(1).randbytes(table["sh_size"]))
    return path


@pytest.fixture
def linker(tmp_path):
    """nvJitLink, because its version is read from its symbols."""
    return stand_in(tmp_path, "nvJitLink", 12, CREATE, flags=["-s"])


@pytest.mark.quick
@pytest.mark.safeload(per="module")
@linux
def test_garbage_for_symbols_gives_a_load_error(linker):
    error = failure(spoil_symbols(linker))
    assert statuses(error) in (["crashed"], ["bad-file"], ["undefined-symbol"])
    assert f"1. {linker} (path)" in str(error)


@pytest.mark.safeload(per="module")
@linux
@pytest.mark.parametrize("command", ["probe", "doctor"])
def test_garbage_for_symbols_gives_the_command_no_traceback(linker, tmp_path, command):
    arguments = ["nvJitLink"] if command == "probe" else []
    done = cli(command, *arguments, env={"SAFELOAD_LIB_NVJITLINK": spoil_symbols(linker)})
    assert (done.returncode, str(linker) in done.stdout) == (1, True)
    assert "Traceback" not in done.stderr


@pytest.mark.safeload(per="module")
@linux
def test_a_dependency_with_garbage_for_symbols_is_named(linker, tmp_path):
    sparse = stand_in(tmp_path, "cusparse", 12, USES_LINKER, linker, flags=runpath("$ORIGIN"))
    spoil_symbols(linker)
    (attempt,) = failure(sparse).attempts
    assert (attempt.status, f"needs {linker}, which" in attempt.message) == ("bad-file", True)


@linux
def test_a_loaded_library_whose_symbols_cannot_be_read_is_still_judged(linker):
    image = bytearray(linker.read_bytes())
    with linker.open("rb") as file:  # the loader reads no section header, and safeload does
        elf = ELFFile(file)
        header = elf["e_shoff"] + elf["e_shentsize"] * elf.get_section_index(".dynsym")
    image[header + 32 : header + 40] = (1 << 40).to_bytes(8, "little")
    linker.write_bytes(image)
    preload(linker)
    assert statuses(failure("nvJitLink")) == ["bad-file"]
    assert safeload.conflicts() == []


def test_any_damage_gives_a_verdict_and_a_message(linker, tmp_path):
    image, seen = linker.read_bytes(), set()
    tables = [index for index, byte in enumerate(image) if byte and (WINDOWS or index < 4096)]
    for number, mutant in enumerate(mutations(image, 30 if WINDOWS else 120, tables)):
        path = tmp_path / str(number) / file_name("nvJitLink", 12)
        path.parent.mkdir()
        path.write_bytes(mutant)
        # No file has this symbol, so one that loads takes the error path too.
        (attempt,) = safeload.probe(path, symbols="absent", timeout=2).attempts
        seen.add(attempt.status)
        assert attempt.message
        if attempt.status != "rejected" or number % 10 == 0:
            assert str(path) in str(failure(path, symbols="absent", timeout=2))
    assert {"bad-file", "rejected"} <= seen
