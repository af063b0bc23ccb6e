"""What a vendor can say about one library."""

from __future__ import annotations

from .._util.record import Record


class Entry(Record):
    """The facts about a library that its files do not state.

    File names follow from the name, on both systems and for releases to come: "foo" is
    libfoo.so.N and foo64_N.dll. Declared dependencies are read from the files.
    """

    name: str
    package: str = ""  # the wheel or component that installs the library
    files: tuple[str, ...] = ()  # the stems of its file names, if not `name`
    variable: str | None = None  # names the root of its installation

    # Functions that a child calls. They must not start the driver.
    version_call: tuple[str, str] | None = None  # a style from child/health.py, and a function
    cuda_call: str | None = None  # returns the CUDA version that the library was built with
    # Parts that must be of one release, each with the integer that it exports to say which. If the
    # first has that integer, the others must be there too.
    stamped_parts: tuple[tuple[str, str], ...] = ()

    # If set, a file is rejected unless its soname and an export with this prefix identify it.
    symbol_prefix: str | None = None
    family: str | None = None  # the files of one family must come from one release
    late: tuple[str, ...] = ()  # catalog libraries that it opens while it runs
    undeclared: tuple[str, ...] = ()  # system libraries that it uses without saying so
    deepbind: bool = False  # it must bind to its own symbols first

    # A coupled library works only with the libraries that it was released with. A process may
    # hold one copy of its soname, and a dependent gets the copy of its own installation.
    is_coupled: bool = False
    is_driver: bool = False  # it belongs to the machine, so no package's copy is taken
    is_part: bool = False  # only its family opens it, and `name` is just the start of its stem

    @property
    def stems(self) -> tuple[str, ...]:
        """The short names in the library's file names."""
        return self.files or (self.name,)

    def owns(self, symbol: str) -> bool:
        """Say whether a symbol has this library's prefix."""
        if self.symbol_prefix is None:
            return False
        return symbol.lstrip("_").lower().startswith(self.symbol_prefix.lower())
