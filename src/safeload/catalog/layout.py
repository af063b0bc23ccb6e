"""Where a vendor's files lie."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator

from .._util import files, paths
from .._util.record import Record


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
    landmark: str | None = None  # the root around the system's copy of this library is searched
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
        """List the root of a library's installation, and then the other wheels beside that."""
        root = self.root_of(library) or self.root_of(paths.real(library))
        if root is None:
            return []
        site = self._site_of(root)
        if site is None:
            return [root]
        return list(dict.fromkeys([root, *self.roots_in_site(site)]))

    def _site_of(self, root: str) -> str | None:
        for pattern in self.wheel_roots:
            site = _without_ending(root, pattern)
            # An unpacked archive may have a wheel's folder name, so one part is not proof enough.
            if site and ("/" in pattern or any(files.expand(site, "*.dist-info"))):
                return site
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
