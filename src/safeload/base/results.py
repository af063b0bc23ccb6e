"""What the public calls return."""

from __future__ import annotations

import ctypes
from typing import Any, Literal, NoReturn

from .record import Record

REPORT_FORMAT = 1
Status = Literal[
    "ok",
    "bad-file",
    "wrong-architecture",
    "missing-dependency",
    "undefined-symbol",
    "load-error",
    "crashed",
    "exited",
    "timeout",
    "conflict",
    "rejected",
]


class _Result(Record):
    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain data, which is what `--json` prints."""
        return {name: _plain(getattr(self, name)) for name in self._fields if name != "cdll"}


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, _Result):
        return value.to_dict()
    return value


class Candidate(_Result):
    """A file or folder that a search found, and the kind of place that held it."""

    path: str
    found_via: str


class Attempt(_Result):
    """The verdict on one candidate.

    `culprit` is the loaded library to blame, if known.
    `hazards` names the harm that the library does although it loads.
    """

    path: str
    found_via: str
    status: Status
    message: str = ""
    signal: int | None = None
    exit_code: int | None = None
    output: str = ""
    culprit: str | None = None
    hazards: tuple[str, ...] = ()


class ProbeResult(_Result):
    """What `load` would have done."""

    ok: bool
    path: str | None
    version: str | None
    attempts: tuple[Attempt, ...]


class Library(_Result):
    """A library that is loaded in this process, and stays so."""

    name: str
    path: str
    handle: int
    version: str | None
    found_via: str
    reused: bool
    attempts: tuple[Attempt, ...]
    cdll: ctypes.CDLL

    def __repr__(self) -> str:
        shown = ("name", "path", "version", "found_via", "reused")
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        return f"Library({fields})"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"cannot pickle the Library {self.name!r}: its handle means nothing in another "
            "process. Call safeload.load there, or send its to_dict()."
        )


class Module(_Result):
    """A library in some process. `deleted` says that `path` no longer holds that file.

    `needed_by` has the paths of the process's other libraries that name it as a dependency.
    """

    path: str
    soname: str | None
    deleted: bool
    package: str | None = None
    version: str | None = None
    needed_by: tuple[str, ...] = ()


class Conflict(_Result):
    """A problem among libraries. `severity` is "error", "warning" or "note".

    `packages` names the distributions that have a part in it.
    """

    kind: str
    severity: str
    paths: tuple[str, ...]
    message: str
    remedy: str
    packages: tuple[str, ...] = ()


class Report(_Result):
    """What `check_environment` found. `machine` and each of the `packages` are plain data."""

    format: int
    ok: bool
    machine: dict[str, Any]
    packages: tuple[dict[str, Any], ...]
    problems: tuple[Conflict, ...]
    environment: str = ""  # its folder, and its version of Python
    failures: tuple[dict[str, Any], ...] = ()  # each that the problems merge, for a baseline
