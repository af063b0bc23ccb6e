"""What `safeload doctor` finds. Each `to_dict` gives its part of the JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .. import catalog
from ..causes import MissingDependency
from ..explain import attempts_for, explain
from ..probing.verdict import Verdict
from ..results import Conflict
from ..system import loader
from ..vendors.nvidia import driver, libraries
from .probes import ProbeReport


@dataclass(frozen=True)
class Copy:
    """One file of a library."""

    path: str | None = None
    found_via: str | None = None
    version: str | None = None
    cuda: int | None = None
    package: str | None = None

    @classmethod
    def read(cls, path: str, found_via: str) -> Copy:
        """Describe a file without running it."""
        binary = loader.try_read(path)
        if binary is None:
            return cls(path, found_via)
        owner = catalog.owner_of(binary)
        package = owner.name if owner else None
        return cls(path, found_via, catalog.version_of(binary), catalog.cuda_of(binary), package)


@dataclass(frozen=True)
class LibraryReport:
    """A library's usable copy if it has one, the probes, and the copies that were not reached."""

    name: str
    chosen: Copy | None
    probe: ProbeReport = field(default_factory=ProbeReport)
    shadowed: Sequence[Copy] = ()

    @property
    def expected_failure(self) -> Verdict | None:
        """A failure that any healthy machine with these packages and no GPU would have too."""
        entry = libraries.by_name(self.name)
        is_optional = entry is not None and entry.is_optional
        for verdict in self.probe.verdicts:
            if _lacks_driver(verdict):
                return verdict
            if is_optional and explain(verdict).status == "missing-dependency":
                return verdict
        return None

    @property
    def has_failed(self) -> bool:
        """Whether the library has neither a usable copy nor an expected failure."""
        return self.chosen is None and self.expected_failure is None

    def to_dict(self) -> dict[str, Any]:
        """Return an item of "libraries"."""
        return {
            "name": self.name,
            **self.probe.to_dict(),
            "ok": self.chosen is not None,
            **asdict(self.chosen or Copy()),
            "shadowed": [asdict(copy) for copy in self.shadowed],
        }


def _lacks_driver(verdict: Verdict) -> bool:
    return isinstance(verdict.cause, MissingDependency) and catalog.is_driver(verdict.cause.name)


@dataclass(frozen=True)
class ImportReport:
    """How one import went. It has verdicts only if it failed, and native code had a part."""

    module: str
    error: str | None = None
    verdicts: Sequence[Verdict] = ()
    output: str = ""  # the last of what the import printed

    def to_dict(self) -> dict[str, Any]:
        """Return an item of "imports"."""
        attempts = [attempt.to_dict() for attempt in attempts_for(self.verdicts)]
        return {
            "module": self.module,
            "ok": not self.error,
            "error": self.error,
            "attempts": attempts,
            "output": self.output,
        }


@dataclass(frozen=True)
class DoctorReport:
    """Everything that one run of `doctor` found."""

    libraries: Sequence[LibraryReport]
    problems: Sequence[Conflict]
    imports: Sequence[ImportReport] = ()
    driver_path: str | None = field(default_factory=driver.library)
    driver_version: str | None = field(default_factory=driver.version)
    driver_cuda: str | None = field(default_factory=lambda: driver.newest_cuda(driver.library()))

    @property
    def ok(self) -> bool:
        """Whether no library and no import failed, and no problem is an error."""
        return not (
            any(library.has_failed for library in self.libraries)
            or any(each.error for each in self.imports)
            or any(problem.severity == "error" for problem in self.problems)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the whole JSON value."""
        return {
            "ok": self.ok,
            "driver": {
                "path": self.driver_path,
                "version": self.driver_version,
                "cuda": self.driver_cuda,
            },
            "imports": [each.to_dict() for each in self.imports],
            "libraries": [library.to_dict() for library in self.libraries],
            "problems": [problem.to_dict() for problem in self.problems],
        }
