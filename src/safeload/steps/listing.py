"""The step that lists a child's libraries, and the imports that own them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .. import already_loaded
from ..already_loaded import LoadedLibrary, importers
from ..base.record import Record
from ..system import headers
from . import Reply, Step

if TYPE_CHECKING:
    from .session import Session


class ListedLibrary(Record):
    """One of a child's libraries, and the modules that own it."""

    library: LoadedLibrary  # without its `binary` and `identity`, which the host reads itself
    modules: tuple[str, ...]


class Listing(Reply):
    """A child's libraries, in load order."""

    entries: tuple[ListedLibrary, ...] = ()

    def libraries(self) -> list[LoadedLibrary]:
        """In the host, return the libraries with their files' headers."""
        return [_with_file(entry.library) for entry in self.entries]

    def modules_by_library(self) -> dict[str, tuple[str, ...]]:
        """Map the path of each library that an import owns to that import's modules."""
        return {entry.library.path: entry.modules for entry in self.entries if entry.modules}


def _with_file(library: LoadedLibrary) -> LoadedLibrary:
    binary = headers.try_read(library.path)
    return library._replace(binary=binary, identity=binary.identity) if binary else library


class DescribeLibraries(Step):
    """List the loaded libraries. This needs no package that the child's environment may lack."""

    reply_type = Listing
    runs_python = True

    def perform(self, session: Session) -> Reply:
        loaded = already_loaded.libraries()
        modules = importers.modules_by_library(loaded)
        entries = [
            ListedLibrary(
                library._replace(binary=None, identity=(0, 0)), tuple(modules.get(library.path, ()))
            )
            for library in loaded
        ]
        return Listing(entries=tuple(entries))
