"""The libraries and modules that a child has been told to load."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from ..already_loaded import LoadedLibrary
from ..base import files
from ..parent import Step
from .host import HostSnapshot
from .replay import File, aliases_of, file_of


class Holdings:
    """What a child holds, not counting the dependencies that came along."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._files: dict[File, bool] = {}  # each with whether it is global
        self._aliases: set[str] = set()

    def add(self, file: File, is_global: bool) -> None:
        """Note an open."""
        self._files[file] = is_global or self._files.get(file, False)

    def add_replayed(self, library: LoadedLibrary, is_global: bool) -> None:
        """Note the replay of one of the host's libraries."""
        self.add(file_of(library), is_global)
        self._aliases.update(aliases_of(library))

    def add_step(self, step: Step) -> None:
        """Note what a step names, if it is the open of a plan or an import."""
        verb, *arguments = step
        if verb == "open":
            path = os.fsdecode(arguments[0])
            self.add((path, files.identity(path)), is_global=arguments[1])
        elif verb in ("import", "reimport"):
            self.modules.add(os.fsdecode(arguments[0]))

    def lacks(self, library: LoadedLibrary, is_global: bool) -> bool:
        """Say whether a library has yet to be replayed, in this scope or under some name."""
        has_file = self._covers(file_of(library), is_global)
        return not (has_file and self._aliases.issuperset(aliases_of(library)))

    def have_extras(
        self, snapshot: HostSnapshot, replayable: Sequence[LoadedLibrary], steps: Sequence[Step]
    ) -> bool:
        """Say whether there is anything here that neither the snapshot nor the steps have."""
        if not self._files and not self.modules:
            return False
        allowed = Holdings()
        for library in snapshot.loaded:
            allowed.add(file_of(library), library.is_global)
        # What the steps open must come after all of the host's libraries.
        if steps and all(file_of(library) in self._files for library in replayable):
            for step in steps:
                allowed.add_step(step)
        if not all(allowed._covers(*holding) for holding in self._files.items()):
            return True
        if snapshot.is_whole:
            return any(name not in sys.modules for name in self.modules)
        imports = snapshot.imports or {}
        in_snapshot = {name for each in snapshot.loaded for name in imports.get(each.path, ())}
        return not self.modules <= in_snapshot

    def _covers(self, file: File, is_global: bool) -> bool:
        """Say whether a file is held in this scope, or in a wider one."""
        return file in self._files and (self._files[file] or not is_global)
