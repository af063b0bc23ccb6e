"""What the caller is asking for, and which file names answer to it."""

from __future__ import annotations

import os

from .._util import paths
from .._util.record import Record
from ..nvidia import catalog
from ..results import Candidate
from ..system import loader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..nvidia.catalog import Entry


class Target(Record):
    name: str
    entry: Entry | None
    stems: tuple[str, ...] = ()  # a short name means any file with one of these,
    file_name: str | None = None  # a soname any file of this name,
    file: Candidate | None = None  # and a path or a pin this very file

    @classmethod
    def for_name(cls, name: str) -> Target:
        entry = catalog.by_name(name)
        target = cls(entry.name if entry else name, entry, entry.stems if entry else (name,))
        if pin := paths.tidy(os.environ.get(target.pin_variable, "")):
            return target._replace(file=Candidate(paths.absolute(pin), "pin"))
        return target

    @classmethod
    def for_file_name(cls, file_name: str) -> Target:
        return cls(file_name, catalog.by_file_name(file_name), (), file_name)

    @classmethod
    def for_path(cls, path: str) -> Target:
        name = os.path.basename(path) or path
        return cls(name, catalog.by_file_name(name), (), None, Candidate(path, "path"))

    @property
    def pin_variable(self) -> str:
        name = self.name if self.name.isalnum() else "".join(map(_word_character, self.name))
        return f"SAFELOAD_LIB_{name.upper()}"

    def matches(self, file_name: str) -> bool:
        """The one test for files on disk and for loaded libraries."""
        key = loader.name_key(file_name)
        if self.file_name:
            wanted = loader.name_key(self.file_name)
            if key == wanted:
                return True
            # An archive that lost its links has libfoo.so.1.2.3, but no libfoo.so.1.
            is_longer = wanted[-1].isdecimal() and key.startswith(wanted + ".")
            return is_longer and not key[len(wanted) :].strip(".0123456789")
        for stem in map(loader.name_key, self.stems):
            if stem in key and (name := loader.parse_name(file_name)) and stem in name.stems:
                return True
        return False


def _word_character(character: str) -> str:
    return character if character.isalnum() else "_"
