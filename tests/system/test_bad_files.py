"""A file that is no usable library is recognised without being run."""

import os
import sys
from pathlib import Path

import pytest

from support import WINDOWS, failure, file_name, runpath, statuses

pytestmark = pytest.mark.safeload
linux = pytest.mark.linux


@pytest.mark.quick
def test_a_truncated_file_is_passed_over(copies):
    os.truncate(copies.build("char table[400000] = {1};"), 20000)
    assert "truncated" in copies.falls_through("bad-file").message


def test_a_truncated_dependency_is_named(copies):
    part = copies.other("first", "part", "char table[400000] = {1}; int part(void) { return 1; }")
    copies.build("int part(void); int f(void) { return part(); }", part, flags=runpath(part.parent))
    os.truncate(part, 20000)
    assert f"{part}, which is truncated" in copies.falls_through("bad-file").message


@pytest.mark.portable
@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", "empty"),
        (b"hello\n", "text file"),
        (bytes(9000), "zeroed"),
        (b"GROUP ( x )", "linker"),
    ],
    ids=["empty", "text", "zeroed", "script"],
)
def test_a_file_that_is_no_library_is_described(copies, contents, words):
    copies.build().write_bytes(contents)
    assert words in copies.falls_through("bad-file").message


@pytest.mark.parametrize("machine", [0x14C, 0xAA64] if WINDOWS else [21, "32-bit"])
def test_a_file_for_another_processor_is_passed_over(copies, machine):
    image = bytearray(copies.build().read_bytes())
    if machine == "32-bit":
        image[4] = 1
    else:
        offset = int.from_bytes(image[0x3C:0x40], "little") + 4 if WINDOWS else 18
        image[offset : offset + 2] = machine.to_bytes(2, "little")
    copies.first.write_bytes(image)
    copies.falls_through("wrong-architecture")


@pytest.mark.quick
@pytest.mark.safeload(per="module")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (Path.mkdir, "a folder"),
        pytest.param(lambda path: os.mkfifo(path), "a FIFO", marks=linux),
        pytest.param(lambda path: path.symlink_to("nowhere"), "dangling link", marks=linux),
        pytest.param(lambda path: path.symlink_to(path), "unreadable", marks=linux),
        pytest.param(lambda path: path.symlink_to("/dev/zero"), "a device", marks=linux),
        (lambda path: path.write_bytes(Path(sys.executable).read_bytes()), "a program"),
    ],
)
def test_odd_things_under_a_librarys_name_are_described(tmp_path, make, words):
    make(path := tmp_path / file_name("widget"))
    for target in (path, "widget"):
        error = failure(target, search=tmp_path)
        assert (statuses(error), words in str(error)) == (["bad-file"], True)
