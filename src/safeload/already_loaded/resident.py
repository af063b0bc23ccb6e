from __future__ import annotations

import os

from ..record import Record
from ..system import loader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..binary import Binary
    from ..paths import Identity


class Resident(Record):
    """A library in this process, with all that it takes to load it again elsewhere."""

    path: str  # absolute, and spelled as it was loaded where that still works
    file: str  # with links resolved
    loaded_as: str  # the system loader's own name for it
    identity: Identity
    soname: str | None
    binary: Binary | None  # what `path` holds now
    deleted: bool = False  # and so `binary`, if any, is another file
    is_global: bool = False
    rank: int = 1 << 30  # its place in the global scope, where that is known
    preloaded: bool = False  # by LD_PRELOAD

    @property
    def key(self) -> str:
        """The name under which it serves every later dependent."""
        return loader.name_key(self.soname or os.path.basename(self.path))

    @property
    def needs(self) -> list[str]:
        return [loader.name_key(name) for name in self.binary.needed] if self.binary else []

    @property
    def intact(self) -> Binary | None:
        return None if self.deleted else self.binary
