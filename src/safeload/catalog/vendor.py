"""What a vendor provides: an `Entry` for each library, a `Layout` of folders, and rules.

A vendor subclasses `Vendor`, and passes an instance to `catalog.register`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..base import files, paths
from ..base.problems import Fix, Fixes, Problem, either
from ..base.record import Record
from ..system import loader
from ..system.binary import Binary, Binding
from .packages import Package

# Runs a `version_call` of the driver at a path, in a child. Returns the version, or None.
AskDriver = Callable[[str, tuple[str, str]], str | None]
ImporterOf = Callable[[str], str | None]  # names the import that loaded a path, if that is known
AddWheel = Callable[[str], Fix]  # says how to install a requirement here


class Entry(Record):
    """The facts about a library that its files do not state.

    File names follow from the name, on both systems and for releases to come: "foo" is
    libfoo.so.N and foo64_N.dll. Declared dependencies are read from the files.
    """

    name: str
    package: str = ""  # the wheel or component that installs the library
    files: tuple[str, ...] = ()  # the stems of its file names, if not `name`
    variable: str | None = None  # an environment variable that names its installation's root

    # Functions that a child calls. They must not start the driver.
    version_call: tuple[str, str] | None = None  # a style from steps/health.py, and a function
    cuda_call: str | None = None  # returns the CUDA version that the library was built with
    # Pairs of a part and an integer that the part exports to identify its release. If the first
    # part exports its integer, the other parts must be installed and have the same value.
    stamped_parts: tuple[tuple[str, str], ...] = ()

    # If set, a file is rejected unless its soname and an export with this prefix identify it.
    symbol_prefix: str | None = None
    family: str | None = None  # the files of one family must come from one release
    late: tuple[str, ...] = ()  # catalog libraries that it opens at run time
    undeclared: tuple[str, ...] = ()  # system libraries that it uses but does not declare
    deepbind: bool = False  # it must bind to its own symbols first

    # A coupled library works only with the libraries that it was released with. A process may
    # hold one copy of its soname, and a dependent gets the copy of its own installation.
    is_coupled: bool = False
    is_driver: bool = False  # it must match the kernel, so copies in packages are ignored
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


class Layout(Record):
    """The roots of a vendor's installations, and the folders inside a root.

    One set of folders serves wheels, conda, installers and archives.
    Each pattern uses "/", and may have one `*` in each part.
    """

    folders: tuple[str, ...]  # patterns for the libraries' folders, under a root
    variables: tuple[str, ...] = ()  # each names a root
    wheel_roots: tuple[str, ...] = ()  # patterns under an entry of sys.path
    wheels_use_prefix: bool = False  # wheels put libraries under sys.prefix, as data files
    usual_roots: tuple[str, ...] = ()  # patterns under "/", or under Program Files
    landmark: str | None = None  # if the system has this library, its installation is searched too
    driver_folders: tuple[str, ...] = ()  # searched for a driver, after the system's folders

    def folders_in(self, root: str) -> Iterator[str]:
        """Yield the library folders that exist under a root."""
        return existing_folders(root, self.folders)

    def roots_in_site(self, site: str) -> Iterator[str]:
        """Yield the wheels' roots that exist under an entry of sys.path."""
        return existing_folders(site, self.wheel_roots)

    def roots_in_usual_places(self) -> Iterator[str]:
        """Yield the roots that exist where the vendor's installers put them."""
        top = "/"
        if sys.platform == "win32":
            top = os.environ.get("PROGRAMFILES", "C:\\Program Files")
        return existing_folders(top, self.usual_roots)

    def root_of(self, library: str) -> str | None:
        """Return the root of the installation that holds a library, if its folder is known."""
        folder = os.path.dirname(library)
        roots = [_without_ending(folder, pattern) for pattern in self.folders]
        return min(filter(None, roots), key=len, default=None)

    def roots_around(self, library: str) -> list[str]:
        """List the root of a library's installation, then the roots of its sibling wheels."""
        root = self.root_of(library) or self.root_of(paths.real(library))
        if root is None:
            return []
        return list(dict.fromkeys([root, *self.sibling_wheels(root)]))

    def sibling_wheels(self, root: str) -> list[str]:
        """List the roots of all the wheels beside a root. Empty unless that root is a wheel's."""
        site = self._site_of(root)
        return list(self.roots_in_site(site)) if site else []

    def _site_of(self, root: str) -> str | None:
        """Return the site-packages folder above a root, if the root is a wheel's."""
        for pattern in self.wheel_roots:
            site = _without_ending(root, pattern)
            # An unpacked archive may also be named "cutensor", so a pattern of one part needs
            # a .dist-info folder as confirmation.
            if site and ("/" in pattern or any(files.expand(site, "*.dist-info"))):
                return site
        return None


