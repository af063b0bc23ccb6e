"""The file of `explain --report`. A reader never sees half of one, even if `explain` is killed."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from ...base import paths


class ReportFile:
    """Raises ValueError at once, and not after a long run, if the file cannot be written.

    An older report stays until the first `write`.
    """

    def __init__(self, path: str) -> None:
        self._path = paths.absolute(paths.tidy(path))
        try:
            self._file = open(self._path, "a")  # noqa: SIM115  # for as long as `explain` runs
        except OSError as error:
            raise ValueError(f"cannot write the report {path}: {error.strerror}") from None
        self._mode = os.fstat(self._file.fileno()).st_mode
        # A pipe or a terminal cannot take a report back, and so gets only the last one.
        self._is_replaceable = stat.S_ISREG(self._mode) and not self._path.startswith("/dev/std")
        if self._is_replaceable:
            self._file.close()

    def write(self, text: str, is_final: bool) -> None:
        """Replace the report. Raises OSError."""
        if self._is_replaceable:
            self._replace(text)
        elif is_final:
            with self._file:
                self._file.write(text)

    def _replace(self, text: str) -> None:
        path = paths.real(self._path)
        partial = f"{path}.{os.getpid()}.partial"
        try:
            with open(partial, "w") as file:
                file.write(text)
            os.chmod(partial, stat.S_IMODE(self._mode))
            os.replace(partial, path)
        except OSError:  # the folder is read-only, or a container has mounted the file alone
            with suppress(OSError):
                os.remove(partial)
            with open(path, "w") as file:
                file.write(text)
