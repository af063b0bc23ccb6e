"""What the caller is asking for, and which file names answer to that."""

from __future__ import annotations

import os

from .. import catalog
from .._util import paths
from .._util.record import Record
from ..catalog import Entry
from ..results import Candidate
from ..system import loader


class Target(Record):
    """A short name, a file name or a path, with its catalog entry if it has one."""

    name: str
    entry: Entry | None
    stems: tuple[str, ...] = ()  # a short name means any file with one of these stems
    file_name: str | None = None  # a soname means any file of this name
    file: Candidate | None = None  # a path or a pin means this very file

    @classmethod
    def for_name(cls, name: str) -> Target:
        """Make the target for a short name, which a variable may pin to one file."""
        entry = catalog.by_name(name)
        target = cls(entry.name, entry, entry.stems) if entry else cls.for_stem(name)
        pin = paths.tidy(os.environ.get(target.pin_variable, ""))
        if pin:
            return target._replace(file=Candidate(paths.absolute(pin), "pin"))
        return target

    @classmethod
    def for_stem(cls, stem: str) -> Target:
        """Make the target for any file with this short name, whatever the catalog or a pin says."""
        return cls(stem, None, (stem,))

    @classmethod
    def for_file_name(cls, file_name: str) -> Target:
        """Make the target for a name such as libfoo.so.1."""
        return cls(file_name, catalog.by_file_name(file_name), (), file_name)

    @classmethod
    def for_path(cls, path: str) -> Target:
        """Make the target for an absolute path."""
        name = os.path.basename(path) or path
        return cls(name, catalog.by_file_name(name), (), None, Candidate(path, "path"))

    @property
    def pin_variable(self) -> str:
        """The environment variable that pins this name to one file."""
        name = self.name
        if not name.isalnum():
            name = "".join([character if character.isalnum() else "_" for character in name])
        return f"SAFELOAD_LIB_{name.upper()}"

    def matches(self, file_name: str) -> bool:
        """Say whether a file on disk, or a loaded library, answers to this target."""
        key = loader.name_key(file_name)
        if self.file_name:
            wanted = loader.name_key(self.file_name)
            return key == wanted or _has_more_version_numbers(key, wanted)
        for stem in map(loader.name_key, self.stems):
            # The substring test spares most of a folder's names from being parsed.
            name = loader.parse_name(file_name) if stem in key else None
            if name and stem in name.stems:
                return True
        return False


def _has_more_version_numbers(file_name: str, soname: str) -> bool:
    """Match libfoo.so.1.2.3 to libfoo.so.1. An archive that lost its links has only the first."""
    if not soname[-1].isdecimal() or not file_name.startswith(f"{soname}."):
        return False
    return not file_name.removeprefix(soname).strip(".0123456789")
