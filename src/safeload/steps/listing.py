"""The step that lists a child's libraries, and the imports that own them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .. import already_loaded
from ..already_loaded import LoadedLibrary, importers
from ..system import headers
from . import Reply, Step

if TYPE_CHECKING:
    from .session import Session


class Listing(Reply):
    """A child's libraries, as a Python literal. The host reads the files' headers again."""

    literal: str = "[], {}"

    def parse(self) -> tuple[list[LoadedLibrary], dict[str, list[str]]]:
        """In the host, return the libraries, and the modules that own each library's path."""
        import ast  # the child does not need it

        rows, modules_by_library = ast.literal_eval(self.literal)
        loaded = [LoadedLibrary(**row | {"binary": headers.try_read(row["path"])}) for row in rows]
        return loaded, modules_by_library


class ListLibraries(Step):
    """List the loaded libraries. This needs no package that the child's environment may lack."""

    reply_type = Listing
    runs_python = True

    def perform(self, session: Session) -> Reply:
        loaded = already_loaded.libraries()
        rows = [vars(library._replace(binary=None)) for library in loaded]
        return Listing(literal=ascii((rows, importers.modules_by_library(loaded))))