class Vendor:
    """A maker of libraries. A subclass sets the data, and overrides only the methods it needs."""

    entries: tuple[Entry, ...]
    layout: Layout
    is_searched_for_every_name = False  # search its folders for other vendors' libraries too
    variable_prefixes: tuple[str, ...] = ()  # of the variables that its libraries read

    def install_advice(self, entry: Entry, name: str, cuda: int | None, add: AddWheel) -> Fixes:
        """Say how to get a library that was asked for by `name`, perhaps for a CUDA major."""
        return either(f"install {entry.package}", "name its folder in search= or SAFELOAD_PATH")

    def is_wheel_of(self, package: str, entry: Entry) -> bool:
        """Say whether `package` is the name of the wheel that provides a library."""
        return package.lower() == entry.package

    def driver(self) -> tuple[str | None, str | None]:
        """Return the version of the kernel's module and the path of the driver library, if any."""
        return None, None

    # Rules

    def binding_conflicts(
        self, bindings: Sequence[Binding], importer_of: ImporterOf
    ) -> Iterable[Problem]:
        """Find the bindings that cannot work. Each problem's `paths` are those of one binding.

        A load applies these rules before the host opens anything.
        """
        return ()

    def process_conflicts(self, binaries: Sequence[Binary]) -> Iterable[Problem]:
        """Find other problems among the libraries of a process. These stop no load."""
        return ()

    # Versions

    def ships(self, package: Package, entry: Entry) -> bool:
        """Say whether a package's version is the library's. A wheel may merely bundle a library."""
        return package.kind == "conda" or entry.package in package.key

    def installation_version(self, binary: Binary, entry: Entry) -> str | None:
        """Return the version that the vendor's own installer recorded for a file."""
        return None

    def file_version(self, binary: Binary, entry: Entry) -> str | None:
        """Return the version in the file's own name, as in libfoo.so.1.2.3."""
        file_name = os.path.basename(paths.real(binary.path))
        name = loader.parse_name(file_name)
        if name and len(name.numbers) >= 3 and ".so." in file_name:
            return file_name.rpartition(".so.")[2].partition("-")[0]  # a commit may follow
        return None

    def release_order(self, entry: Entry, numbers: tuple[int, ...]) -> tuple[int, ...]:
        """Turn the numbers in a file name into a key that sorts releases, oldest first."""
        return numbers

    # The `cuda` argument

    def cuda_of(self, binary: Binary) -> int | None:
        """Return the CUDA major that a file was built for. The file may be any vendor's."""
        return None

    def driver_too_old_for(self, cuda: int, ask: AskDriver) -> str | None:
        """Describe this machine's driver if it cannot run a CUDA major, and else return None."""
        return None


def existing_folders(root: str, patterns: Iterable[str]) -> Iterator[str]:
    """Yield the folders under `root` that match each pattern in turn."""
    for pattern in patterns:
        yield from filter(os.path.isdir, files.expand(root, pattern))


def _without_ending(path: str, pattern: str) -> str | None:
    """Remove the end of a path if that end matches a pattern, and otherwise return None."""
    for part in reversed(pattern.split("/")):
        path, name = os.path.split(path)
        if not files.matches(os.path.normcase(name), os.path.normcase(part)):
            return None
    return path
