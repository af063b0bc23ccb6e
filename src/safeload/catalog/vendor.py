"""The interface between the engine and a vendor."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence

from .._util import paths
from ..binary import Binary, Binding
from ..installed.owners import Owner
from ..results import Conflict
from ..system import loader
from .entry import Entry
from .layout import Layout

MayRun = Callable[[Binary], bool]  # says whether a child of this user's may run a file's code
ImporterOf = Callable[[str], str | None]  # names the import that loaded a path, if that is known


class Vendor:
    """A maker of libraries. A subclass sets the data, and overrides only the methods it needs."""

    entries: tuple[Entry, ...]
    layout: Layout
    is_searched_for_every_name = False  # and not only for the vendor's own libraries

    def install_advice(self, entry: Entry, name: str, cuda: int | None) -> str:
        """Say how to get a library that was asked for by `name`, perhaps for a CUDA major."""
        return f"install {entry.package}, or name its folder in search= or SAFELOAD_PATH"

    def is_wheel_of(self, package: str, entry: Entry) -> bool:
        """Say whether the distribution of this name is the one that has a library."""
        return package.lower() == entry.package

    # Rules

    def binding_conflicts(
        self, bindings: Sequence[Binding], importer_of: ImporterOf
    ) -> Iterable[Conflict]:
        """Find the bindings that cannot work. Each conflict's `paths` are those of one binding.

        A load applies these rules before the host opens anything.
        """
        return ()

    def process_conflicts(self, binaries: Sequence[Binary], may_run: MayRun) -> Iterable[Conflict]:
        """Find other problems among the libraries of a process. These stop no load."""
        return ()

    def are_companions(self, copies: Sequence[Binary]) -> bool:
        """Say whether several files that have one soname are meant to be loaded together."""
        return False

    # Versions

    def ships(self, owner: Owner, entry: Entry) -> bool:
        """Say whether a package's version is the library's. A wheel may merely bundle a library."""
        return owner.kind == "conda" or entry.package in owner.name.lower()

    def installation_version(self, binary: Binary, entry: Entry) -> str | None:
        """Return the version that the vendor's own installer recorded for a file."""
        return None

    def file_version(self, binary: Binary, entry: Entry) -> str | None:
        """Return the version that a file shows by itself, as libfoo.so.1.2.3 does."""
        file_name = os.path.basename(paths.real(binary.path))
        name = loader.parse_name(file_name)
        if name and len(name.numbers) >= 3 and ".so." in file_name:
            return file_name.rpartition(".so.")[2]
        return None

    def release_order(self, entry: Entry, numbers: tuple[int, ...]) -> tuple[int, ...]:
        """Turn the numbers in a file name into a key that sorts releases, oldest first."""
        return numbers

    # The `cuda` argument

    def cuda_of(self, binary: Binary) -> int | None:
        """Return the CUDA major that a file was built for. The file may be anyone's."""
        return None

    def driver_too_old_for(self, cuda: int, may_ask: Callable[[], bool]) -> str | None:
        """Describe this machine's driver, if that cannot run a CUDA major.

        `may_ask` says whether the answer is worth a child.
        """
        return None
