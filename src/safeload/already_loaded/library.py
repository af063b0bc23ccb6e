"""One library in this process."""

from __future__ import annotations

import os

from ..base.files import Identity
from ..base.record import Record
from ..base.results import Module
from ..system import loader
from ..system.binary import Binary

UNKNOWN_RANK = 1 << 30


class LoadedLibrary(Record):
    """A library in this process, with everything that a child needs to load it again."""

    path: str  # absolute, and spelled as it was loaded where that still works
    file: str  # with links resolved
    loaded_as: str  # the system loader's own name for the library
    identity: Identity
    soname: str | None
    binary: Binary | None  # the file that `path` holds now
    deleted: bool = False  # if so, `binary` is another file or None
    is_global: bool = False
    rank: int = UNKNOWN_RANK  # its position in the global scope
    preloaded: bool = False  # by LD_PRELOAD
    is_lazy: bool = False  # its calls are bound at their first use
    aliases: tuple[str, ...] | None = None  # the names that it was asked for by, if known
    importer: str | None = None  # the package whose import loaded it, if safeload saw that

    @classmethod
    def for_file(
        cls, binary: Binary, is_global: bool = False, importer: str | None = None
    ) -> LoadedLibrary:
        """Describe a file as it would be once it was loaded."""
        path = binary.path
        library = cls(path, path, path, binary.identity, binary.soname, binary)
        return library._replace(is_global=is_global, importer=importer)

    @property
    def key(self) -> str:
        """The library's soname, or else its file's name."""
        return loader.name_key(self.soname or os.path.basename(self.path))

    @property
    def provided_names(self) -> list[str]:
        """The dependency names that the loader satisfies with this library, without a search."""
        if self.aliases is None:
            return [self.key]
        return [self.key, *self.aliases] if self.soname else list(self.aliases)

    @property
    def needs(self) -> list[str]:
        """The keys of the library's dependencies."""
        if self.binary is None:
            return []
        return [loader.name_key(name) for name in self.binary.needed]

    @property
    def intact(self) -> Binary | None:
        """The library's file, unless that was deleted or replaced after loading."""
        return None if self.deleted else self.binary

    def to_module(self) -> Module:
        """Return the public view of this library."""
        return Module(self.file, self.soname, self.deleted)
